"""A table's columns as numbers: the features, the times and the groups."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tasks._files import dates
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.tabular import time_parts
from tasks.tabular.history import Past

log = logging.getLogger(__name__)

_AMOUNT = re.compile(r"[-+$€£]?[0-9][0-9.,]* ?[^\d\s.,]{1,5}")
CALENDAR = ("year", "month", "day", "day_of_week", "day_of_year", "hour", "minute")

# This is {"column": name}, with "categories" for text, "calendar" for a part of a date, or "past"
# and "rows" for what a forecast takes from the target.
Feature = dict[str, Any]


class Times(NamedTuple):
    order: NDArray[Any]
    dates: dates.Dates | None  # None for numbers that are not dates
    first_hour: int = 0  # of a column of hours

    @property
    def clock(self) -> NDArray[Any]:
        return self.dates.clock if self.dates else self.order


def listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def read_times(
    table: Table,
    names: str | list[str],
    usual_order: str | None = None,
    first_hour: int | None = None,
) -> Times:
    """Read one column, or several from the largest unit down. The defaults are the file's own."""
    column, *rest = columns = listed(names)
    if not rest:
        return _read_column(table, column, usual_order)
    found: dates.Dates | None
    if time_parts.is_year(table, column):
        found, rest = time_parts.from_year(table, columns)
    elif not (found := _read_column(table, column, usual_order).dates):
        raise table.error(0, column, "is no date or year, with which data.time's list must begin")
    hours, first_hour = time_parts.time_of_day(table, rest, first_hour)
    found = found._replace(clock=found.clock + hours, instant=found.instant + hours)
    return Times(found.instant, found, first_hour)


def _read_column(table: Table, column: str, usual_order: str | None) -> Times:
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
            found = dates.read_dates(cells, format, usual_order, table.format.rules > 1)
    except dates.Unreadable as error:
        raise table.error(error.row, column, error.reason) from None
    return Times(found.instant, found)


def _is_count(table: Table, column: str) -> bool:
    """Numbers that spell a date need not rise with it: 01.2020, 2020.10, 31012020."""
    year = r"(19|20)\d\d"
    spelt = re.compile(rf"{year}\d{{4}}|{year}\.\d\d?|\d\d?\.{year}|\d{{1,4}}{year}")
    return table.is_numeric(column) and not all(map(spelt.fullmatch, table.text(column)))


def features_of(
    table: Table, columns: list[str], as_text: list[str], order: NDArray[np.intp] | None
) -> list[Feature]:
    """Categories are sorted, or numbered as they first appear in the rows of `order`."""

    def categories(column: str) -> list[str]:
        cells = np.array(table.text(column), object)
        return list(filter(None, sorted(set(cells)) if order is None else pd.unique(cells[order])))

    return [
        {"column": column}
        if column not in as_text and table.is_numeric(column)
        else {"column": column, "categories": categories(column)}
        for column in columns
    ]


def feature_names(schema: dict[str, Any]) -> list[str]:
    parts = ("column", "calendar", "past", "rows")
    return ["_".join(str(f[part]) for part in parts if part in f) for f in schema["features"]]


def doubts(table: Table, features: list[Feature]) -> Iterator[str]:
    for feature in features:
        column, values = feature["column"], feature.get("categories", [])
        table.warn_of_twins(column, values)
        amounts = [value for value in values if _AMOUNT.fullmatch(value)]
        if len(amounts) > max(10, 0.9 * len(values)):
            if column not in map(plain, table.format.categorical):
                yield (
                    f"Column {column} is read as {len(values):,} categories, such as {amounts[0]}. "
                    "If these are amounts, remove the unit; if not, list it in data.categorical."
                )
        elif len(values) > max(100, len(table) / 2):
            yield f"Column {column} is text that rarely repeats. Is it for data.drop?"


def calendar_features(column: str, times: Times, is_forecast: bool) -> list[Feature]:
    """List those that vary, or for a forecast under data.rules 1 all but the year."""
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
    table: Table, features: list[Feature], rows: NDArray[np.intp], clock: Any, past: Past
) -> NDArray[np.float64]:
    """Return [rows, features]. `clock` and `past` have an entry for each of `rows`.

    A category is its position, and one that training never saw is missing.
    """
    x = np.empty((len(rows), len(features)))
    for position, feature in enumerate(features):
        column = table.find(feature["column"], "the model needs it")
        if "past" in feature:
            x[:, position] = past[feature["past"], feature.get("rows")]
        elif "calendar" in feature:
            if clock.dtype.kind != "M":
                raise table.error(0, column, "is not a date. See data.date_format")
            x[:, position] = getattr(pd.DatetimeIndex(clock), feature["calendar"])
        elif "categories" in feature:
            cells = table.text(column, feature["categories"])
            codes = pd.Index(feature["categories"], dtype=object).get_indexer(cells)
            if new := sorted({cells[row] for row in np.flatnonzero(codes < 0)} - {""}):
                log.warning(f"Column {column}: {', '.join(new[:5])} is new, and counts as missing.")
            x[:, position] = np.where(codes < 0, np.nan, codes)[rows]
        else:
            x[:, position] = table.numbers(column, infinite=True)[rows]
    return x


def read_groups(
    table: Table, columns: list[str], known: Sequence[str] = ()
) -> tuple[list[str], NDArray[np.intp]]:
    """Return the groups' names, such as `north / tea` for two columns, and each row's position."""
    if not columns:
        return [], np.zeros(len(table), np.intp)
    parts = [table.text(column, () if columns[1:] else known) for column in columns]
    for column, cells in zip(columns, parts, strict=True):
        if "" in cells:
            raise table.error(cells.index(""), column, "is no group, and each row needs one")
    joined = np.array([*map(" / ".join, zip(*parts, strict=True))], object)
    codes, names = pd.factorize(joined, sort=True)
    return names.tolist(), codes
