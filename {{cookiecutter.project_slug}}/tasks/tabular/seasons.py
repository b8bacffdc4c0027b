"""Choosing the seasons of a forecast: the calendar's, and one that the values show."""

import numpy as np
from scipy.signal import correlate, detrend

from tasks.tabular.history import SERIES, Floats, Keys

MAX_SERIES, MAX_STEPS = 100, 20_000  # These are enough to see a season.
# These are the usual lengths of a day and its week, and of a week and its year.
_LONGER = {day: 7 * day for day in (24, 48, 96, 144, 288, 1440)} | {7: 364}


def find_seasons(calendar: list[int], values: Floats, keys: Keys) -> list[int]:
    """`keys` rise. A season counts if a series is long enough to repeat much of it."""
    series = np.split(np.arange(len(keys)), np.flatnonzero(np.diff(keys // SERIES)) + 1)
    series.sort(key=lambda rows: keys[rows[0]] - keys[rows[-1]])
    filled = []
    for rows in series[:MAX_SERIES]:
        steps = np.arange(keys[rows[0]], min(keys[rows[-1]] + 1, keys[rows[0]] + MAX_STEPS))
        filled.append(np.interp(steps, keys[rows], values[rows]))
    found = _peak([np.diff(each) for each in filled], 0.1) or _peak(filled, 0.3)
    seasons = {*calendar}
    if found and all(found % n and abs(found - n) > 0.05 * n for n in calendar):
        seasons |= {found, _LONGER.get(found, found)}
    return sorted(n for n in seasons if 1.2 * n <= np.ptp(keys[series[0]]) + 1)


def _peak(series: list[Floats], least: float) -> int | None:
    """Return the lag at which the mean autocorrelation peaks, if that is clear.

    Changes show a sharp season under a trend, and levels a smooth one under noise.
    """
    rests = [detrend(each) for each in series if len(each) >= 8 and np.ptp(np.diff(each))]
    if not rests:
        return None
    curves = [correlate(x, x)[len(x) - 1 :][: len(x) // 2 + 1] / (x @ x) for x in rests]
    longest = max(map(len, curves))
    curve = np.mean([np.pad(each, (0, longest - len(each))) for each in curves], axis=0)[1:]
    heights = np.minimum(curve, curve - np.minimum.accumulate(curve))
    is_clear = heights.max() > max(least, min(0.6, 5 / sum(map(len, rests)) ** 0.5))
    return int(heights.argmax()) + 1 if is_clear else None
