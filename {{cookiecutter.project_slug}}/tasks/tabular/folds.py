"""Which rows a model learns from, and which it is scored on."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks.tabular.config import Data
from tasks.tabular.rows import Rows

MIN_TRAINING_ROWS = 5  # in the smallest fold

Numbers = NDArray[np.intp]


class Splits(NamedTuple):
    train: Numbers  # the final model's rows
    test: Numbers
    folds: list[tuple[Numbers, Numbers]]  # to learn from and to validate on: positions in `train`

    def parts(self) -> list[tuple[Numbers, Numbers]]:
        """Return the folds as numbers of rows."""
        return [(self.train[learnt], self.train[val]) for learnt, val in self.folds]


def split(rows: Rows, data: Data) -> Splits:
    if rows.times is None:
        splits = _at_random(rows.y if rows.schema["classes"] else np.zeros(len(rows.y)), data)
    else:
        splits = _forward_in_time(rows.times, data, getattr(data, "gap", 0))
        if rows.due is not None and len(rows.y):
            splits = _without_overlap(splits, rows.times, rows.due)
    too_few = any(len(train) < MIN_TRAINING_ROWS or not len(val) for train, val in splits.folds)
    if too_few or (data.test_fraction and not len(splits.test)):
        spread = "" if rows.times is None else f" at {len(np.unique(rows.times)):,} times"
        raise InputError(
            f"{len(rows.y):,} rows{spread} are too few for {data.folds} folds"
            f"{' and a test set' if data.test_fraction else ''}. See data.folds"
            f"{' and data.gap' if getattr(data, 'gap', 0) else ''}"
            f"{' and data.horizon' if getattr(data, 'horizon', 0) else ''}."
        )
    return splits


def _without_overlap(splits: Splits, times: NDArray[np.int64], due: NDArray[np.float64]) -> Splits:
    """Leave out the rows before a cut whose targets lie at it or past it."""

    def before(learnt: Numbers, scored: Numbers) -> Numbers:
        return learnt[due[learnt] < times[scored[0]]] if len(scored) else learnt

    train = before(splits.train, splits.test)
    folds = [
        (np.flatnonzero(np.isin(train, before(learnt, val))), np.flatnonzero(np.isin(train, val)))
        for learnt, val in splits.folds
    ]
    return Splits(train, splits.test, folds)


def _forward_in_time(times: NDArray[np.int64], data: Data, gap: int) -> Splits:
    """Cuts fall only where the time changes. Each fold learns from all that came before it."""
    starts = np.append(np.flatnonzero(np.diff(times, prepend=-1)), len(times))  # of each timestamp

    def nearest(row: float) -> int:
        return int(np.abs(starts - row).argmin())

    def before(stamp: int) -> Numbers:
        return np.arange(starts[max(0, stamp - gap)])

    last = len(starts) - 1
    test = (
        min(nearest(len(times) * (1 - data.test_fraction)), last - 1)
        if data.test_fraction
        else last
    )
    stamps = max(0, test - gap) if data.test_fraction else last
    cuts = [stamps]
    for block in range(data.folds, 0, -1):  # as even in rows as a timestamp for each allows
        even = nearest(starts[stamps] * block / (data.folds + 1))
        cuts.insert(0, max(0, min(max(even, gap + block), cuts[0] - 1)))
    folds = [
        (before(first), np.arange(starts[first], starts[end]))
        for first, end in zip(cuts, cuts[1:], strict=False)
    ]
    return Splits(np.arange(starts[stamps]), np.arange(starts[test], len(times)), folds)


def _at_random(classes: NDArray[np.float64], data: Data) -> Splits:
    """Rows are lined up class by class and dealt out, so each set has its share of each class."""
    shuffled = np.random.default_rng(data.split_seed).permutation(len(classes))
    lined_up = shuffled[np.argsort(classes[shuffled], kind="stable")]
    is_test = np.diff((np.arange(len(classes) + 1) * data.test_fraction).round()) > 0
    rest = lined_up[~is_test]
    fold = (np.arange(len(rest)) % data.folds)[np.argsort(rest)]
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(data.folds)]
    return Splits(np.sort(rest), np.sort(lined_up[is_test]), folds)
