"""The tabular task's keys. Those of `model` are in params.py."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    model_validator,
)

from engine import Config, Section
from tasks._files.config import CsvFormat
from tasks.tabular.params import Dart, Gbdt


class Data(Section):
    name: str
    kind: Literal["auto", "regression", "classification"] = "auto"
    """auto takes text, or up to 10 different whole numbers, for classes."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Of the rows that are not held out for the test."""
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """With data.time, the newest rows. With 0, the final model learns from every row."""
    split_seed: NonNegativeInt = 0
    """Apart from seed, so that runs of different seeds are scored on the same rows."""


class Bundled(Data):
    name: Literal["diabetes", "breast_cancer", "wine", "iris"] = "diabetes"


class Csv(Data, CsvFormat):
    name: Literal["csv"] = "csv"
    path: Path
    """The file."""
    target: str
    """The column to predict."""
    time: str | None = None
    """A column of dates, or of numbers that rise with time. Folds then move forward in time."""
    gap: NonNegativeInt = 0
    """Timestamps left out between the rows that a model learns from and those it is scored on."""
    group: str | None = None
    """A column such as the ticker. A sweep searches for each of its values."""
    only: str | None = None
    """Use the rows of this group alone; null trains one model on all groups."""
    drop: tuple[str, ...] = ()
    """Columns that are no features."""

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.only is not None and not self.group:
            raise ValueError("data.only names a group, so set data.group to their column")
        if not self.time and (self.gap or self.date_format):
            raise ValueError("data.gap and data.date_format need data.time")
        return self


class TabularConfig(Config):
    data: Bundled | Csv = Bundled()
    model: Gbdt | Dart = Gbdt()

    def idle_keys(self) -> list[str]:
        """Those that were changed, although only the shared loop reads them."""
        usual, own = Config(task=self.task).model_dump(), self.model_dump()
        hardware = ["precision", "micro_batch", "tf32", "channels_last", "compile"]
        idle = {"train": own["train"], "loader": own["loader"], "hardware": hardware}
        return [
            f"{section}.{key}"
            for section, keys in idle.items()
            for key in keys
            if own[section][key] != usual[section][key]
        ]

    @model_validator(mode="after")
    def _has_no_optimizer(self) -> Self:
        usual = Config(task=self.task)
        if (self.optim, self.schedule) != (usual.optim, usual.schedule):
            raise ValueError(
                "optim and schedule are for networks. Here, set model.learning_rate or "
                "model.lambda_l2"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _prefers_the_cpu(cls, given: dict[str, Section]) -> dict[str, Section]:
        """LightGBM from PyPI cannot use CUDA, so auto must not take a card from anyone."""
        hardware = given.get("hardware")
        if hardware and getattr(hardware, "device", None) == "auto":
            given["hardware"] = hardware.model_copy(update={"device": "cpu"})
        return given
