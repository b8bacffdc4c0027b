"""A time that several columns give, such as a date and an hour, or a year and a month."""

import calendar
import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tasks._files import dates
from tasks._files.table import Table

_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?", re.IGNORECASE)


def is_year(table: Table, column: str) -> bool:
    return all(re.fullmatch(r"[12]\d{3}(\.0)?", cell) for cell in set(table.text(column)))


def from_year(table: Table, columns: list[str]) -> tuple[dates.Dates, list[str]]:
    """Read a year with a quarter, a week, or a month and perhaps a day. Return what is left too."""
    used = 3 if re.search("week|wk|^q|doy|of_?year", columns[1]) is None else 2
    parts = [[c.removesuffix(".0") for c in table.text(column)] for column in columns[:used]]
    cells, format = ["-".join(row) for row in zip(*parts, strict=True)], None
    if re.search("week|wk", columns[1]):
        cells, format = [f"{cell.replace('W', '')}-1" for cell in cells], "%G-%V-%u"
    elif re.search("doy|of_?year", columns[1]):
        format = "%Y-%j"
    elif used == 2 or "Q" in cells[0]:
        cells = [re.sub("-Q?", "Q", cell) for cell in cells]
    else:
        months = {name: str(n) for n, name in enumerate(calendar.month_name) if n}
        cells = [
            "-".join([year, months.get(month.title(), month), *(day or ["1"])])
            for year, month, *day in zip(*parts, strict=True)
        ]
    try:
        return dates.read_dates(cells, format), columns[used:]
    except dates.Unreadable as error:
        problem = f"gives {cells[error.row]}, which is no date. List data.time from the year down"
        raise table.error(error.row, columns[len(parts) - 1], problem) from None


def time_of_day(table: Table, columns: list[str], first_hour: int | None) -> tuple[Any, int]:
    """Read a column such as 13:30, or hours, minutes and seconds. Return the first hour too.

    That is 1 where hours are numbered from 1 to 24.
    """
    seconds: NDArray[Any] = np.zeros(len(table))
    for column, unit, limit in zip(columns, (3600, 60, 1), (24, 59, 59), strict=False):
        if not table.is_numeric(column):
            codes, cells = pd.factorize(np.array(table.text(column), object))
            found = np.array([*map(_seconds, cells)])[codes]
            is_wrong = np.isnan(found)
        else:
            found = table.numbers(column)
            is_wrong = ~((found >= 0) & (found <= limit))
            if limit == 24 and first_hour is None:
                first_hour = int(found.min() >= 1 and found.max() == 24)
            found = (found - (first_hour or 0) * (limit == 24)) * unit
        if is_wrong.any():
            problem = "is no time of day. After its date, data.time takes 13:30, or 13 and 30"
            raise table.error(int(is_wrong.argmax()), column, problem)
        seconds = seconds + found
    return (seconds * 1e6).round().astype("timedelta64[us]"), first_hour or 0


def _seconds(cell: str) -> float:
    if not (found := _CLOCK.fullmatch(cell)):
        return np.nan
    hour = int(found[1]) % 12 + 12 * (found[4].lower() == "p") if found[4] else int(found[1])
    return 3600 * hour + 60 * int(found[2]) + float(found[3] or 0)
