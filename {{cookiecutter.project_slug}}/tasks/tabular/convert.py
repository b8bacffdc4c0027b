"""From the user's table to arrays, and to the schema that encodes another file the same way."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.folder import read_grouped
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.tabular import columns
from tasks.tabular.config import Csv
from tasks.tabular.history import History, past_features, require_single_times

Arrays = dict[str, NDArray[Any]]


def convert(data: Csv) -> tuple[Arrays, dict[str, Any]]:
    table, target, time, group, dropped = _open(data)
    times = columns.read_times(table, time) if time else None
    if table.has_index and not (times and times.dates or data.date_format):
        raise InputError(
            f"{table.path} has no column {data.time} (data.time), and its unnamed first column "
            "holds no dates. To order the rows by that one, set data.date_format=number."
        )
    if table.has_index:
        table.summary += f" Its unnamed first column is taken for {data.time}."
    y, classes = columns.read_target(table, target, data.kind)
    names, codes = columns.read_groups(table, group)
    arrays: Arrays = {"y": y, "lines": table.lines, "groups": codes}
    schema: dict[str, Any] = {"classes": classes, "groups": names, "group": group, "time": time}
    order, whole = np.arange(len(table)), {}
    if times:
        schema["date_order"] = times.dates and times.dates.order
        _, first, arrays["times"] = np.unique(times.order, return_index=True, return_inverse=True)
        schema["is_dated"] = bool(times.dates)
        whole["stamps"] = times.clock[first].view(np.int64) if times.dates else times.clock[first]
        order = np.argsort(arrays["times"], kind="stable")

    used = [column for column in table.columns if column not in {target, time, *dropped}]
    # A forecast's categories are numbered as they appear, so that later rows change no number.
    features = columns.features_of(table, used, group, order if data.is_forecast else None)
    if time and times and time not in dropped:
        features += columns.calendar_features(time, times, data.is_forecast)
    table.warn_of_twins(target, classes)
    doubts = list(columns.doubts(table, features, bool(time)))
    history = None
    if time and data.is_forecast:
        if data.windows and len(classes) > 2:
            raise InputError(
                f"data.windows needs numbers, and {target} has classes. See data.kind."
            )
        require_single_times(table, time, codes, arrays["times"])
        history = History(y, codes, arrays["times"], data.horizon or 0)
        if (holes := (arrays["times"] - history.shifted(arrays["times"], 1) > 1).mean()) > 0.05:
            doubts.append(
                f"{holes:.0%} of the rows follow a time that only other groups have. The horizon, "
                "lags and windows count a group's own rows: add the missing ones if that matters."
            )
        features += past_features(target, classes, data.lags, data.windows)
        schema["forecast"] = {"target": target, "horizon": data.horizon or 0}
        arrays["y"], arrays["last"] = history.shifted(y, -(data.horizon or 0)), history.last
        arrays["due"] = history.shifted(arrays["times"], -(data.horizon or 0))
        order = order[~np.isnan(arrays["y"] + history.last)[order]]
        if not len(order):
            raise InputError(f"{table.path} has too few rows in a group. See data.horizon.")
    if not features:
        raise InputError(f"{table.path} has no column left to learn from.")
    arrays["x"] = columns.encode(table, features, times, history)
    arrays = {name: array[order] for name, array in arrays.items()}
    if group:
        whole["by_group"] = np.argsort(arrays["groups"], kind="stable")
        sizes = np.bincount(arrays["groups"], minlength=len(names))
        whole["group_starts"] = np.append(0, sizes.cumsum())
    schema["decimal"] = min(table.marks_shown) if len(table.marks_shown) == 1 else None
    schema |= {"features": features, "notes": [*table.notes, *doubts], "summary": table.summary}
    return arrays | whole, schema | {"is_folder": data.path.is_dir()}


def _open(data: Csv) -> tuple[Table, str, str | None, str | None, set[str]]:
    """Return the table, and the names in it of the target, the time, the group and data.drop."""
    by_file = plain(data.group or "file") if data.path.is_dir() else None
    table = read_grouped(data.path, data, data.target, data.time or "", by_file)
    target = table.find(data.target, "data.target")
    time = table.find(data.time, "data.time") if data.time else None
    group = table.find(data.group, "data.group") if data.group else by_file
    dropped = {table.find(name, "data.drop") for name in data.drop}
    for name in data.categorical:
        table.find(name, "data.categorical")
    if target in (time, group) or (time and time == group):
        raise InputError("data.target, data.time and data.group must be different columns.")
    table.not_numbers = {*dropped, time or "", group or ""}

    known = columns.has_target(table, target)
    if not known.any():
        raise InputError(f"{table.path} has no row with a value of {target}.")
    if not known.all():
        fate = "are not learnt from" if data.is_forecast else "are left out"
        row = int(known.argmin())
        first = table.place(row) if by_file else f"row {table.lines[row]}"
        table.warn(f"{(~known).sum():,} row(s) have no {target} and {fate}; {first} is one.")
    if time and data.is_forecast:  # a day without a value still counts as a step
        known |= np.array(table.text(time), object) != ""
    table.keep(known)
    return table, target, time, group, dropped
