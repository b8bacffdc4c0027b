"""The starter task, which notes the type that its model computes in, and in which thread."""

import json
import threading

import torch
from torch import nn

from tasks.starter import Starter

SEEN = set()


class Noting(nn.Sequential):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            SEEN.add((str(outputs.dtype), threading.current_thread() != threading.main_thread()))
        return outputs


class InThreads(Starter):
    def build_model(self):
        return Noting(*super().build_model())

    def fit(self, run):
        if run.device != "cpu" and torch.cuda.device_count() == 1:
            # With one card DataParallel starts no threads, so it is given that card twice.
            plain = nn.DataParallel.__init__
            nn.DataParallel.__init__ = lambda self, module, *_, **__: plain(self, module, [0, 0])
        metrics = super().fit(run)
        (run.dir / "seen.json").write_text(json.dumps(sorted(SEEN)))
        return metrics
