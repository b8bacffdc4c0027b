"""Our side of large_models.py, which copies this into tasks/."""

import os
from typing import Any

from torch import Tensor, nn

import large_work
from engine import SupervisedTask

LOG = large_work.StepLog()


class Large(SupervisedTask):
    def load_data(self) -> dict[str, Any]:
        return large_work.data()

    def build_model(self) -> nn.Module:
        return large_work.Encoder()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        if model.training and "RANK" in os.environ:
            LOG.add()
        return model(inputs)
