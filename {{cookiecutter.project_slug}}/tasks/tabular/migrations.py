"""Forecasts that were stored under data.rules 1, which keep their rows, features and folds.

They count rows and not time, and each row predicts the one that is a whole horizon later. Their
trees learn the change from the last known value.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tasks.tabular.columns import listed
from tasks.tabular.config import Csv
from tasks.tabular.forecast import Forecasts, Series
from tasks.tabular.history import Floats, Past, Start
from tasks.tabular.timeline import find_clock

Asked = list[tuple[str, int | None]]


def counts_rows(schema: dict[str, Any]) -> bool:
    return "forecast" in schema and "clock" not in schema["forecast"]


def of_model(about: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a model.json as version 3."""
    earlier = {"learned_until": None, "has_baselines": False, "fallback": None}
    earlier_schema = {"units": {}, "first_hour": 0, "decimal": None, "is_folder": False}
    schema = earlier_schema | about["schema"]
    schema |= {key: listed(schema[key]) for key in ("group", "time")}
    learns = {"learns": "change" if about.get("learns_change") else "level"}
    return earlier | learns | about | {"schema": schema}


def to_learn(series: Series, data: Csv, is_class: bool) -> tuple[Forecasts, NDArray[np.intp]]:
    asked: Asked = [("last", None), *(("lag", n) for n in sorted({*data.lags}))]
    asked += [(name, n) for n in sorted({*data.windows}) for name in ("mean", "std")]
    order = _order(series)
    targets = np.empty(len(order))
    targets[order] = pd.Series(order).groupby(series.groups[order]).shift(-(data.horizon or 0))
    rows = np.flatnonzero(~np.isnan(targets))
    rows = rows[~np.isnan(series.values[targets[rows].astype(int)])]
    found = _forecasts(series, rows, asked, data.horizon or 0, is_class)
    return found, targets[found.rows].astype(np.intp)


def to_predict(series: Series, schema: dict[str, Any]) -> tuple[Forecasts, NDArray[Any]]:
    """Return the forecasts, and their dates. Their calendar features are those of their rows."""
    asked = [(f["past"], f.get("rows")) for f in schema["features"] if "past" in f]
    horizon, dates = schema["forecast"]["horizon"], series.times.copy()
    order = _order(series)
    members = np.split(order, np.flatnonzero(np.diff(series.groups[order])) + 1)
    for rows in members if horizon else ():
        if len(rows) < 2:
            raise series.table.error(rows[0], series.time, "is alone. Give earlier rows too")
        clock = find_clock(series.times[rows], np.ones(len(rows) - 1, bool))
        dates[rows[-horizon:]] = clock.following(series.times[rows], horizon)[-len(rows) :]
    rows = np.concatenate([rows[-horizon:] for rows in members])
    found = _forecasts(series, rows, asked, horizon, bool(schema["classes"]))
    return found, dates[found.rows]


def _order(series: Series) -> NDArray[np.intp]:
    if (repeats := pd.MultiIndex.from_arrays([series.groups, series.instants]).duplicated()).any():
        problem = "is the time of an earlier row too, and a forecast needs one row for each time"
        raise series.table.error(int(repeats.argmax()), series.time, problem)
    return np.lexsort((series.instants, series.groups))


def _forecasts(
    series: Series, rows: NDArray[np.intp], asked: Asked, horizon: int, is_class: bool
) -> Forecasts:
    order = _order(series)
    unsorted = np.argsort(order)

    def grouped(values: Any) -> Any:
        return pd.Series(np.asarray(values)).groupby(series.groups[order])

    values = grouped(series.values[order])
    known = values if horizon else grouped(values.shift(1))
    last: Floats = known.ffill().to_numpy()[unsorted]
    rows = rows[~np.isnan(last[rows])]
    past: Past = {("last", None): last[rows]}
    for name, n in asked[1:]:
        found = values.shift(n) if name == "lag" else getattr(known.rolling(n, 1), name)()
        offset = 0 if is_class or name == "std" else last
        past[name, n] = (found.to_numpy()[unsorted] - offset)[rows]
    ones = np.ones(len(rows))
    start = Start(last[rows], ones, -np.inf * ones, last[rows, None])
    return Forecasts(rows, series.times[rows], past, start)
