"""The starter task, with some steps of its second epoch in which waiting for the card fails."""

import json

import torch

from tasks.starter import Starter

WATCHED = set()


class WithoutWaits(Starter):
    def forward(self, model, inputs):
        is_watched = 22 <= self.run.step < 32
        WATCHED.update([self.run.step] if is_watched else [])
        if inputs.is_cuda:
            torch.cuda.set_sync_debug_mode("error" if is_watched else "default")
        return model(inputs)

    def fit(self, run):
        metrics = super().fit(run)
        (run.dir / "seen.json").write_text(json.dumps(len(WATCHED)))
        return metrics
