"""Counting time in a series' own steps, and continuing it past the end of a file."""

import calendar
import datetime
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

SECOND = 10**6  # Dates are counted in microseconds.
DAY = 86_400 * SECOND
MONTH = 2_629_746 * SECOND  # This is the mean length of one.
MONDAY = np.datetime64("1969-12-29", "us")
_UNITS = {
    "s|sec|seconds?": SECOND,
    "min|t|minutes?": 60 * SECOND,
    "h|hours?|hourly": 3600 * SECOND,
    "d|b|days?|daily": DAY,
    "w(-[a-z]{3})?|weeks?|weekly": 7 * DAY,
    "b?m[se]?|months?|monthly": MONTH,
    "b?q[se]?|quarters?|quarterly": 3 * MONTH,
    "b?y[se]?|years?|yearly": 12 * MONTH,
}

Times = NDArray[Any]  # These are dates as a wall clock shows them, or numbers.


class Clock(NamedTuple):
    """Describes the steps of a series. Hours and weekdays that are closed do not count."""

    kind: str  # "dates", "numbers", or "yyyymm" for numbers such as 202412
    step: float
    weekdays: list[int] = []  # the open ones, unless all are
    slots: list[int] = []  # the open steps of a day, unless all are

    @property
    def months(self) -> int:
        return int(self.step // MONTH) if self.kind == "dates" and not self.step % MONTH else 0

    def __str__(self) -> str:
        if self.kind != "dates":
            return f"{self.step:g}"
        if self.months:
            return f"{self.months} month(s)"
        days, rest = divmod(self.step, DAY)
        text = str(datetime.timedelta(microseconds=self.step)) if rest else f"{days} day(s)"
        text += f", {len(self.slots)} times a day" if self.slots else ""
        names = ", ".join(calendar.day_abbr[day] for day in self.weekdays)
        return f"{text} on {names}" if names else text

    def seasons(self) -> list[int]:
        """Return the steps in a day and a week, in a week and a year, or in a year."""
        days = len(self.weekdays) or 7
        if self.kind != "dates":
            lengths = [12 / self.step] if self.kind == "yyyymm" else []
        elif self.step > DAY:
            lengths = [12 * MONTH / self.step]
        elif self.step == DAY:
            lengths = [days, 52 * days]  # A year of whole weeks keeps the weekday.
        else:
            lengths = [n * (len(self.slots) or DAY / self.step) for n in (1, days)]
        return sorted({round(length) for length in lengths} - {0, 1})

    def distances(self, times: Times) -> NDArray[np.float64]:
        """Return the steps from each time to the next."""
        return np.asarray(np.diff(self._ticks(times)) / self.step)

    def following(self, times: Times, count: int) -> Times:
        """Continue rising times. Holidays are not known."""
        ahead = np.arange(1, count + 1)
        if self.months:
            return _following_months(pd.DatetimeIndex(times[-12:]), self.months * ahead)
        if self.kind == "dates" and 13 * DAY <= self.step <= 17 * DAY:
            seen = pd.DatetimeIndex(times[-6:])
            for twice in (pd.offsets.SemiMonthBegin, pd.offsets.SemiMonthEnd):
                if len(seen) > 2 and all(map(twice().is_on_offset, seen)):
                    return np.array([seen[-1] + twice(int(n)) for n in ahead], "datetime64[us]")
        ticks, half = self._ticks(times[-5:]), self.step // 2
        # The newest time may be off its beat, as a Thursday is before a holiday.
        shift = np.sort((ticks - ticks[-1] + half) % self.step - half)[(len(ticks) - 1) // 2]
        return self._times(ticks[-1] + (shift if self.kind == "dates" else 0) + self.step * ahead)

    def _open_steps(self) -> NDArray[Any]:
        daily = DAY // int(self.step)
        days = daily * np.array(self.weekdays or range(7))
        return np.asarray(np.add.outer(days, self.slots or range(daily))).ravel()

    def _ticks(self, times: Times) -> NDArray[Any]:
        """Place times on an axis that leaves out the closed ones."""
        if self.kind != "dates":
            return times // 100 * 12 + times % 100 - 1 if self.kind == "yyyymm" else times
        ticks = (times - MONDAY).astype(np.int64)
        if not (self.weekdays or self.slots):
            return np.asarray(ticks)
        steps, weeks = self._open_steps(), ticks // (7 * DAY)
        within = np.searchsorted(steps, ticks % (7 * DAY) // self.step)
        return np.asarray((weeks * len(steps) + within) * self.step + ticks % self.step)

    def _times(self, ticks: NDArray[Any]) -> Times:
        if self.kind != "dates":
            return ticks // 12 * 100 + ticks % 12 + 1 if self.kind == "yyyymm" else ticks
        if self.weekdays or self.slots:
            steps = self._open_steps()
            weeks, within = np.divmod(ticks // self.step, len(steps))
            ticks = weeks * 7 * DAY + steps[within] * self.step + ticks % self.step
        return np.asarray(MONDAY + ticks.astype("timedelta64[us]"))


def parse_frequency(text: str) -> tuple[float, str, int]:
    """Split a frequency such as 15min into 15, min and the length of that unit, if it has one."""
    if found := re.fullmatch(r"(\d+(?:\.\d+)?)? ?([a-z-]*)", text.lower()):
        count, unit = float(found[1] or 1), found[2]
        lengths = [length for names, length in _UNITS.items() if re.fullmatch(names, unit)]
        if count and (lengths or not unit):
            return count, unit, sum(lengths)
    raise ValueError("must be such as 15min, h, D, B (Monday to Friday), W, M, Q, Y or a number")


def find_clock(times: Times, is_next: NDArray[np.bool_], frequency: str | None = None) -> Clock:
    """`times` rise within each series, and `is_next` marks the distances that lie within one."""
    count, unit, length = parse_frequency(frequency) if frequency else (0, "", 0)
    if times.dtype.kind != "M":
        is_month = np.isin(times % 100, range(1, 13)) & np.isin(times // 100, range(1900, 2100))
        clock = Clock("yyyymm" if is_month.all() else "numbers", 1)
        given = 0 if unit else count
        return clock._replace(step=given or _usual(clock.distances(times)[is_next]))
    seen = pd.DatetimeIndex(np.unique(times))
    days = np.bincount(seen.day_of_week, minlength=7)
    weekdays = np.flatnonzero(days > 0.05 * days.max()).tolist()  # One Saturday does not count.
    gaps = np.diff(times).astype(np.int64)[is_next]
    step, span = int(count * length or _usual(gaps)), (seen[-1] - seen[0]).days
    if unit in ("d", "b"):
        is_business = unit == "b" and step == DAY
        return Clock("dates", step, [0, 1, 2, 3, 4] if is_business else [])
    if not length:
        months = round(step / MONTH)
        is_exact = not (gaps % step).any() and seen.day.nunique() > 4  # as every fourth week is
        if months and abs(step - months * MONTH) < 5 * DAY and not is_exact:
            step = months * MONTH
        elif DAY < step < 7 * DAY and len(weekdays) < 7 <= len(seen):
            step = DAY  # The series has certain days of the week.
    if step < SECOND or DAY % step:
        return Clock("dates", step)
    slots = np.unique((times - MONDAY).astype(np.int64) % DAY // step).tolist()
    has_nights = span >= 2 and len(slots) < DAY // step * (1 if span >= 7 else 0.75)
    return Clock("dates", step, weekdays if len(weekdays) < 7 <= span else [], slots * has_nights)


def _usual(gaps: NDArray[Any]) -> float:
    """Return the step. Most rows may be missing, and times may be a little early or late."""
    if not len(gaps := np.sort(gaps[gaps > 0])):
        return 1
    short = gaps[len(gaps) // 10]
    near = gaps[(gaps >= short) & (gaps < 1.5 * short)]
    usual = near[(len(near) - 1) // 2]
    is_astray = np.abs(gaps / usual - np.round(gaps / usual)) > 0.2
    if is_astray.mean() <= 0.2:
        return float(usual)
    return float(gaps[len(gaps) // 2] if (gaps % gaps[0]).any() else gaps[0])


def _following_months(seen: Any, ahead: NDArray[Any]) -> Times:
    offsets = pd.offsets
    kinds = (offsets.MonthEnd, offsets.MonthBegin, offsets.BMonthEnd, offsets.BMonthBegin)
    shares = [np.mean([*map(kind().is_on_offset, seen)]) for kind in kinds]
    if max(shares) < 0.75:  # A holiday moves a few of them.
        return np.array([seen[-1] + pd.DateOffset(months=int(n)) for n in ahead], "datetime64[us]")
    kind = kinds[np.argmax(shares)]
    newest = kind().rollforward(seen[-1].replace(day=1))
    return np.array([newest + kind(int(n)) for n in ahead], "datetime64[us]")


def spelt(times: Times) -> list[str]:
    """Write dates as ISO 8601, with a clock only if one of them has it, and numbers plainly."""
    if times.dtype.kind == "M":
        return list(pd.DatetimeIndex(times).astype(str))
    return [np.format_float_positional(number, trim="-", precision=9) for number in times]
