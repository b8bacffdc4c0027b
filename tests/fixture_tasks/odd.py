"""The toy task with the kinds of model and code that the engine has to take care over."""

import multiprocessing
import os
import time

import torch
from torch import nn

from tasks.toy import Toy

KIND = os.environ.get("ODD_BEHAVIOUR")
if KIND == "new_tf32_api":
    torch.backends.cuda.matmul.fp32_precision = "tf32"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.experts = nn.Linear(4, 2), nn.ModuleList(nn.Linear(2, 2) for _ in range(4))
        self.table = nn.Embedding(
            40, 2, max_norm=0.5 if KIND == "max_norm" else None, sparse=KIND == "sparse"
        )
        self.register_buffer("average", torch.zeros(()))
        self.calls = 0

    def forward(self, x):
        self.calls += torch.is_grad_enabled()
        if KIND == "cold_start" and self.calls == 1 and torch.is_grad_enabled():
            time.sleep(1)
        if self.training:
            self.average = 0.9 * self.average + 0.1 * x.mean()
        expert = self.experts[torch.randint(4, ()) if self.training else 0]
        return expert(self.first(x) + self.table((x[:, 0].abs() * 10).long().clamp(max=39)))

    def get_extra_state(self):
        if KIND == "slow_save":
            time.sleep(7)

    def set_extra_state(self, state):
        pass


class Odd(Toy):
    def build_model(self):
        return Model()

    def summarize(self, values):
        if KIND == "pool":
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map_async(time.sleep, [100, 100])
                time.sleep(0.1)
        seen = {f"share_{int(k)}_of_{len(values['right'])}": 1.0 for k in values["right"].unique()}
        return super().summarize(values) | seen
