"""A table's columns as numbers: the features, the times and the target."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files import dates
from tasks._files.numbers import MISSING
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
    is_compact_date = len(cells[0]) == 8 and cells[0].isdecimal() and cells[0][:2] in ("19", "20")
    is_count = not format and not is_compact_date and all(_is_plain(cell) for cell in cells[:100])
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


def _is_plain(cell: str) -> bool:
    return cell.removeprefix("-").replace(",", ".").replace(".", "", 1).isdecimal()


def features_of(table: Table, columns: list[str], as_text: str | None) -> list[Feature]:
    features: list[Feature] = []
    for column in columns:
        if column != as_text and table.is_numeric(column):
            features.append({"column": column})
            continue
        categories = sorted(set(table.text(column)) - {""})
        if len(categories) > max(100, len(table) / 2):
            log.warning(f"Column {column} is text that rarely repeats. Is it for data.drop?")
        features.append({"column": column, "categories": categories})
    return features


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
    cells = table.text(column)
    missing = MISSING if table.is_numeric(column) else {""}
    return np.array([cell.lower() not in missing for cell in cells], bool)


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
    if not 2 <= len(first_rows) <= MAX_CLASSES:
        raise InputError(
            f"{table.path}: as classes, column {column} would have {len(first_rows):,}, and 2 to "
            f"{MAX_CLASSES:,} can be learnt. See data.target and data.kind."
        )
    return codes.astype(np.float64), [cells[row] for row in first_rows]
