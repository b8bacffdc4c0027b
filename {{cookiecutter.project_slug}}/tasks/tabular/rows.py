"""From the `data` section to arrays, by way of the cache: a sweep reads its file only once."""

import functools
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine import InputError
from tasks._files.cache import cached, digest
from tasks._files.folder import files_of
from tasks._files.layout import plain
from tasks._files.table import CODE, appearance
from tasks.tabular.config import Bundled, Csv
from tasks.tabular.convert import Arrays, convert
from tasks.tabular.history import Start
from tasks.tabular.migrations import counts_rows
from tasks.tabular.timeline import spelt

log = logging.getLogger(__name__)

_SPLITTING = {"folds", "test_fraction", "split_seed", "gap", "only", "refit"}
_CONVERTING = "rows convert columns targets time_parts timeline forecast history seasons migrations"
_CODE = [Path(__file__).with_name(f"{name}.py") for name in _CONVERTING.split()]
_BY_ROW = {"x", "y", "lines", "groups", "times", "due", "units", "sides"}


@dataclass
class Rows:
    """Holds the rows in the order of their times, if they have any.

    A forecast's row is an origin with one of its steps.
    """

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    lines: NDArray[np.int64]  # in their file
    groups: NDArray[np.int64]  # positions in schema["groups"]
    schema: dict[str, Any]  # all that it takes to encode another file the same way
    digest: str  # of the whole file's content
    stamps: NDArray[Any]  # the distinct times, rising
    times: NDArray[np.int64] | None = None  # positions in `stamps`
    due: NDArray[np.int64] | None = None  # likewise, the time of a forecast's target
    start: Start | None = None  # of a forecast
    units: NDArray[np.intp] | None = None  # equal for rows that must stay on one side
    sides: NDArray[np.int8] | None = None  # of the split that the file gives

    @property
    def forecast(self) -> dict[str, Any]:
        """The description of a forecast that counts time. It is empty for any other rows."""
        return {} if counts_rows(self.schema) else self.schema.get("forecast", {})

    def take(self, numbers: NDArray[np.intp]) -> "Rows":
        arrays = {n: each[numbers] for n in _BY_ROW if (each := getattr(self, n)) is not None}
        return replace(self, **arrays, start=self.start and self.start.take(numbers))

    def dates(self, positions: NDArray[Any]) -> list[str]:
        return spelt(self.stamps[positions.astype(int)])


def load_rows(data: Bundled | Csv, like: dict[str, Any] | None = None) -> Rows:
    """`like` is a trained model's schema, by which another table must be encoded too."""
    found = _converted(data, {})
    meaning = ("features", "classes", "groups", "forecast", "units")
    if like and any(
        (like.get(key) or None) != (found["schema"].get(key) or None) for key in meaning
    ):
        found = _converted(data, like)
    schema = found["schema"]
    for note in schema.get("notes", []):
        _warn_once(note)
    stamps = found["stamps"].numpy() if "stamps" in found else np.empty(0)
    rows = Rows(
        **{name: found[name].numpy() for name in found.keys() & _BY_ROW},
        schema=schema,
        digest=found["digest"],
        stamps=stamps.view("datetime64[us]") if schema.get("is_dated") else stamps,
        start=Start(*(found[name].numpy() for name in Start._fields)) if "base" in found else None,
    )
    if isinstance(data, Csv) and data.only is not None:
        if not schema["group"]:
            raise InputError("data.only names a group, so set data.group to their column.")
        if appearance(data.only) not in (names := list(map(appearance, schema["groups"]))):
            raise InputError(
                f"data.only: {data.path} has no group {data.only}, only {some(names)}."
            )
        first, end = found["group_starts"][names.index(appearance(data.only)) :][:2]
        return rows.take(found["by_group"][first:end].numpy())
    return rows


@functools.cache
def _warn_once(note: str) -> None:
    log.warning(note)


def groups(data: Csv) -> list[str]:
    return list(_converted(data, {})["schema"]["groups"])


def some(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _converted(data: Bundled | Csv, like: dict[str, Any]) -> dict[str, Any]:
    def build() -> dict[str, Any]:
        arrays, schema = convert(data, like) if isinstance(data, Csv) else _from_sklearn(data)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        names = ("x", "y", "times", "by_group", "group_starts", "units", "sides")
        learnt = [tensors[name] for name in names if name in arrays]
        if "forecast" in schema and not counts_rows(schema):  # Machines may round the past apart.
            learnt[0] = learnt[0][:, ["past" not in each for each in schema["features"]]]
        content = digest(*learnt, schema["features"], schema["groups"])
        return tensors | {"schema": schema, "digest": content}

    files = files_of(data.path) if isinstance(data, Csv) else []
    return cached(files, (data.model_dump(exclude=_SPLITTING), like), [*CODE, *_CODE], build)


def _from_sklearn(data: Bundled) -> tuple[Arrays, dict[str, Any]]:
    from sklearn import datasets

    unscaled = {"scaled": False} if data.name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{data.name}")(**unscaled)
    classes = [str(name) for name in bunch.get("target_names", [])]
    if data.kind not in ("auto", "classification" if classes else "regression"):
        raise InputError(f"data.kind cannot be {data.kind} for {data.name}.")
    features = [{"column": plain(str(name))} for name in bunch.feature_names]
    schema = {"features": features, "classes": classes, "groups": [], "group": [], "time": []}
    arrays = {"x": bunch.data.astype(np.float64), "y": bunch.target.astype(np.float64)}
    lines = np.arange(len(bunch.target))
    return arrays | {"lines": lines, "groups": np.zeros_like(lines)}, schema
