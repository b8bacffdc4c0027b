"""The starter task with 17 MB that learn, a frozen layer, and a slow disk."""

import json
import threading
import time

import torch
from torch import nn

from engine.training.checkpoints import writer
from tasks.starter import Starter

IN_THREAD = set()


def write_late(*arguments, write=writer.write, **options):
    IN_THREAD.add(threading.current_thread() != threading.main_thread())
    time.sleep(0.3)  # Meanwhile, training changes the weights.
    write(*arguments, **options)


class Large(Starter):
    def build_model(self):
        frozen = nn.Linear(2, 1024).requires_grad_(False)
        blocks = [nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(frozen, nn.Sequential(*blocks), nn.Linear(1024, 2))

    def fit(self, run):
        writer.write = write_late
        metrics = super().fit(run)
        if IN_THREAD:  # Only the first rank writes.
            (run.dir / "seen.json").write_text(json.dumps(sorted(IN_THREAD)))
        return metrics

    def forward(self, model, inputs):
        # An export must not bind this tensor to the CPU.
        return model(inputs + torch.zeros(2, device=inputs.device))

    def describe(self, output):
        return {"device": self.run.device}
