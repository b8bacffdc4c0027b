"""predict.py's rows for a file or a folder: each row by its group's model."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.folder import has_groups, read_grouped
from tasks._files.table import Table
from tasks.tabular import columns, forecast, migrations
from tasks.tabular.history import Start
from tasks.tabular.models import Model
from tasks.tabular.rows import some
from tasks.tabular.scores import answers
from tasks.tabular.targets import target_like
from tasks.tabular.timeline import spelt

log = logging.getLogger(__name__)

Models = Mapping[str | None, Model]


class Inputs(NamedTuple):
    """Holds an entry for each prediction."""

    rows: NDArray[np.intp]  # of the table
    x: NDArray[np.float64]
    start: Start | None
    shown: dict[str, list[Any]]


def predict_file(models: Models, path: Path, format: CsvFormat) -> Iterator[dict[str, Any]]:
    """Yield rows in the file's order. With a horizon, those are the steps past each series' end."""
    schema = next(iter(models.values())).schema
    table, needed = _open(models, path, format)
    if not len(table):
        return
    group, time = schema["group"], schema["time"]
    names, codes = columns.read_groups(table, group, schema["groups"])
    shown = {name: table.text(name) for name in (*group, *time) if name in table.columns}
    times = None
    if time and time[0] in needed:
        times = columns.read_times(table, time, schema["date_order"], schema["first_hour"])

    found, features = {}, None
    for model, members in _members(table, names, codes, models):
        if model.schema["features"] != features:  # as after a sweep over data.drop
            features, inputs = model.schema["features"], _inputs(table, model.schema, times, codes)
        if not len(own := np.flatnonzero(np.isin(codes[inputs.rows], members))):
            continue
        positions = pd.Index(model.schema["groups"]).get_indexer(names) if names else [0]
        series = np.take(positions, codes[inputs.rows[own]])
        predicted = model.predict(inputs.x[own], inputs.start and inputs.start.take(own), series)
        more = answers(predicted, schema["classes"])
        if model.fallback:
            more["method"] = model.fallback.methods(series).tolist()
        if model.learned_until:
            more["learned_until"] = [model.learned_until] * len(own)
        for n, at in enumerate(own.tolist()):
            before = {key: values[at] for key, values in inputs.shown.items()}
            found[inputs.rows[at], at] = before | {key: values[n] for key, values in more.items()}
    for note in table.notes:
        log.warning(note)
    for row, at in sorted(found):
        place = {"input": str(table.files[row]), "row": int(table.lines[row])}
        yield place | {name: cells[row] for name, cells in shown.items()} | found[row, at]


def _inputs(
    table: Table, schema: dict[str, Any], times: columns.Times | None, groups: NDArray[np.intp]
) -> Inputs:
    features, classes = schema["features"], schema["classes"]
    if not times or "forecast" not in schema:
        rows = np.arange(len(table))
        return Inputs(
            rows, columns.encode(table, features, rows, times and times.clock, {}), None, {}
        )
    values = target_like(table, schema["forecast"]["target"], classes)
    series = forecast.Series(table, schema["time"][0], times.clock, times.order, groups, values)
    if migrations.counts_rows(schema):
        found, dates = migrations.to_predict(series, schema)
    else:
        found = forecast.to_predict(series, schema)
        dates = found.dates
    shown: dict[str, list[Any]] = {}
    if schema["forecast"]["horizon"]:
        shown["forecast_for"] = spelt(dates)
    last = found.start.naive[:, 0].tolist()
    shown["last_known"] = [classes[int(n)] for n in last] if classes else last
    x = columns.encode(table, features, found.rows, found.dates, found.past)
    return Inputs(found.rows, x, found.start, shown)


def _open(models: Models, path: Path, format: CsvFormat) -> tuple[Table, list[str]]:
    """Return the table, and the columns of it that the models need."""
    schema, *others = schemas = [model.schema for model in models.values()]
    if any(other.get(k) != schema.get(k) for other in others for k in ("classes", "forecast")):
        raise InputError("These models do not predict the same thing. Give one trial's folder.")
    group, time = schema["group"], schema["time"]
    needed = [*group, *(feature["column"] for each in schemas for feature in each["features"])]
    is_timed = "forecast" in schema or {*time} & {*needed}
    needed = list(dict.fromkeys([*needed, *(time if is_timed else ())]))
    expected = next((name for name in needed if name not in (*group, *time)), needed[0])
    is_named = group and (has_groups(path, format) or schema["is_folder"])
    table = read_grouped(path, format, expected, "".join(time[:1]), group[0] if is_named else None)
    log.info(table.summary)
    if missing := [column for column in needed if column not in table.columns]:
        rest = f"; nor has it {some(missing[1:])}" if missing[1:] else ""
        table.find(missing[0], f"the model needs it{rest}")
    table.usual_mark, table.usual_units = schema["decimal"], schema["units"]
    table.not_numbers = ({*table.columns} - {*needed}) | {*time, *group}
    return table, needed


def _members(
    table: Table, names: list[str], codes: NDArray[np.intp], models: Models
) -> list[tuple[Model, list[int]]]:
    """Return each model that the table needs, with the codes of its groups."""
    schema = next(iter(models.values())).schema
    # A forecast's input is the file that it learnt from, with the groups that were too small.
    may_skip = ("forecast" in schema or table.path.is_dir()) and models.keys() & {*names}
    for code in pd.unique(codes) if names else ():
        if names[code] in models:
            continue
        is_known = names[code] in schema["groups"]
        if not (is_known and may_skip):
            why = "has no model here" if is_known else "is not a group"
            why += f", as {names[code]}" if schema["group"][1:] else ""
            known = some([each for each in models if each])
            row = int((codes == code).argmax())
            raise table.error(row, schema["group"][-1], f"{why}. There are models for {known}")
        log.warning(f"{names[code]} has no model here, so it is left out.")
    members: dict[int, tuple[Model, list[int]]] = {}
    for code, name in enumerate(names or [None]):
        if model := models.get(name):
            members.setdefault(id(model), (model, []))[1].append(code)
    return [*members.values()]
