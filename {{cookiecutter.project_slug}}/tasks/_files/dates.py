"""Dates and times in the usual spellings. Where two readings both fit, neither is guessed."""

import contextlib
import datetime
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# These read the same everywhere. In all formats, a "-" stands for "-", "/" or "." in the cell.
_CLEAR = ["%Y-%m-%d", "%Y%m%d", "%Y-%m", "%m-%Y", "%Y年%m月%d日", "%Y年%m月", "%Y-%b-%d"]
_CLEAR += [
    spelling.replace("%b", month)
    for spelling in ("%d %b %Y", "%b %d %Y", "%d-%b-%Y", "%d-%b-%y", "%d %b %y", "%d%b%Y")
    + ("%b %Y", "%b-%Y", "%b-%y")
    for month in ("%b", "%B")
]
ORDERS = {
    "day first": ["%d-%m-%Y", "%d-%m-%y"],
    "month first": ["%m-%d-%Y", "%m-%d-%y"],
    "year first": ["%y-%m-%d"],
}
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S-%f", " %I:%M %p", " %I:%M:%S %p", " %I %p"]

_OFFSET = re.compile(r"(:\d\d(?:[.,]\d+)?) ?(?:Z|UTC|GMT|([-+])(\d\d):?(\d\d)?)$")
_DECORATION = re.compile(
    r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?<=\d)(st|nd|rd|th)\b|,|\(.\)|(?<=\bsep)t\b"
    r"|(?<=[a-z])\.|\.(?= [a-z])",
    re.IGNORECASE,
)
_QUARTER = re.compile(r"(\d{4})[-/: ]?Q([1-4])|Q([1-4])[-/ ]?(\d{4})", re.IGNORECASE)
_LONG_YEAR = re.compile(r"\d{4}")
_EPOCHS = {"excel": ("D", "1899-12-30"), "unix": ("s", "1970-01-01")}


class Dates(NamedTuple):
    clock: NDArray[np.datetime64]  # as written, for the calendar
    instant: NDArray[np.datetime64]  # less any UTC offset, for the order
    order: str | None  # one of ORDERS, if the cells show which


class Unreadable(Exception):
    def __init__(self, row: int, reason: str) -> None:
        self.row, self.reason = row, reason


def read_dates(
    cells: Sequence[str], format: str | None, usual: str | None = None, by_order: bool = True
) -> Dates:
    """`usual` is the order to take when several fit. `by_order` lets the rows show the century."""
    rows, distinct = pd.factorize(np.array(cells, dtype=object))
    texts, offsets = zip(*map(_without_offset, distinct), strict=True)
    try:
        if format:
            given = [re.sub(r" ?%z$", "", format) + clock.replace("-", ".") for clock in _CLOCKS]
            clock, order = _read(np.array(texts, dtype=object), given), None
            _require_all(clock, f"does not fit data.date_format, {format}")
        else:
            clock, order = _by_any_order(texts, usual)
    except Unreadable as error:
        raise Unreadable(int(np.argmax(rows == error.row)), error.reason) from None
    clock = clock[rows]
    is_short = "%y" in format if format else not any(map(_LONG_YEAR.search, texts))
    if by_order and is_short:
        clock = _in_their_centuries(clock)
    return Dates(clock, clock - np.array(offsets, "timedelta64[m]")[rows], order)


def _in_their_centuries(clock: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
    """Place two-digit years so that they follow on from each other, and end in the past."""
    dates = pd.Series(clock)
    read = dates.dt.year.to_numpy(np.int64)
    steps = (np.diff(read) + 50) % 100 - 50
    distinct = np.unique(read % 100)
    gaps = np.diff(distinct, append=distinct[0] + 100)
    if (np.abs(steps) <= 10).all() and ((steps >= 0).all() or (steps <= 0).all()):
        years = read[0] + np.append(0, steps.cumsum())  # The rows are sorted, and may span ages.
    else:  # The years begin after their one wide gap. Without one, each is the latest possible.
        last = distinct[gaps.argmax()] if (gaps > 10).sum() == 1 else this_year() + 1
        years = last - (last - read) % 100
    years += (this_year() + 20 - years.max()) // 100 * 100
    if (years > this_year() + 1).mean() > 0.1:
        years -= 100
    for shift in set(years - read) - {0}:
        dates[years - read == shift] += pd.DateOffset(years=int(shift))
    moved: NDArray[np.datetime64] = dates.to_numpy("datetime64[us]")
    return moved


def from_numbers(numbers: NDArray[np.float64], format: str | None) -> Dates | None:
    """None unless data.date_format says what they count."""
    if format not in _EPOCHS:
        return None
    unit, origin = _EPOCHS[format]
    seconds = np.round(numbers * (86_400 if unit == "D" else 1), 3)
    for _ in ("milli", "micro", "nano"):  # as seconds, these would lie past the year 5000
        if format == "unix" and np.median(np.abs(seconds)) > 1e11:
            seconds = seconds / 1000
    clock = np.datetime64(origin, "us") + (seconds * 1e6).round().astype("timedelta64[us]")
    years = clock.astype("datetime64[Y]").astype(int) + 1970
    if (wrong := (years < 1) | (years > 9999)).any():
        raise Unreadable(int(wrong.argmax()), f"does not fit data.date_format, {format}")
    return Dates(clock, clock, None)


def this_year() -> int:
    return datetime.date.today().year


def _without_offset(cell: str) -> tuple[str, int]:
    if not (found := _OFFSET.search(cell)):
        return cell, 0
    minutes = 60 * int(found[3] or 0) + int(found[4] or 0)
    return cell[: found.end(1)], -minutes if found[2] == "-" else minutes


def _by_any_order(cells: Sequence[str], usual: str | None) -> tuple[Any, str | None]:
    texts = np.array([_tidied(cell) for cell in cells], dtype=object)
    is_dotted = all(re.match(r"\d\d?\.", cell) for cell in cells)  # nobody writes 12.31.2024
    orders = [order for order in ORDERS if not (is_dotted and order == "month first")]
    readings = {}
    for order in orders:
        spellings = itertools.product([*_CLEAR, *ORDERS[order]], _CLOCKS)
        readings[order] = _read(texts, [day + clock for day, clock in spellings])
    whole = {order: clock for order, clock in readings.items() if not np.isnat(clock).any()}
    if not whole:
        furthest = max(readings.values(), key=lambda clock: np.isnat(clock).argmax())
        _require_all(
            furthest, "is no date, or is not spelt like the others. Fix it, or set data.date_format"
        )
    # The 31 of 31/01/24 is no year, as long as 2031 is far off.
    soon = np.datetime64(f"{this_year() + 2}")
    whole = {order: clock for order, clock in whole.items() if clock.max() < soon} or whole
    (order, clock), *others = whole.items()
    differing = [(name, other) for name, other in others if (other != clock).any()]
    if not differing:
        return clock, None if others else order
    if usual in whole:
        return whole[usual], usual
    name, other = differing[0]
    row = int((other != clock).argmax())
    mark, long_year = re.sub(r"\d", "", cells[row])[0], re.search(r"\d{4}", cells[row])
    one, two = (ORDERS[each][0 if long_year else -1].replace("-", mark) for each in (order, name))
    days = [each[row].astype("datetime64[D]") for each in (clock, other)]
    raise Unreadable(
        row,
        f"may be {days[0]} or {days[1]}, and no row shows which. "
        f"Set data.date_format='{one}' for the first, or '{two}' for the second",
    )


def _tidied(cell: str) -> str:
    text = " ".join(_DECORATION.sub(" ", unicodedata.normalize("NFKC", cell)).split())
    if quarter := _QUARTER.fullmatch(text):
        return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2:02}"
    text = re.sub(r"(?<=\d)T(?=\d)|(?<=\d)(?=[AaPp][Mm]$)", " ", text)
    return text.replace("/", "-").replace(".", "-").replace("- ", "-").rstrip("-")


def _read(texts: NDArray[Any], formats: list[str]) -> Any:
    """Each format that fits the first unread text reads all that it can. The rest stay NaT."""
    clock = np.full(len(texts), np.datetime64("NaT"), "datetime64[us]")
    while (unread := np.isnat(clock)).any():
        first = int(unread.argmax())
        if not (format := next((f for f in formats if _fits(texts[first], f)), None)):
            break
        parsed = pd.to_datetime(texts[unread], format=format, errors="coerce")
        if "%y" in format:  # 62 is 1962, where strptime says 2062
            parsed = parsed.where(
                parsed.year <= this_year() + 20, parsed - pd.DateOffset(years=100)
            )
        clock[unread] = parsed.to_numpy("datetime64[us]")
        if np.isnat(clock[first]):
            break
    return clock


def _fits(text: str, format: str) -> bool:
    if format.startswith("%Y%m%d") and len(text.partition(" ")[0]) != 8:
        return False  # strptime would take 201211 for the first of January
    with contextlib.suppress(ValueError, re.error):
        datetime.datetime.strptime(
            re.sub(r"([-.]\d{6})\d+$", r"\1", text), format
        )  # no nanoseconds
        return True
    return False


def _require_all(clock: NDArray[np.datetime64], reason: str) -> None:
    if np.isnat(clock).any():
        raise Unreadable(int(np.isnat(clock).argmax()), reason)
