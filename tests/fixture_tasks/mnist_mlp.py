"""An MLP on 5,000 MNIST digits, for the benchmark of successive halving."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from engine import Config, Section, Select, SupervisedTask


class Data(Section):
    path: Path = Path("mnist.npy")  # a row of 784 pixels and a label for each digit


class Model(Section):
    hidden: int = 128
    dropout: float = 0.0


class MlpConfig(Config):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/accuracy")


class Mlp(SupervisedTask):
    config: MlpConfig

    def load_data(self):
        table = torch.from_numpy(np.load(self.config.data.path))
        order, labels = np.random.default_rng(0).permutation(len(table)), table[:, -1].long()
        parts = {"train": order[:3500], "val": order[3500:]}
        return {k: TensorDataset(table[rows, :-1] / 255, labels[rows]) for k, rows in parts.items()}

    def build_model(self):
        hidden, dropout = self.config.model.hidden, self.config.model.dropout
        return nn.Sequential(
            *(nn.Linear(784, hidden), nn.ReLU(), nn.Dropout(dropout)),
            *(nn.Linear(hidden, hidden), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(hidden, 10),
        )

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs, targets):
        return {"accuracy": outputs.argmax(1) == targets}
