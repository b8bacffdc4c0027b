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
    seasons = {*calendar}
    for found in sorted({_peak(filled, of_changes=True), _peak(filled, of_changes=False)} - {0}):
        if all(found % n and abs(found - n) > 0.05 * n for n in seasons):
            seasons |= {found, _LONGER.get(found, found)}
    return sorted(n for n in seasons if 1.2 * n <= np.ptp(keys[series[0]]) + 1)


def _peak(series: list[Floats], of_changes: bool) -> int:
    """Return the lag at which the mean autocorrelation peaks clearly, or else 0.

    Changes show a sharp season under a trend, and levels a smooth one under noise.
    """
    varying = [each for each in series if len(each) > 8 and np.ptp(np.diff(each))]
    rests = [detrend(np.diff(each) if of_changes else each) for each in varying]
    if not (rests := [each for each in rests if each.any()]):
        return 0
    curves = [correlate(x, x)[len(x) - 1 :][: len(x) // 2 + 1] / (x @ x) for x in rests]
    longest = max(map(len, curves))
    curve = np.mean([np.pad(each, (0, longest - len(each))) for each in curves], axis=0)[1:]
    neighbours = np.maximum(np.append(1, curve[:-1]), np.append(curve[1:], 0))
    heights = curve - np.maximum(0, neighbours if of_changes else np.minimum.accumulate(curve))
    least = max(0.1 if of_changes else 0.3, min(0.6, 5 / sum(map(len, rests)) ** 0.5))
    return int(heights.argmax()) + 1 if heights.max() > least else 0
