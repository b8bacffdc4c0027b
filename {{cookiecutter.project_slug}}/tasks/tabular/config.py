"""The tabular task's keys. Those of `model` are in params.py."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from engine import Config, Section
from tasks._files.config import CsvFormat, FilesConfig, SplitKeys
from tasks.tabular.params import Dart, Gbdt
from tasks.tabular.timeline import parse_frequency


class Data(Section):
    name: str
    kind: Literal["auto", "regression", "classification"] = "auto"
    """auto takes text, or up to 10 different whole numbers that are no count, for classes."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Of the rows that are not held out for the test."""
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.15
    """With data.time, the newest rows. With 0, the final model learns from every row."""
    split_seed: NonNegativeInt = 0
    """Apart from seed, so that runs of different seeds are scored on the same rows."""
    refit: bool | None = None
    """After the test, train the final model again on all rows; null does so for a forecast."""

    @property
    def is_forecast(self) -> bool:
        return False


class Bundled(Data):
    name: Literal["diabetes", "breast_cancer", "wine", "iris"] = "diabetes"


class Csv(Data, SplitKeys, CsvFormat):
    name: Literal["csv"] = "csv"
    path: Path
    """The file, or a folder of parts or with a file for each group."""
    target: str
    """The column to predict."""
    time: str | tuple[str, ...] | None = None
    """Dates, numbers that rise with time, or such as [date, hour]. Folds then move forward."""
    frequency: str | None = None
    """A forecast's step, such as 15min, h, D, B (Monday to Friday), W, M, Q or Y; null finds it."""
    horizon: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Forecast the target for so many steps in each group; null predicts each row's own."""
    lags: tuple[Annotated[int, Field(ge=1, le=1_000_000)], ...] = ()
    """Add as features the target so many steps earlier, such as [1, 2, 7]."""
    windows: tuple[Annotated[int, Field(ge=2, le=1_000_000)], ...] = ()
    """Add as features the target's mean and deviation over so many steps, such as [7, 28]."""
    gap: NonNegativeInt = 0
    """Timestamps left out between the rows that a model learns from and those it is scored on."""
    group: str | tuple[str, ...] | None = None
    """A column such as the ticker, or several. A sweep searches for each of its values."""
    only: str | None = None
    """Use the rows of this group alone; null trains one model on all groups."""
    drop: tuple[str, ...] = ()
    """Columns that are no features."""

    @property
    def is_forecast(self) -> bool:
        return bool(self.horizon or self.lags or self.windows)

    @field_validator("frequency")
    @classmethod
    def _is_frequency(cls, frequency: str | None) -> str | None:
        if frequency:
            parse_frequency(frequency)
        return frequency

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.time and self.is_forecast:
            raise ValueError("data.horizon, data.lags and data.windows need data.time")
        if not self.time and (self.gap or self.date_format):
            raise ValueError("data.gap and data.date_format need data.time")
        if self.frequency and not self.is_forecast:
            raise ValueError("data.frequency needs data.horizon, data.lags or data.windows")
        if self.is_forecast and (self.subject or self.split == "random"):
            raise ValueError(
                "a forecast is split by time, and not by data.subject or at random. data.group "
                "names its series"
            )
        return self


class TabularConfig(FilesConfig):
    data: Bundled | Csv = Bundled()
    model: Gbdt | Dart = Gbdt()

    def idle_keys(self) -> list[str]:
        """Those that were changed, although only the shared loop reads them."""
        usual, own = Config(task=self.task).model_dump(), self.model_dump()
        hardware = ["precision", "micro_batch", "tf32", "channels_last", "compile"]
        idle = {"train": own["train"], "loader": own["loader"], "hardware": hardware}
        # A saved config of an earlier format has other values for these.
        migrated = {"seed_generators", "ema_warmup", "ema_buffers", "keep_eval_modes", "getitems"}
        return [
            f"{section}.{key}"
            for section, keys in idle.items()
            for key in keys
            if own[section][key] != usual[section][key] and key not in migrated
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
