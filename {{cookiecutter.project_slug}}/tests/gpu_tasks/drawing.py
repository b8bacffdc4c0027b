"""The starter task, which notes what is drawn on each card: in the model, and in a hook."""

import json

import torch
from torch import nn

from engine.training.devices import ranks
from tasks.starter import Starter

DRAWS = {"model": [], "hook": []}


class Noisy(nn.Sequential):
    def forward(self, inputs):
        if self.training:
            DRAWS["model"].append(torch.rand(2, device=inputs.device).tolist())
        return super().forward(inputs)


class Drawing(Starter):
    def build_model(self):
        return Noisy(*super().build_model())

    def after_step(self, model):
        DRAWS["hook"].append(torch.rand(2, device=self.run.device).tolist())

    def fit(self, run):
        metrics, of_all_ranks = super().fit(run), ranks.gather(DRAWS)
        if ranks.rank() == 0:
            (run.dir / "seen.json").write_text(json.dumps(of_all_ranks))
        return metrics
