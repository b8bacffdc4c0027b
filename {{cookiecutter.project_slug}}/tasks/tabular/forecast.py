"""From the rows of series to forecasts: one for an origin and a step past it."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files.splits import UNUSED, Sides
from tasks._files.table import Table
from tasks.tabular.columns import CALENDAR, Feature
from tasks.tabular.config import Csv
from tasks.tabular.history import SERIES, Floats, History, Keys, Past, Start
from tasks.tabular.seasons import find_seasons
from tasks.tabular.timeline import DAY, Clock, Times, find_clock, parse_frequency, spelt

MAX_FORECASTS = 60_000  # To stay below this, each origin is learnt with a sample of its steps.
MAX_GAP = 10**7  # No feature looks further back, and the keys must stay within their series.
# A part of the date is a feature if the steps are shorter than the first number of days, and the
# file is longer than the second. Otherwise the trees would only memorise dates by it.
_CALENDAR: dict[str, tuple[float, int]] = {
    "month": (360, 700),
    "day": (27, 180),
    "day_of_week": (7, 13),
}
_CALENDAR |= {"day_of_year": (27, 700), "hour": (1, 2), "minute": (1 / 24, 0)}


class Series(NamedTuple):
    """Holds a table's series. Each array has an entry for each of its rows."""

    table: Table
    time: str  # the column
    times: Times
    instants: Times  # the times less any UTC offset
    groups: NDArray[Any]
    values: Floats


class Forecasts(NamedTuple):
    """Lists forecasts. Each array has an entry for each of them."""

    rows: NDArray[np.intp]  # the row of the table that gives the other features
    dates: Times  # what is forecast
    past: Past
    start: Start


def describe(series: Series, data: Csv, target: str) -> dict[str, Any]:
    """Return what model.json says of a forecast: its steps, its seasons and its kind."""
    order = np.lexsort((series.times, series.groups))
    clock = find_clock(series.times[order], np.diff(series.groups[order]) == 0, data.frequency)
    calendar = clock.seasons()
    if data.frequency:
        count, unit, length = parse_frequency(data.frequency)
        if clock.kind == "dates" and not unit:
            raise InputError(f"data.frequency needs a unit for dates, as in {data.frequency}D.")
        if clock.kind == "numbers" and unit:  # The numbers count such steps.
            calendar = Clock("dates", count * length, [*range(5)] * (unit == "b")).seasons()
    keys = _keys(series, clock)
    # The newest fifth of each series is left out, so that the test rows decide nothing.
    known = order[~np.isnan(series.values[order])]
    ranks = pd.Series(known).groupby(series.groups[known]).cumcount().to_numpy()
    older = known[ranks < 0.8 * np.bincount(series.groups[known])[series.groups[known]]]
    seasons = find_seasons(calendar, series.values[older], keys[older])
    series.table.summary += f" Time goes in steps of {clock} (data.frequency)"
    series.table.summary += f", with seasons of {seasons} steps." if seasons else "."
    about = {"target": target, "horizon": data.horizon or 0, "clock": clock, "seasons": seasons}
    return about | {"is_intermittent": bool(np.mean(series.values[older] == 0) > 0.1)}


def calendar_features(series: Series, about: dict[str, Any]) -> list[Feature]:
    if (clock := Clock(*about["clock"])).kind != "dates":
        return []
    step, span = clock.step / DAY, np.ptp(series.times).astype(np.int64) / DAY
    parts = [p for p in CALENDAR[1:] if step < _CALENDAR[p][0] and span >= _CALENDAR[p][1]]
    return [{"column": series.time, "calendar": part} for part in parts]


def past_features(target: str, classes: list[str], past: Past) -> list[Feature]:
    return [
        {"column": target, "past": name}
        | ({"rows": steps} if steps else {})
        | ({"categories": classes} if classes and name not in ("step", "share") else {})
        for name, steps in past
    ]


def to_learn(
    series: Series, about: dict[str, Any], data: Csv, is_class: bool
) -> tuple[Forecasts, NDArray[np.intp]]:
    """Return forecasts whose truth is known, and the rows that hold it."""
    keys, horizon = _keys(series, Clock(*about["clock"])), about["horizon"]
    history = History(series.values, keys, horizon, about["seasons"])
    rows, steps = history.rows, np.ones(len(history.rows), np.int64)
    if horizon:
        each = int(np.clip(MAX_FORECASTS // len(rows), 1, horizon))
        draws = np.random.default_rng(0).random(len(rows))[:, None] + np.arange(each)
        rows, steps = rows.repeat(each), 1 + (draws * horizon / each).astype(np.int64).ravel()
    origins = keys[rows] - (not horizon)
    targets = history.row_at(origins + steps) if horizon else rows
    kept = (targets >= 0) & ~np.isnan(history.last(origins))
    if not kept.any() or np.ptp(keys[history.rows] % SERIES) < horizon:
        raise InputError(f"{series.table.path} has too few rows in a group. See data.horizon.")
    found = _past(history, origins[kept], steps[kept], [*data.lags], [*data.windows], is_class)
    return Forecasts(rows[kept], series.times[targets[kept]], *found), targets[kept]


def to_predict(series: Series, schema: dict[str, Any]) -> Forecasts:
    """Return each step past each series' newest value, or without a horizon each row's own."""
    about, table = schema["forecast"], series.table
    clock, horizon = Clock(*about["clock"]), about["horizon"]
    if (clock.kind == "dates") != (series.times.dtype.kind == "M"):
        raise table.error(0, series.time, f"is not of the kind that the model learnt, {clock.kind}")
    keys = _keys(series, clock)
    history = History(series.values, keys, horizon, about["seasons"])
    if not len(history.rows):
        raise InputError(f"{table.path} has no {about['target']} to start from. Give earlier rows.")
    members = np.split(history.rows, np.flatnonzero(np.diff(series.groups[history.rows])) + 1)
    asked = [(f["past"], f["rows"]) for f in schema["features"] if "rows" in f]
    lags = [n for name, n in asked if name == "lag"]
    windows = [n for name, n in asked if name in ("std", "share")]
    reach = max([*lags, *windows])
    if short := [rows for rows in members if np.ptp(keys[rows]) + 1 < reach]:
        table.warn(
            f"{table.place(short[0][-1])} ends a series of {len(short[0])} row(s), and the "
            f"forecast looks back over {reach}. Earlier rows would make it better."
        )
    if horizon:
        rows = np.repeat([rows[-1] for rows in members], horizon)
        dates = np.concatenate([clock.following(series.times[rows], horizon) for rows in members])
        origins, steps = keys[rows], np.tile(np.arange(1, horizon + 1), len(members))
    else:
        rows = np.flatnonzero(~np.isnan(history.last(keys - 1)))
        dates, origins, steps = series.times[rows], keys[rows] - 1, np.ones(len(rows), np.int64)
    if len(lost := np.flatnonzero(~np.isin(series.groups, series.groups[rows]))):
        table.warn(f"{table.place(lost[0])} has no known value to start from, and is left out.")
    found = _past(history, origins, steps, lags, windows, bool(schema["classes"]))
    return Forecasts(rows, dates, *found)


def sides(series: Series, given: Sides, rows: NDArray[np.intp], targets: NDArray[np.intp]) -> Sides:
    """Return each forecast's side of the file's split, which is its target's.

    One that starts before the end of the side before is not used.
    """
    order = np.lexsort((series.times, series.groups))
    order = order[given[order] != UNUSED]
    is_next = np.diff(series.groups[order]) == 0
    if (is_back := is_next & (np.diff(given[order]) < 0)).any():
        problem = "goes back to an earlier side of the split. A forecast needs train, val and test"
        raise series.table.error(order[1:][is_back][0], series.time, f"{problem} in that order")
    following = given.copy()
    following[order[:-1][is_next]] = given[order[1:][is_next]]
    is_whole = (rows == targets) | (following[rows] == given[targets])
    return np.where(is_whole, given[targets], UNUSED).astype(np.int8)


def _past(
    history: History,
    origins: Keys,
    steps: Keys,
    lags: list[int],
    windows: list[int],
    is_class: bool,
) -> tuple[Past, Start]:
    if is_class:
        return history.of_classes(origins, steps, lags, windows)
    return history.of_numbers(origins, steps, lags, windows)


def _keys(series: Series, clock: Clock) -> Keys:
    """Number the steps of each series, those without a row included."""
    table, order = series.table, np.lexsort((series.times, series.groups))
    times, groups = series.times[order], series.groups[order]
    is_next, distances = np.diff(groups) == 0, clock.distances(times)
    is_repeat = is_next & (times[1:] == times[:-1])
    if (wrong := is_repeat & ~_may_repeat(times, is_repeat, clock)).any():
        raise table.error(
            order[1:][wrong].min(),
            series.time,
            "is the time of an earlier row too, and a forecast needs one row for each time. List "
            "all columns that name a series, as in 'data.group=[store,item]', and all that give "
            "the time, as in 'data.time=[date,hour]'",
        )
    steps = np.where(is_next & ~is_repeat, distances.round().clip(1, MAX_GAP), 0).astype(np.int64)
    if len(close := np.flatnonzero((steps > 0) & (distances <= 0.5))) > max(2, len(steps) / 2):
        problem = f"is less than a step of {clock} after the row before it. See data.frequency"
        raise table.error(order[close[0] + 1], series.time, problem)
    if (np.abs(distances - steps)[steps > 0] > 0.25).sum() > 0.1 * len(steps):
        table.warn(f"The times are irregular, and are rounded to steps of {clock}.")
    elif (missing := (steps - 1)[steps > 1].sum()) > 0.05 * len(steps):
        table.warn(
            f"{missing:,} of {missing + len(times):,} times have no row, such as the one after "
            f"{spelt(times[steps.argmax() :][:1])[0]}. They count as steps whose value is unknown. "
            "If it was 0, add those rows."
        )
    counted = np.append(0, steps.cumsum())
    keys = np.empty(len(order), np.int64)
    keys[order] = groups * SERIES + SERIES // 2 + counted - counted[np.searchsorted(groups, groups)]
    return keys


def _may_repeat(times: Times, is_repeat: NDArray[np.bool_], clock: Clock) -> NDArray[np.bool_]:
    """Tell which times after the first may come twice, in a night when clocks go back.

    Both rows are then the same step, so that a day earlier is always the same hour.
    """
    if clock.kind != "dates" or clock.step > DAY / 24:
        return np.zeros_like(is_repeat)
    later = pd.DatetimeIndex(times[1:])
    is_night = later.hour.isin([23, 0, 1, 2, 3]) & (later.day_of_week >= 3)
    is_third = np.append(False, is_repeat[:-1])
    return np.asarray(is_night & later.month.isin([2, 3, 4, 9, 10, 11]) & ~is_third)
