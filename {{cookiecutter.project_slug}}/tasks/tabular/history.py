"""What a forecast knows of its target. Nothing here reads a value later than the origin.

A key places a row in its series and in time: a row one step later has the next key. The origin
is the key of the newest row that a forecast may use.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

SERIES = 2**40  # Each series has so many keys to itself.
WHOLE = SERIES // 4  # A window of this length holds all of a series so far.
SEASONS_BACK = 4
SHARPNESS = 4  # A simple forecast with twice the error gets a sixteenth of the weight.

Floats = NDArray[np.float64]
Keys = NDArray[np.int64]
# This maps a feature's "past" and "rows" to its values.
Past = dict[tuple[str, int | None], NDArray[Any]]


class Start(NamedTuple):
    """Holds, for each forecast, what is known of it before the trees are asked."""

    base: Floats  # what the trees correct
    scale: Floats  # the unit of that correction
    floor: Floats  # 0 for a series that has never been negative
    naive: Floats  # [forecasts, 1 + seasons]: the last known value, and each last season's

    def take(self, rows: Any) -> "Start":
        return Start(*(each[rows] for each in self))

    def to_label(self, y: Floats, learns: str) -> Floats:
        """Return what the trees learn: the `change` from the base, or else the `ratio` to it."""
        offset, unit = self._affine(learns)
        return np.asarray(np.divide(y - offset, unit, out=np.zeros(len(y)), where=unit > 0))

    def from_label(self, output: Floats, learns: str) -> Floats:
        offset, unit = self._affine(learns)
        return np.asarray(np.maximum(offset + unit * output, self.floor))

    def _affine(self, learns: str) -> tuple[Any, Floats]:
        return (self.base, self.scale) if learns == "change" else (0, abs(self.base) + self.scale)


class History:
    """Looks up the target's known values by their keys."""

    def __init__(self, values: Floats, keys: Keys, horizon: int, seasons: list[int]) -> None:
        known = np.flatnonzero(~np.isnan(values))
        self.rows = known[np.argsort(keys[known], kind="stable")]
        """The table's rows that have a value, in the order of their keys."""
        # The first entry belongs to no series, so that every search finds something.
        self._keys = np.append(-1, keys[self.rows])
        self._values = np.append(np.nan, values[self.rows])
        self._series = self._keys // SERIES
        self._first = np.searchsorted(self._series, self._series)
        self._sums = self._running(self._values, "cumsum")
        self.horizon, self.seasons = max(1, horizon), seasons
        # Without a horizon, a row's own columns matter most, and their effects need a steady unit.
        self._lately = 2 * max(12, horizon, *seasons) if horizon else WHOLE
        self._short = seasons[0] if seasons else 4

    def row_at(self, keys: Keys) -> NDArray[np.intp]:
        """Return the table's row at each key, or -1 if none has a value there."""
        at = self._upto(keys)
        return np.where(self._keys[at] == keys, np.append(-1, self.rows)[at], -1)

    def last(self, origins: Keys) -> Floats:
        at = self._upto(origins)
        return np.where(self._series[at] == origins // SERIES, self._values[at], np.nan)

    def of_classes(
        self, origins: Keys, steps: Keys, lags: list[int], windows: list[int]
    ) -> tuple[Past, Start]:
        """Return the features of a forecast of classes, which has no base."""
        naive, zeros = self._naive(origins, steps), np.zeros(len(origins))
        past: Past = {("last", None): naive[:, 0]} | self._lags(origins, steps, lags)
        past |= {("share", n): self._mean(self._sums, origins, n) for n in windows}
        return past | {("step", None): steps}, Start(zeros, zeros, zeros, naive)

    def of_numbers(
        self, origins: Keys, steps: Keys, lags: list[int], windows: list[int]
    ) -> tuple[Past, Start]:
        """Return the features of a forecast of numbers. None depends on a series' unit.

        The base is a mean of simple forecasts, weighted by how well each has done lately. Their
        error is the scale.
        """
        simple, errors = self._simple(origins, steps), self._recent_errors(origins, steps)
        least = errors.min(axis=1, keepdims=True)
        merits = np.divide(least, errors, out=np.ones_like(errors), where=errors > 0)
        weights = merits**SHARPNESS / (merits**SHARPNESS).sum(axis=1, keepdims=True)
        base = (weights * np.column_stack([*simple.values()])).sum(axis=1)
        scale = (weights * errors).sum(axis=1)

        levels = simple | self._lags(origins, steps, lags)
        levels |= {("mean", n): self._mean(self._sums, origins, n) for n in windows}
        sizes: Past = {name: values - base for name, values in levels.items()}
        sizes |= {("std", n): self._deviation(origins, n) for n in windows}
        moves = self._running(np.abs(self._values - self.last(self._keys - 1)), "cumsum")
        sizes |= {("moves", None): self._mean(moves, origins, self._short), ("base", None): base}
        unit = np.where(scale > 0, scale, np.nan)
        past: Past = {name: size / unit for name, size in sizes.items()}
        past |= {(f"merit_of_{name}", n): merits[:, at] for at, (name, n) in enumerate(simple)}
        lowest = self._running(self._values, "cummin")[self._upto(origins)]
        floor = np.where(lowest < 0, -np.inf, 0)
        return past | {("step", None): steps}, Start(
            base, scale, floor, self._naive(origins, steps)
        )

    def _simple(self, origins: Keys, steps: Keys) -> Past:
        """Return the forecasts that need no training. The last value stands in for any unknown."""
        now, last = self._upto(origins), self.last(origins)
        oldest = np.minimum(self._upto(origins - 8 * self._short - 1) + 1, now)
        slope = (last - self._values[oldest]) / np.maximum(1, self._keys[now] - self._keys[oldest])
        found: Past = {("last", None): last, ("drift", None): last + steps * slope}
        found["mean", None] = self._mean(self._sums, origins, WHOLE)
        for window in (3, self._short, 6 * self._short):
            found["mean", window] = self._mean(self._sums, origins, window)
        for season in self.seasons:
            then = origins - self._whole_seasons(steps, season)
            same = self._at(then + steps)
            changes, bumps = same - self._at(then), same - self._mean(self._sums, then, season)
            found |= {
                ("last_season", season): _first_known(same),
                ("mean_season", season): _mean_of_known(same),
                ("last_change", season): last + changes[0],
                ("mean_change", season): last + _mean_of_known(changes),
                ("shape", season): self._mean(self._sums, origins, season) + _mean_of_known(bumps),
            }
        return {name: np.where(np.isnan(each), last, each) for name, each in found.items()}

    def _recent_errors(self, origins: Keys, steps: Keys) -> Floats:
        """Return [forecasts, simple forecasts]. A few distances stand for all of the horizon's."""
        distances = np.unique(np.geomspace(1, self.horizon, 4).round().astype(np.int64))
        nearest = np.abs(np.log(steps[:, None] / distances)).argmin(axis=1)
        found = []
        for at, distance in enumerate(distances):
            earlier = np.maximum(self._keys - distance, self._keys[self._first])
            simple = self._simple(earlier, np.maximum(1, self._keys - earlier))
            wrong = np.abs(np.column_stack([*simple.values()]) - self._values[:, None])
            sums = self._running(wrong, "cumsum")
            found.append(self._mean(sums, origins[nearest == at], self._lately))
        errors = np.empty((len(origins), len(simple)))
        errors[np.argsort(nearest, kind="stable")] = np.concatenate(found)
        return np.nan_to_num(errors)

    def _lags(self, origins: Keys, steps: Keys, lags: list[int]) -> Past:
        """Return earlier values: before the origin, and at the same step of earlier seasons."""
        found: Past = {("lag", n): self._at(origins - n) for n in sorted({1, 2, 3, *lags})}
        for season in self.seasons:
            same = self._at(origins + steps - self._whole_seasons(steps, season))
            found |= {("lag", season): self._at(origins - season)}
            found |= {(f"season_{n + 1}_of", season): same[n] for n in range(3)}
        return found

    def _naive(self, origins: Keys, steps: Keys) -> Floats:
        last = self.last(origins)
        same = [self._at(origins + steps - self._whole_seasons(steps, n)) for n in self.seasons]
        return np.column_stack([last, *(_first_known(np.vstack([each, last])) for each in same)])

    def _whole_seasons(self, steps: Keys, season: int) -> Keys:
        """Return [SEASONS_BACK, forecasts]: the multiples of a season that reach the past."""
        return np.asarray(np.add.outer(np.arange(SEASONS_BACK), -(-steps // season)) * season)

    def _deviation(self, origins: Keys, window: int) -> Floats:
        centred = self._values - self._values[self._first]
        sums = self._running(np.column_stack([centred, centred**2]), "cumsum")
        mean, square = self._mean(sums, origins, window).T
        return np.asarray(np.sqrt(np.maximum(0, square - mean**2)))

    def _upto(self, keys: Keys) -> NDArray[np.intp]:
        return np.asarray(np.maximum(0, np.searchsorted(self._keys, keys, "right") - 1))

    def _at(self, keys: Keys) -> Floats:
        at = self._upto(keys)
        return np.where(self._keys[at] == keys, self._values[at], np.nan)

    def _running(self, values: Floats, how: str) -> Floats:
        """Start anew in each series, since a large one would round a small one away."""
        running = getattr(pd.DataFrame(np.nan_to_num(values)).groupby(self._series), how)()
        return np.asarray(running.to_numpy().reshape(values.shape))

    def _mean(self, sums: Floats, origins: Keys, window: int) -> Floats:
        """Return the mean over a window's rows from their running sums, or NaN if it has none."""
        end, before = self._upto(origins), self._upto(origins - window)
        counts = np.where(end > before, end - before, np.nan)
        is_inside = self._series[before] == self._series[end]
        totals = sums[end].T - np.where(is_inside.T, sums[before].T, 0)
        return np.asarray((totals / counts.T).T)


def _first_known(values: Floats) -> Floats:
    return np.asarray(values[np.isnan(values).argmin(axis=0), np.arange(values.shape[1])])


def _mean_of_known(values: Floats) -> Floats:
    counts = (~np.isnan(values)).sum(axis=0)
    return np.asarray(np.nansum(values, axis=0) / np.where(counts, counts, np.nan))
