"""A network whose first convolution needs 1 MiB for each sample, under a cap on GPU memory."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from engine import Config, SupervisedTask


class CappedConfig(Config):
    cap_mb: int | None = None


class Capped(SupervisedTask):
    config: CappedConfig
    splittable = True

    def load_data(self):
        size, fixed = self.config.loader.batch_size, torch.Generator().manual_seed(0)
        images = torch.rand(size, 1, 64, 64, generator=fixed)
        data = TensorDataset(images, torch.arange(size) % 4 // 3)
        return {"train": data, "val": data}

    def build_model(self):
        convolutions = [nn.Conv2d(1, 64, 3, padding=1), nn.Tanh(), nn.Conv2d(64, 8, 3, padding=1)]
        return nn.Sequential(*convolutions, nn.AvgPool2d(16), nn.Flatten(), nn.Linear(128, 2))

    def forward(self, model, inputs):
        cap = self.config.cap_mb
        if cap and self.config.hardware.device == "cpu" and len(inputs) > cap:
            raise MemoryError  # the CPU has no such cap
        return model(inputs)

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    def fit(self, run):
        if self.config.cap_mb and run.device != "cpu":
            total = torch.cuda.get_device_properties(run.device).total_memory
            torch.cuda.set_per_process_memory_fraction(self.config.cap_mb * 2**20 / total)
        return super().fit(run)
