"""The data and the models that all sides of gpu_speed.py share."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset

import networks


@dataclass(frozen=True)
class Work:
    model: str  # cnn or resnet50
    shape: tuple[int, int, int]
    batch_size: int
    steps: int  # in an epoch
    epochs: int
    bf16: bool = False

    def data(self) -> dict[str, TensorDataset]:
        """Random uint8 images in RAM. One batch is repeated, which is quick to make."""
        fixed = torch.Generator().manual_seed(0)
        size = (self.batch_size, *self.shape)
        images = torch.randint(256, size, dtype=torch.uint8, generator=fixed)
        labels = torch.randint(10, size[:1], generator=fixed)
        batches = {"train": self.steps, "val": max(1, self.steps // 16)}
        return {
            split: TensorDataset(images.repeat(count, 1, 1, 1), labels.repeat(count))
            for split, count in batches.items()
        }

    def network(self) -> nn.Module:
        if self.model == "cnn":
            return networks.cnn(32, 2, 0.1, self.shape[-1])
        import torchvision

        model: nn.Module = torchvision.models.resnet50(num_classes=10)
        return model


WORKS = {
    "cuda": {
        "cnn": Work("cnn", (1, 28, 28), batch_size=64, steps=512, epochs=4),
        "resnet50": Work("resnet50", (3, 224, 224), batch_size=128, steps=48, epochs=4, bf16=True),
    },
    "cpu": {  # only to try the code
        "cnn": Work("cnn", (1, 28, 28), batch_size=16, steps=4, epochs=2, bf16=True),
        "resnet50": Work("resnet50", (3, 32, 32), batch_size=4, steps=2, epochs=2),
    },
}
