"""From the user's table to arrays, and to the schema that encodes another file the same way."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files import splits
from tasks._files.folder import has_groups, read_grouped
from tasks._files.spelling import plain
from tasks._files.table import Table
from tasks.tabular import columns, forecast, migrations, targets
from tasks.tabular.columns import Feature, listed
from tasks.tabular.config import Csv
from tasks.tabular.forecast import Forecasts, Series

Arrays = dict[str, NDArray[Any]]


def convert(data: Csv, like: dict[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """`like` is empty, or the schema of a model that has learnt from another table."""
    table, target, time, group, dropped = _open(data, like)
    times = None
    if time:
        times = columns.read_times(table, time, like.get("date_order"), like.get("first_hour"))
    if table.has_index and not (times and times.dates or data.date_format):
        raise InputError(
            f"{table.path} has no column {data.time} (data.time), and its unnamed first column "
            "holds no dates. To order the rows by that one, set data.date_format=number."
        )
    if table.has_index:
        table.summary += f" Its unnamed first column is taken for {data.time}."
    advice = "To test on the newest rows, set 'data.time={}'."
    plan = splits.read_plan(table, data, [target, *time], bool(time), advice)
    names, codes = columns.read_groups(table, group, like.get("groups", ()))
    if like:
        y, classes = targets.target_like(table, target, like["classes"]), like["classes"]
        codes = pd.Index(like["groups"]).get_indexer(names)[codes] if group else codes
        if (codes < 0).any():
            raise table.error(int(codes.argmin()), group[-1], "is no group that the model knows")
        names = like["groups"]
    else:
        y, classes = targets.read_target(table, target, data)
    table.warn_of_twins(target, classes)
    arrays: Arrays = {"y": y, "lines": table.lines, "groups": codes}
    schema: dict[str, Any] = {"classes": classes, "groups": names, "group": group, "time": time}
    order, whole = np.arange(len(table)), {}
    if times:
        _, first, arrays["times"] = np.unique(times.order, return_index=True, return_inverse=True)
        schema["date_order"] = times.dates and times.dates.order
        schema |= {"is_dated": bool(times.dates), "first_hour": times.first_hour}
        whole["stamps"] = times.clock[first].view(np.int64) if times.dates else times.clock[first]
        order = np.argsort(arrays["times"], kind="stable")

    unused = {target, *time, *dropped, *plan.columns}
    if data.is_forecast and data.rules > 1 and not classes:
        unused |= {*group}  # Trees overfit by a series' name, and its past says more.
    used = [column for column in table.columns if column not in unused]
    # A forecast's categories are numbered as they appear, so that later rows change no number.
    features = columns.features_of(table, used, group, order if data.is_forecast else None)
    for doubt in columns.doubts(table, features):
        table.warn(doubt)
    has_calendar = not dropped & {*time}
    if times and data.is_forecast:
        series = Series(table, time[0], times.clock, times.order, codes, y)
        found, due = _forecasts(series, data, target, schema, like)
        if has_calendar and data.rules > 1:
            features += forecast.calendar_features(series, schema["forecast"])
        elif has_calendar:
            features += columns.calendar_features(time[0], times, is_forecast=True)
        features += forecast.past_features(target, classes, found.past)
        features = like.get("features", features)
        ahead = {"y": y[due], "due": arrays["times"][due], **found.start._asdict()}
        ahead["x"] = columns.encode(table, features, found.rows, found.dates, found.past)
        if plan.given is not None:
            ahead["sides"] = forecast.sides(series, plan.given, found.rows, due)
        arrays = {name: array[found.rows] for name, array in arrays.items()} | ahead
        order = np.lexsort((found.rows, arrays["times"]))
    else:
        if times and has_calendar:
            features += columns.calendar_features(time[0], times, is_forecast=False)
        if not (features := like.get("features", features)):
            raise InputError(f"{table.path} has no column left to learn from.")
        everything = np.arange(len(table))
        arrays["x"] = columns.encode(table, features, everything, times and times.clock, {})
        arrays |= _splitting(plan, arrays, features, data)
    arrays = {name: array[order] for name, array in arrays.items()}
    if group:
        whole["by_group"] = np.argsort(arrays["groups"], kind="stable")
        sizes = np.bincount(arrays["groups"], minlength=len(names))
        whole["group_starts"] = np.append(0, sizes.cumsum())
    schema["decimal"] = min(table.marks_shown) if len(table.marks_shown) == 1 else None
    schema |= {"features": features, "notes": table.notes, "summary": table.summary}
    return arrays | whole, schema | {"is_folder": has_groups(data.path, data), "units": table.units}


def _forecasts(
    series: Series, data: Csv, target: str, schema: dict[str, Any], like: dict[str, Any]
) -> tuple[Forecasts, NDArray[np.intp]]:
    """Return the forecasts and the rows of their targets, and describe them in the schema."""
    is_class = bool(schema["classes"])
    if data.rules == 1:
        schema["forecast"] = {"target": target, "horizon": data.horizon or 0}
        return migrations.to_learn(series, data, is_class)
    if data.windows and len(schema["classes"]) > 2:
        raise InputError(f"data.windows needs numbers, and {target} has classes. See data.kind.")
    schema["forecast"] = like.get("forecast") or forecast.describe(series, data, target)
    return forecast.to_learn(series, schema["forecast"], data, is_class)


def _splitting(plan: splits.Plan, arrays: Arrays, features: list[Feature], data: Csv) -> Arrays:
    """Return the units whose rows stay together, and the sides that the file gives, if any."""
    copies = None
    if data.rules > 1 and (not data.time or data.split == "random"):
        # Copies may differ in a text that names each row.
        shared = [len(each.get("categories", ())) < len(arrays["y"]) for each in features]
        copies = splits.copies(arrays["x"][:, shared], arrays["y"]) if any(shared) else None
    units = splits.joined(plan.subjects, copies)
    sides = None if plan.given is None else splits.assign(plan.given, units, None, 0, 0, 0)
    return {name: each for name, each in [("units", units), ("sides", sides)] if each is not None}


def _open(data: Csv, like: dict[str, Any]) -> tuple[Table, str, list[str], list[str], set[str]]:
    """Return the table, and the names in it of the target, the time, the group and data.drop."""
    named = listed(data.group) or ["file"] * has_groups(data.path, data)
    by_file = plain(named[0]) if named and data.path.is_dir() else None
    table = read_grouped(data.path, data, data.target, "".join(listed(data.time)[:1]), by_file)
    if like:
        table.usual_mark, table.usual_units = like["decimal"], like["units"]
    target = table.find(data.target, "data.target")
    time = [table.find(name, "data.time") for name in listed(data.time)]
    group = [table.find(name, "data.group") for name in named]
    dropped = {table.find(name, "data.drop") for name in data.drop}
    for name in data.categorical:
        table.find(name, "data.categorical")
    if len({target, *time, *group}) <= len(time) + len(group):
        raise InputError("data.target, data.time and data.group must be different columns.")
    table.not_numbers = {*dropped, *time, *group}

    known = targets.has_target(table, target)
    if not known.any():
        raise InputError(f"{table.path} has no row with a value of {target}.")
    if not known.all():
        fate = "are not learnt from" if data.is_forecast else "are left out"
        row = int(known.argmin())
        first = table.place(row) if data.path.is_dir() else f"row {table.lines[row]}"
        table.warn(f"{(~known).sum():,} row(s) have no {target} and {fate}; {first} is one.")
    if data.is_forecast:  # A day without a value still shows the steps.
        known |= np.array(table.text(time[0]), object) != ""
    table.keep(known)
    return table, target, time, group, dropped
