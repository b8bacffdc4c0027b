"""From the `data` section to arrays, by way of the cache: a sweep reads its file only once."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine import InputError
from tasks._files.cache import cached, digest
from tasks._files.layout import plain
from tasks._files.table import CODE, Table
from tasks.tabular import columns
from tasks.tabular.config import Bundled, Csv

log = logging.getLogger(__name__)

_SPLITTING = {"folds", "test_fraction", "split_seed", "gap", "only"}


@dataclass
class Rows:
    """In the order of their times, if they have any."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    times: NDArray[np.int64] | None  # ranks: equal times have equal ones
    schema: dict[str, Any]  # all that it takes to encode another file the same way
    digest: str  # of the whole file's content


def load_rows(data: Bundled | Csv) -> Rows:
    found = _converted(data)
    for note in found["schema"].get("notes", []):
        _warn_once(note)
    rows: Any = slice(None)
    if isinstance(data, Csv) and data.only is not None:
        if data.only not in (names := found["schema"]["groups"]):
            raise InputError(
                f"data.only: {data.path} has no group {data.only}, only {some(names)}."
            )
        first, end = found["group_starts"][names.index(data.only) :][:2]
        rows = found["by_group"][first:end].numpy()
    x, y = found["x"].numpy()[rows], found["y"].numpy()[rows]
    times = found["times"].numpy()[rows] if "times" in found else None
    return Rows(x, y, times, found["schema"], found["digest"])


@functools.cache
def _warn_once(note: str) -> None:
    log.warning(note)


def groups(data: Csv) -> list[str]:
    return list(_converted(data)["schema"]["groups"])


def some(names: list[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _converted(data: Bundled | Csv) -> dict[str, Any]:
    def build() -> dict[str, Any]:
        arrays, schema = _from_csv(data) if isinstance(data, Csv) else _from_sklearn(data)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        content = digest(*tensors.values(), schema["features"], schema["groups"])
        return tensors | {"schema": schema, "digest": content}

    files = [data.path] if isinstance(data, Csv) else []
    code = [*CODE, Path(__file__), Path(columns.__file__)]
    return cached(files, data.model_dump(exclude=_SPLITTING), code, build)


def _from_sklearn(data: Bundled) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    from sklearn import datasets

    unscaled = {"scaled": False} if data.name == "diabetes" else {}
    bunch = getattr(datasets, f"load_{data.name}")(**unscaled)
    classes = [str(name) for name in bunch.get("target_names", [])]
    if data.kind not in ("auto", "classification" if classes else "regression"):
        raise InputError(f"data.kind cannot be {data.kind} for {data.name}.")
    features = [{"column": plain(str(name))} for name in bunch.feature_names]
    schema = {"features": features, "classes": classes, "groups": [], "group": None, "time": None}
    return {"x": bunch.data.astype(np.float64), "y": bunch.target.astype(np.float64)}, schema


def _from_csv(data: Csv) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    table = Table(data.path, data, expected=data.target)
    target = table.find(data.target, "data.target")
    time = table.find(data.time, "data.time") if data.time else None
    group = table.find(data.group, "data.group") if data.group else None
    dropped = {table.find(name, "data.drop") for name in data.drop}
    for name in data.categorical:
        table.find(name, "data.categorical")
    if target in (time, group) or (time and time == group):
        raise InputError("data.target, data.time and data.group must be different columns.")
    table.not_numbers = {*dropped, time or "", group or ""}
    notes = list(_keep_rows_with_target(table, target))
    if group and "" in (cells := table.text(group)):
        raise table.error(cells.index(""), group, "is no group, and each row needs one")

    used = [column for column in table.columns if column not in {target, time, *dropped}]
    features = columns.features_of(table, used, as_text=group)
    times = columns.read_times(table, time) if time else None
    if time and times and time not in dropped:
        features += columns.calendar_features(time, times)
    if not features:
        raise InputError(f"{table.path} has no column left to learn from.")
    y, classes = columns.read_target(table, target, data.kind)
    arrays: dict[str, NDArray[Any]] = {"x": columns.encode(table, features, times), "y": y}
    schema = {"features": features, "classes": classes, "groups": [], "group": group, "time": time}
    schema["notes"] = [*notes, *columns.doubts(features, len(table), has_time=bool(time))]
    schema["decimal"] = min(table.marks_shown) if len(table.marks_shown) == 1 else None
    order: Any = slice(None)
    if times:
        schema["date_order"] = times.dates and times.dates.order
        arrays["times"] = np.unique(times.order, return_inverse=True)[1]
        order = np.argsort(arrays["times"], kind="stable")
    arrays = {name: array[order] for name, array in arrays.items()}
    if group:
        names, codes = np.unique(np.array(table.text(group), object)[order], return_inverse=True)
        schema["groups"] = names.tolist()
        arrays["by_group"] = np.argsort(codes, kind="stable")
        arrays["group_starts"] = np.append(0, np.bincount(codes).cumsum())
    return arrays, schema


def _keep_rows_with_target(table: Table, target: str) -> Iterator[str]:
    known = columns.has_target(table, target)
    if not known.any():
        raise InputError(f"{table.path} has no row with a value of {target}.")
    if not known.all():
        first = table.lines[known.argmin()]
        yield f"{(~known).sum():,} row(s) have no {target} and are left out; row {first} is one."
    table.keep(known)
