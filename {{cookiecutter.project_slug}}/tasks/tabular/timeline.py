"""Naming times, and continuing a series of them past the end of a file."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DAY = pd.Timedelta(days=1)


def spelt(times: NDArray[Any]) -> list[str]:
    """Write dates as ISO 8601, with a clock only if one of them has it, and numbers plainly."""
    if times.dtype.kind == "M":
        return list(pd.DatetimeIndex(times).astype(str))
    return [np.format_float_positional(number, trim="-", precision=9) for number in times]


def following(times: NDArray[Any], count: int) -> NDArray[Any]:
    """Continue two or more rising times by their usual step. Holidays are not known."""
    steps = np.arange(1, count + 1)
    usual = np.sort(np.diff(times))[(len(times) - 2) // 2]
    if times.dtype.kind != "M":
        years, month = np.divmod(times, 100)
        if np.isin(years, range(1900, 2100)).all() and np.isin(month, range(1, 13)).all():  # 202412
            years, month = np.divmod(following(12 * years + month - 1, count), 12)
            return np.asarray(100 * years + month + 1)
        return np.asarray(times[-1] + usual * steps)
    seen, step = pd.DatetimeIndex(times), pd.Timedelta(usual)
    months = round(step / DAY / 30.44)
    if months and (step % (7 * DAY) or seen.day_of_week.nunique() > 1):
        dates = [_month_step(seen, months * int(n)) for n in steps]
        return np.array(dates, "datetime64[us]")
    if DAY < step < 7 * DAY and seen.day_of_week.nunique() < 7 <= len(seen):
        step = DAY  # on certain days of the week
    if pd.Timedelta(minutes=1) <= step <= DAY and seen[-1] - seen[0] >= 7 * DAY:
        # Weekends and nights are passed over, if the file has none.
        ahead = pd.date_range(seen[-1], periods=(count + 1) * 7 * (DAY // step), freq=step)[1:]
        is_open = ahead.day_of_week.isin(seen.day_of_week)
        is_open &= (ahead - ahead.normalize()).isin(seen - seen.normalize())
        if is_open.sum() >= count:
            return np.asarray(ahead[is_open][:count], "datetime64[us]")
    return np.asarray(times[-1] + usual * steps)


def _month_step(seen: Any, months: int) -> Any:
    offsets = pd.offsets
    for kind in (offsets.MonthEnd, offsets.MonthBegin, offsets.BMonthEnd, offsets.BMonthBegin):
        if all(map(kind().is_on_offset, seen[-12:])):
            return seen[-1] + kind(months)
    return seen[-1] + pd.DateOffset(months=months)
