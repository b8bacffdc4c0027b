"""A table's columns as numbers: the features, the times and the target."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files import dates
from tasks._files.table import Table

log = logging.getLogger(__name__)

MAX_AUTO_CLASSES = 10
MAX_CLASSES = 1000
CALENDAR = ("year", "month", "day", "day_of_week", "day_of_year", "hour", "minute")

# {"column": name}, with "categories" for text, or "calendar" for a part of a date.
Feature = dict[str, Any]


class Times(NamedTuple):
    order: NDArray[Any]
    dates: dates.Dates | None  # None for numbers that are not dates


def read_times(table: Table, column: str, usual_order: str | None = None) -> Times:
    cells, format = table.text(column), table.format.date_format
    if "" in cells:
        raise table.error(cells.index(""), column, "is no time, and each row needs one")
    is_count = format == "number" or (not format and _is_count(table, column))
    try:
        if is_count or format in ("excel", "unix"):
            numbers = table.numbers(column)
            if np.isnan(numbers).any():
                raise dates.Unreadable(int(np.isnan(numbers).argmax()), "is no time")
            if not (found := dates.from_numbers(numbers, format)):
                return Times(numbers, None)
        else:
            found = dates.read_dates(cells, format, usual_order)
    except dates.Unreadable as error:
        raise table.error(error.row, column, error.reason) from None
    return Times(found.instant, found)


def _is_count(table: Table, column: str) -> bool:
    """Numbers that spell a date need not rise with it: 01.2020, 2020.10, 31012020."""
    year = r"(19|20)\d\d"
    spelt = re.compile(rf"{year}\d{{4}}|{year}\.\d\d?|\d\d?\.{year}|\d{{1,4}}{year}")
    return table.is_numeric(column) and not all(map(spelt.fullmatch, table.text(column)))


def features_of(table: Table, columns: list[str], as_text: str | None) -> list[Feature]:
    return [
        {"column": column}
        if column != as_text and table.is_numeric(column)
        else {"column": column, "categories": sorted(set(table.text(column)) - {""})}
        for column in columns
    ]


def feature_names(schema: dict[str, Any]) -> list[str]:
    return ["_".join(filter(None, [f["column"], f.get("calendar")])) for f in schema["features"]]


def doubts(features: list[Feature], rows: int, has_time: bool) -> Iterator[str]:
    for feature in features:
        column, values = feature["column"], feature.get("categories", [])
        if values and not has_time and _are_dates(values[:: len(values) // 20 + 1]):
            yield (
                f"Column {column} holds dates, and data.time is not set. So the folds are random "
                f"and learn from the future. For a forecast, set data.time={column}."
            )
        elif len(values) > max(100, rows / 2):
            yield f"Column {column} is text that rarely repeats. Is it for data.drop?"


def _are_dates(cells: list[str]) -> bool:
    for order in dates.ORDERS:
        with contextlib.suppress(dates.Unreadable):
            return bool(dates.read_dates(cells, None, order))
    return False


def calendar_features(column: str, times: Times) -> list[Feature]:
    """Those that vary."""
    if not times.dates:
        log.info(
            f"Column {column} holds numbers, so it only orders the rows. If they are dates, "
            "data.date_format=excel or unix gives calendar features."
        )
        return []
    index = pd.DatetimeIndex(times.dates.clock)
    varying = [part for part in CALENDAR if np.ptp(getattr(index, part))]
    return [{"column": column, "calendar": part} for part in varying]


def encode(table: Table, features: list[Feature], times: Times | None) -> NDArray[np.float64]:
    """[rows, features]. A category is its position, and one that training never saw is missing."""
    x = np.empty((len(table), len(features)))
    for position, feature in enumerate(features):
        column = table.find(feature["column"], "the model needs it")
        if "calendar" in feature:
            if not (times and times.dates):
                raise table.error(0, column, "is not a date. See data.date_format")
            x[:, position] = getattr(pd.DatetimeIndex(times.dates.clock), feature["calendar"])
        elif "categories" in feature:
            cells = table.text(column)
            codes = pd.Index(feature["categories"], dtype=object).get_indexer(cells)
            if new := sorted({cells[row] for row in np.flatnonzero(codes < 0)} - {""}):
                log.warning(f"Column {column}: {', '.join(new[:5])} is new, and counts as missing.")
            x[:, position] = np.where(codes < 0, np.nan, codes)
        else:
            x[:, position] = table.numbers(column)
    return x


def has_target(table: Table, column: str) -> NDArray[np.bool_]:
    """In a column of words, NA is a class like any other."""
    if table.is_numeric(column):
        return ~np.isnan(table.numbers(column))
    return np.array(list(map(bool, table.text(column))), bool)


def read_target(table: Table, column: str, kind: str) -> tuple[NDArray[np.float64], list[str]]:
    """The values and no classes; or each row's class number, and the classes as they are spelt."""
    values: NDArray[Any]
    cells = table.text(column)
    if kind == "regression" or table.is_numeric(column):
        values = table.numbers(column)
        is_few = len(np.unique(values)) <= MAX_AUTO_CLASSES and (values == values.round()).all()
        if kind == "regression" or (kind == "auto" and not is_few):
            return values, []
    else:
        values = np.array(cells, dtype=object)
    _, first_rows, codes = np.unique(values, return_index=True, return_inverse=True)
    if kind == "auto" and len(first_rows) > max(20, len(cells) / 2):
        raise table.error(
            0,
            column,
            "is not a number, and as classes the column's values rarely repeat. See data.kind",
        )
    if not 2 <= len(first_rows) <= MAX_CLASSES:
        raise InputError(
            f"{table.path}: as classes, column {column} would have {len(first_rows):,}, and 2 to "
            f"{MAX_CLASSES:,} can be learnt. See data.target and data.kind."
        )
    return codes.astype(np.float64), [cells[row] for row in first_rows]
