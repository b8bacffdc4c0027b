"""Which rows a model learns from, and which it is scored on."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.splits import TEST, TRAIN, VAL, deal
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
    if rows.sides is not None:
        return _as_given(rows, rows.sides, data)
    classes = rows.y if rows.schema["classes"] else np.zeros(len(rows.y))
    gap = getattr(data, "gap", 0)
    if rows.times is None or getattr(data, "split", None) == "random":
        splits = _at_random(classes, rows.units, data)
    elif rows.forecast and rows.due is not None and len(rows.y):
        # With a horizon, the origin's own value is known.
        known = rows.due + gap + (not rows.forecast["horizon"])
        splits = _by_origin(rows.times, known, data)
    else:
        splits = _forward_in_time(rows.times, data, gap)
        if rows.due is not None and len(rows.y):
            splits = _without_overlap(splits, rows.times, rows.due)
        if rows.units is not None:
            splits = _of_new_subjects(splits, rows.units, data)
    too_few = any(len(train) < MIN_TRAINING_ROWS or not len(val) for train, val in splits.folds)
    if too_few or not splits.folds or (data.test_fraction and not len(splits.test)):
        spread = "" if rows.times is None else f" at {len(np.unique(rows.times)):,} times"
        raise InputError(
            f"{len(rows.y):,} rows{spread} are too few for {data.folds} folds"
            f"{' and a test set' if data.test_fraction else ''}. See data.folds"
            f"{' and data.gap' if gap else ''}"
            f"{' and data.horizon' if getattr(data, 'horizon', 0) else ''}."
        )
    return splits


def _as_given(rows: Rows, sides: NDArray[np.int8], data: Data) -> Splits:
    """The file's val rows are the one fold. If it has none, its train rows are cut into folds."""
    train = np.flatnonzero((sides == TRAIN) | (sides == VAL))
    learnt, val = (np.flatnonzero(sides[train] == side) for side in (TRAIN, VAL))
    if len(learnt) < MIN_TRAINING_ROWS:
        raise InputError(f"The file's split leaves {len(learnt)} rows to train on. See data.split.")
    folds = [(learnt, val)]
    if not len(val):
        rest = replace(rows.take(train), sides=None)
        folds = split(rest, data.model_copy(update={"test_fraction": 0})).folds
    return Splits(train, np.flatnonzero(sides == TEST), folds)


def _by_origin(times: NDArray[np.int64], known: NDArray[np.int64], data: Data) -> Splits:
    """A model learns the targets that are `known` at a cut, and forecasts from there on.

    The folds cover the newer half, since a model that has seen less says little about the last.
    A short series gets fewer of them.
    """
    first = min(len(times) - 1, int(len(times) * (1 - data.test_fraction)))
    cut = times[first] if data.test_fraction else known.max()
    train, test = np.flatnonzero(known <= cut), np.flatnonzero(times >= cut)
    times, known = times[train], known[train]
    starts = np.linspace(len(train) // 2, len(train), data.folds, endpoint=False, dtype=int)
    cuts = [*np.unique(times[starts[starts < len(train)]]), np.inf]
    folds = [
        (np.flatnonzero(known <= first), np.flatnonzero((times >= first) & (times < end)))
        for first, end in itertools.pairwise(cuts)
    ]
    folds = [fold for fold in folds if len(fold[0]) >= MIN_TRAINING_ROWS]
    return Splits(train, test if data.test_fraction else test[:0], folds)


def _without_overlap(splits: Splits, times: NDArray[np.int64], due: NDArray[np.int64]) -> Splits:
    """Under data.rules 1, leave out the rows before a cut whose targets lie at it or past it."""

    def before(learnt: Numbers, scored: Numbers) -> Numbers:
        return learnt[due[learnt] < times[scored[0]]] if len(scored) else learnt

    train = before(splits.train, splits.test)
    folds = [
        (np.flatnonzero(np.isin(train, before(learnt, val))), np.flatnonzero(np.isin(train, val)))
        for learnt, val in splits.folds
    ]
    return Splits(train, splits.test, folds)


def _of_new_subjects(splits: Splits, units: Numbers, data: Data) -> Splits:
    """Score only the later rows of those subjects that the model has not learnt."""
    folds = [(learnt, val[~np.isin(units[val], units[learnt])]) for learnt, val in splits.folds]
    folds = [fold for fold in folds if len(fold[1])]
    test = splits.test[~np.isin(units[splits.test], units[splits.train])]
    if not folds or (data.test_fraction and not len(test)):
        raise InputError(
            "The newest rows have no new subject to score. To hold out subjects, set "
            "data.split=random. To hold out the newest rows, unset data.subject."
        )
    return Splits(splits.train, test, folds)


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


def _at_random(classes: NDArray[np.float64], units: Numbers | None, data: Data) -> Splits:
    """Rows are lined up class by class and dealt out, so each set has its share of each class."""
    if units is None:
        shuffled = np.random.default_rng(data.split_seed).permutation(len(classes))
        lined_up = shuffled[np.argsort(classes[shuffled], kind="stable")]
        is_test = np.diff((np.arange(len(classes) + 1) * data.test_fraction).round()) > 0
        parts = np.zeros(len(classes), np.intp)
        parts[lined_up[~is_test]] = 1 + np.arange((~is_test).sum()) % data.folds
    else:
        shares = [data.test_fraction, *[(1 - data.test_fraction) / data.folds] * data.folds]
        parts = deal(units, classes, shares, data.split_seed)
    fold = parts[parts > 0] - 1
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(data.folds)]
    return Splits(np.flatnonzero(parts), np.flatnonzero(parts == 0), folds)
