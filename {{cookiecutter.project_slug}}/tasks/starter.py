"""The smallest useful task: does a point lie inside a circle? Copy it to start your own."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.data import TensorDataset, random_split

from engine import Config, InputError, Section, Select, SupervisedTask


class Data(Section):
    samples: PositiveInt = 2000


class Model(Section):
    hidden: PositiveInt = 32


class StarterConfig(Config):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/accuracy")


class Starter(SupervisedTask):
    config: StarterConfig
    # The engine may cut a batch that does not fit in memory. Set this to False if a sample's loss
    # depends on the rest of its batch, as a contrastive one does.
    splittable = True

    def load_data(self) -> dict[str, Any]:
        fixed = torch.Generator().manual_seed(0)  # the same data and split for every seed
        points = torch.rand(self.config.data.samples, 2, generator=fixed) * 2 - 1
        labels = (points.norm(dim=1) < 0.8).long()
        self.info["classes"] = ["outside", "inside"]  # travels with the checkpoint
        train, val, test = random_split(TensorDataset(points, labels), [0.6, 0.2, 0.2], fixed)
        return {"train": train, "val": val, "test": test}

    def build_model(self) -> nn.Module:
        hidden, classes = self.config.model.hidden, len(self.info["classes"])
        return nn.Sequential(nn.Linear(2, hidden), nn.ReLU(), nn.Linear(hidden, classes))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(1) == targets}

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        for text in inputs:
            try:
                x, y = map(float, text.split(","))
            except ValueError:
                raise InputError(f"{text!r} is not a point such as 0.1,0.5.") from None
            yield text, torch.tensor([x, y])

    def describe(self, output: Tensor) -> dict[str, Any]:
        return {"prediction": self.info["classes"][output.argmax()]}

    def export_notes(self) -> dict[str, Any]:
        return {"inputs": "Points as x and y.", "classes": self.info["classes"]}
