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
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.tabular.history import Feature, History

log = logging.getLogger(__name__)

MAX_AUTO_CLASSES = 10
MAX_CLASSES = 1000
_AMOUNT = re.compile(r"[-+$€£]?[0-9][0-9.,]* ?[^\d\s.,]{1,5}")
CALENDAR = ("year", "month", "day", "day_of_week", "day_of_year", "hour", "minute")


class Times(NamedTuple):
    order: NDArray[Any]
    dates: dates.Dates | None  # None for numbers that are not dates

    @property
    def clock(self) -> NDArray[Any]:
        return self.dates.clock if self.dates else self.order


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


def features_of(
    table: Table, columns: list[str], as_text: str | None, order: NDArray[np.intp] | None
) -> list[Feature]:
    """Categories are sorted, or numbered as they first appear in the rows of `order`."""

    def categories(column: str) -> list[str]:
        cells = np.array(table.text(column), object)
        return list(filter(None, sorted(set(cells)) if order is None else pd.unique(cells[order])))

    return [
        {"column": column}
        if column != as_text and table.is_numeric(column)
        else {"column": column, "categories": categories(column)}
        for column in columns
    ]


def feature_names(schema: dict[str, Any]) -> list[str]:
    parts = ("column", "calendar", "past", "rows")
    return ["_".join(str(f[part]) for part in parts if part in f) for f in schema["features"]]


def doubts(table: Table, features: list[Feature], has_time: bool) -> Iterator[str]:
    random = "and data.time is not set. So the folds are random and learn from the future."
    if not has_time and all(table.unnamed or [""]) and _are_dates(table.unnamed):
        yield f"The unnamed first column holds dates, {random} For a forecast, set data.time=date."
    for feature in features:
        column, values = feature["column"], feature.get("categories", [])
        table.warn_of_twins(column, values)
        amounts = [value for value in values if _AMOUNT.fullmatch(value)]
        if values and not has_time and _are_dates(values[:: len(values) // 20 + 1]):
            yield f"Column {column} holds dates, {random} For a forecast, set data.time={column}."
        elif len(amounts) > max(10, 0.9 * len(values)):
            if column not in map(plain, table.format.categorical):
                yield (
                    f"Column {column} is read as {len(values):,} categories, such as {amounts[0]}. "
                    "If these are amounts, remove the unit; if not, list it in data.categorical."
                )
        elif len(values) > max(100, len(table) / 2):
            yield f"Column {column} is text that rarely repeats. Is it for data.drop?"


def _are_dates(cells: list[str]) -> bool:
    for order in dates.ORDERS:
        with contextlib.suppress(dates.Unreadable):
            return bool(dates.read_dates(cells, None, order))
    return False


def calendar_features(column: str, times: Times, is_forecast: bool) -> list[Feature]:
    """List those that vary. A forecast's cannot depend on later rows, and no year comes again."""
    if not times.dates:
        log.info(
            f"Column {column} holds numbers, so it only orders the rows. If they are dates, "
            "data.date_format=excel or unix gives calendar features."
        )
        return []
    index = pd.DatetimeIndex(times.dates.clock)
    varying = [part for part in CALENDAR if np.ptp(getattr(index, part))]
    return [
        {"column": column, "calendar": part} for part in (CALENDAR[1:] if is_forecast else varying)
    ]


def encode(
    table: Table, features: list[Feature], times: Times | None, history: History | None
) -> NDArray[np.float64]:
    """[rows, features]. A category is its position, and one that training never saw is missing."""
    x = np.empty((len(table), len(features)))
    for position, feature in enumerate(features):
        column = table.find(feature["column"], "the model needs it")
        if history and "past" in feature:
            is_class = any("past" in each and "categories" in each for each in features)
            x[:, position] = history.feature(feature, is_class)
        elif "calendar" in feature:
            if not (times and times.dates):
                raise table.error(0, column, "is not a date. See data.date_format")
            x[:, position] = getattr(pd.DatetimeIndex(times.dates.clock), feature["calendar"])
        elif "categories" in feature:
            cells = table.text(column, feature["categories"])
            codes = pd.Index(feature["categories"], dtype=object).get_indexer(cells)
            if new := sorted({cells[row] for row in np.flatnonzero(codes < 0)} - {""}):
                log.warning(f"Column {column}: {', '.join(new[:5])} is new, and counts as missing.")
            x[:, position] = np.where(codes < 0, np.nan, codes)
        else:
            x[:, position] = table.numbers(column, infinite=True)
    return x


def read_groups(table: Table, column: str | None) -> tuple[list[str], NDArray[np.intp]]:
    """Return the groups' names, and each row's position among them."""
    if not column:
        return [], np.zeros(len(table), np.intp)
    if "" in (cells := table.text(column)):
        raise table.error(cells.index(""), column, "is no group, and each row needs one")
    codes, names = pd.factorize(np.array(cells, object), sort=True)
    return names.tolist(), codes


def has_target(table: Table, column: str) -> NDArray[np.bool_]:
    if table.is_numeric(column):
        return ~np.isnan(table.numbers(column))
    return np.array(list(map(bool, table.labels(column))), bool)


def read_target(table: Table, column: str, kind: str) -> tuple[NDArray[np.float64], list[str]]:
    """Return the values and no classes; or each row's class number, and the classes as spelt."""
    values: NDArray[Any]
    known, cells = has_target(table, column), np.array(table.text(column), object)
    if kind == "regression" or table.is_numeric(column):
        values = (numbers := table.numbers(column))[known]
        is_few = len(np.unique(values)) <= MAX_AUTO_CLASSES and (values == values.round()).all()
        if kind == "regression" or (kind == "auto" and not is_few):
            return numbers, []
    else:
        values = cells[known]
    _, first_rows, codes = np.unique(values, return_index=True, return_inverse=True)
    if kind == "auto" and len(first_rows) > max(20, len(values) / 2):
        raise table.error(
            int(known.argmax()),
            column,
            "is not a number, and as classes the column's values rarely repeat. See data.kind",
        )
    if not 2 <= len(first_rows) <= MAX_CLASSES:
        raise InputError(
            f"{table.path}: as classes, column {column} would have {len(first_rows):,}, and 2 to "
            f"{MAX_CLASSES:,} can be learnt. See data.target and data.kind."
        )
    numbers = np.full(len(table), np.nan)
    numbers[known] = codes
    return numbers, cells[known][first_rows].tolist()


def target_like(table: Table, column: str, classes: list[str]) -> NDArray[np.float64]:
    """Read another file's target as training did. A class may be spelt 1 there and 1.0 here."""
    if not classes:
        return table.numbers(column)
    cells: Any = table.text(column, classes)
    names = pd.Index(classes, dtype=object)
    if table.is_numeric(column) and pd.to_numeric(names, errors="coerce").notna().all():
        cells, names = table.numbers(column), pd.to_numeric(names)
    codes = names.get_indexer(cells)
    if (new := (codes < 0) & has_target(table, column)).any():
        raise table.error(int(new.argmax()), column, "is not a class that the model has learnt")
    return np.where(codes < 0, np.nan, codes)
