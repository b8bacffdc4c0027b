"""predict.py's rows for a file or a folder: each row by its group's model."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.folder import read_grouped
from tasks._files.table import Table
from tasks.tabular import columns
from tasks.tabular.history import History, require_single_times
from tasks.tabular.models import Model
from tasks.tabular.rows import some
from tasks.tabular.scores import answers
from tasks.tabular.timeline import following, spelt

log = logging.getLogger(__name__)

Models = Mapping[str | None, Model]


def predict_file(models: Models, path: Path, format: CsvFormat) -> Iterator[dict[str, Any]]:
    """Yield rows in the file's order. With a horizon, only those that reach past its end."""
    schema = next(iter(models.values())).schema
    table, needed = _open(models, path, format)
    if not len(table):
        return
    group, time, classes = schema["group"], schema["time"], schema["classes"]
    names = table.text(group, schema["groups"]) if group else [None] * len(table)
    shown = {name: table.text(name) for name in (group, time) if name in table.columns}
    times = columns.read_times(table, time, schema["date_order"]) if time in needed else None
    history = None
    if times and "forecast" in schema:
        codes, target = columns.read_groups(table, group)[1], schema["forecast"]["target"]
        require_single_times(table, time, codes, times.order)
        values = columns.target_like(table, target, classes)
        history = History(values, codes, times.order, schema["forecast"]["horizon"])

    found, features = {}, None
    for name, rows in _members(table, names, models).items():
        model, more = models[name], dict[str, list[Any]]()
        if model.schema["features"] != features:  # as after a sweep over data.drop
            x = columns.encode(table, features := model.schema["features"], times, history)
        if times and history:
            rows, more = _forecast_rows(table, model, rows, times, history)
        if not len(rows):
            continue
        predicted = answers(model.predict(x[rows], history and history.last[rows]), classes)
        if model.learned_until:
            predicted["learned_until"] = [model.learned_until] * len(rows)
        for at, row in enumerate(rows.tolist()):
            found[row] = {key: values[at] for key, values in (more | predicted).items()}
    for note in table.notes:
        log.warning(note)
    for row in sorted(found):
        place = {"input": str(table.files[row]), "row": int(table.lines[row])}
        yield place | {name: cells[row] for name, cells in shown.items()} | found[row]


def _open(models: Models, path: Path, format: CsvFormat) -> tuple[Table, list[str]]:
    """Return the table, and the columns of it that the models need."""
    schema, *others = schemas = [model.schema for model in models.values()]
    if any(other.get(k) != schema.get(k) for other in others for k in ("classes", "forecast")):
        raise InputError("These models do not predict the same thing. Give one trial's folder.")
    group, time = schema["group"], schema["time"]
    needed = [group, *(feature["column"] for each in schemas for feature in each["features"])]
    needed = list(dict.fromkeys(filter(None, [*needed, "forecast" in schema and time])))
    expected = next((name for name in needed if name not in (group, time)), needed[0])
    by_file = group if path.is_dir() or schema.get("is_folder") else None
    table = read_grouped(path, format, expected, time or "", by_file)
    log.info(table.summary)
    if missing := [column for column in needed if column not in table.columns]:
        rest = f"; nor has it {some(missing[1:])}" if missing[1:] else ""
        table.find(missing[0], f"the model needs it{rest}")
    table.usual_mark = schema.get("decimal")
    table.not_numbers = ({*table.columns} - {*needed}) | {time, group}
    return table, needed


def _members(table: Table, names: list[Any], models: Models) -> dict[Any, NDArray[np.intp]]:
    schema, members = next(iter(models.values())).schema, dict[Any, list[int]]()
    for row, name in enumerate(names):
        members.setdefault(name, []).append(row)
    # A forecast's input is the file that it learnt from, with the groups that were too small.
    may_skip = ("forecast" in schema or table.path.is_dir()) and members.keys() & models.keys()
    for name in [name for name in members if name not in models]:
        row, is_known = members.pop(name)[0], name in schema["groups"]
        if not (is_known and may_skip):
            why = "has no model here" if is_known else "is not a group"
            known = some([each for each in models if each])
            raise table.error(row, schema["group"], f"{why}. There are models for {known}")
        log.warning(f"{name} has no model here, so it is left out.")
    return {name: np.array(rows) for name, rows in members.items()}


def _forecast_rows(
    table: Table, model: Model, rows: NDArray[np.intp], times: columns.Times, history: History
) -> tuple[NDArray[np.intp], dict[str, list[Any]]]:
    """Choose the rows of one group to predict from, and name the times that they forecast."""
    target, horizon = (model.schema["forecast"][key] for key in ("target", "horizon"))
    rows = rows[np.argsort(times.order[rows])]
    reach = max(f.get("rows", 0) + (f.get("past") == "lag") for f in model.schema["features"])
    if len(rows) < (least := max(2, reach + max(0, horizon - 1))):
        problem = f"ends a series of {len(rows)} row(s), and the forecast looks back over {least}"
        if len(rows) < 2:
            raise table.error(rows[-1], model.schema["time"], f"{problem}. Give earlier rows too")
        log.warning(f"{table.place(rows[-1])} {problem}. The others count as missing.")
    more: dict[str, list[Any]] = {}
    if horizon:
        if len(rows) < 10 and times.dates:
            log.warning(f"{table.place(rows[-1])}: the next dates are guessed from few rows.")
        future = following(times.clock[rows], horizon)
        rows = rows[-horizon:]
        more["forecast_for"] = spelt(future[-len(rows) :])
    last, classes = history.last[rows], model.schema["classes"]
    if horizon and np.isnan(history.values[rows[-1]]):
        log.warning(f"{table.place(rows[-1])} has no {target}, but the forecast starts from it.")
    if not (known := ~np.isnan(last)).all():
        log.warning(f"{table.place(rows[0])} has no known {target} to start from, and is left out.")
    more = {key: np.array(values)[known].tolist() for key, values in more.items()}
    more["last_known"] = [classes[int(n)] if classes else n for n in last[known].tolist()]
    return rows[known], more
