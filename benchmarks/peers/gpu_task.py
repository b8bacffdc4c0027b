"""Our side of gpu_speed.py, which copies this into tasks/."""

from typing import Any

from torch import Tensor, nn

from engine import Config, SupervisedTask
from gpu_work import WORKS


class GpuConfig(Config):
    work: str


class GpuTask(SupervisedTask):
    config: GpuConfig

    def load_data(self) -> dict[str, Any]:
        return WORKS[self.config.hardware.device][self.config.work].data()

    def build_model(self) -> nn.Module:
        return WORKS[self.config.hardware.device][self.config.work].network()

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        return model(inputs / 255)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)
