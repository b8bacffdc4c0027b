"""Splits that do not leak: the file's own sides are used, and rows that belong together stay so."""

import contextlib
import logging
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import Config, InputError
from tasks._files import roles
from tasks._files.config import SplitKeys
from tasks._files.numbers import MISSING
from tasks._files.roles import TEST as TEST
from tasks._files.roles import TRAIN as TRAIN
from tasks._files.roles import UNUSED as UNUSED
from tasks._files.roles import VAL as VAL
from tasks._files.table import Table

log = logging.getLogger(__name__)

NAMES = ("train", "val", "test")
FEW = 30  # Fewer different samples than this can only be categories, which repeat by nature.

Sides = NDArray[np.int8]
Units = NDArray[np.intp]  # Rows with the same number must stay on one side.


class Plan(NamedTuple):
    given: Sides | None
    subjects: Units | None
    columns: set[str]  # These are no features.


def seed_of(config: Config, rules: int = 2) -> int:
    """Return the seed for a split, as `data_seed` gives it. The first `rules` have a fixed one."""
    return 0 if rules == 1 else config.seed if config.data_seed is None else config.data_seed


def read_plan(
    table: Table,
    data: SplitKeys,
    ignored: Collection[str | None] = (),
    is_timed: bool = False,
    time_advice: str = "",
    elsewhere: Sides | None = None,
) -> Plan:
    """Return what a table says about its split, or stop if a random one would leak unasked.

    The `ignored` columns are not looked at. `is_timed` says that the caller splits by time, and
    `time_advice` tells the user how to ask for that, with {} for the column. A split from
    `elsewhere`, such as the files' folders, holds unless the table or `data.split` gives another.
    """
    if table.format.rules == 1 and not (data.split or data.subject):
        return Plan(None, None, set())
    columns = [column for column in table.columns if column not in ignored]
    marking = [column for column in columns if roles.gives_sides(table, column)]
    given = None if data.split else elsewhere
    if data.split and data.split != "random":
        marking.append(table.find(data.split, "data.split"))
        given = read_sides(table, marking[-1])
    elif marking and not data.split:
        given = _agreed_sides(table, marking)
    subject = table.find(data.subject, "data.subject") if data.subject else None
    subjects = _subjects(table, subject, given) if subject else None
    if given is None and not (data.split or subject or is_timed):
        _refuse_a_random_split(table, columns, time_advice)
    if given is not None and VAL not in given and not (subject or is_timed):
        subjects = _subjects_kept_apart(table, columns, given)
    counters = [c for c in columns if c != subject and roles.counts_rows(table, c)]
    if counters:
        table.summary += f" {', '.join(counters)} only counts the rows, so it is no feature."
    return Plan(given, subjects, {*marking, *counters, *filter(None, [subject])})


def read_sides(table: Table, column: str) -> Sides:
    """Read a column of words such as train, or one of 0 and 1 with a name such as is_test."""
    if (side := roles.flagged_side(column)) is not None and table.is_numeric(column):
        other = TEST if side == TRAIN else TRAIN
        return np.where(table.numbers(column) > 0, side, other).astype(np.int8)
    cells = table.text(column)
    sides = {c: UNUSED if c.lower() in MISSING else roles.side_of(c) for c in dict.fromkeys(cells)}
    if wrong := [cell for cell, side in sides.items() if side is None]:
        problem = "is not train, val, test or empty. Fix it, or set data.split=random"
        raise table.error(cells.index(wrong[0]), column, problem)
    return np.array([sides[cell] for cell in cells], np.int8)


def _agreed_sides(table: Table, columns: list[str]) -> Sides:
    if all(map(table.is_numeric, columns)) and columns[1:]:  # Each is the mask of one side.
        masks = np.array([table.numbers(column) > 0 for column in columns])
        sides = np.array([roles.flagged_side(column) for column in columns], np.int8)
        if masks.sum(axis=0).max() == 1:
            rest = np.int8(UNUSED if TRAIN in sides else TRAIN)
            return np.where(masks.any(axis=0), sides[masks.argmax(axis=0)], rest)
    if columns[1:] and "split" not in columns:
        raise InputError(
            f"{table.path}: {' and '.join(columns)} each give a split. Set data.split to one."
        )
    column = "split" if "split" in columns else columns[0]
    table.summary += f" Its column {column} gives the split."
    return read_sides(table, column)


def _subjects(table: Table, column: str, given: Sides | None) -> Units:
    if "" in (cells := table.text(column)):
        raise table.error(cells.index(""), column, "is no subject, and each row needs one")
    subjects: Units = pd.factorize(np.array(cells, object))[0]
    if given is not None:
        used = given != UNUSED
        sides = pd.Series(given[used]).groupby(subjects[used]).transform("first").to_numpy()
        if len(astray := np.flatnonzero(used)[sides != given[used]]):
            problem = "is on two sides of the file's split. Set data.split=random, or unset "
            raise table.error(astray[0], column, problem + "data.subject")
    return subjects


def _subjects_kept_apart(table: Table, columns: list[str], given: Sides) -> Units | None:
    """Find repeating ids that a given split keeps on one side, as its validation then must too."""
    for column in columns if TEST in given else ():
        if roles.has_repeating_ids(table, column):
            with contextlib.suppress(InputError):
                subjects = _subjects(table, column, given)
                table.warn(
                    f"{table.path}: validation keeps each {column} on one side, as the test does."
                )
                return subjects
    return None


def _refuse_a_random_split(table: Table, columns: list[str], time_advice: str) -> None:
    found = []
    if "split" in columns and 2 <= len(set(table.text("split"))) <= 3:
        found.append("Column split may give a split. To use it, write train, val or test in it.")
    dated = roles.date_columns(table, columns)
    if dated or roles.are_dates(table.unnamed):
        name = f"[{','.join(dated)}]" if dated[1:] else "".join(dated) or "date"
        advice = time_advice or "Set data.split to a column that says train, val or test."
        found.append(
            f"The rows are dated by {name if dated else 'the unnamed first column'}, so a model "
            f"would learn from the future. {advice.format(name)}"
        )
    found += [
        f"The ids in column {column} repeat, so a model would be tested on those that it has "
        f"learnt. To keep each on one side, set data.subject={column}."
        for column in columns
        if column not in dated and roles.has_repeating_ids(table, column)
    ]
    if found:
        raise InputError(
            f"{table.path} is not split at random unasked. {' '.join(found)} If its rows are "
            "independent, set data.split=random."
        )


def copies(x: NDArray[Any], y: NDArray[Any] | None = None) -> Units | None:
    """Number the distinct rows of features. Return None if none repeats, or if all do by nature.

    A table of a few categories repeats its rows as new data will, so they may lie on both sides.
    """
    units: Units = pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(x), index=False))[0]
    distinct = units.max(initial=-1) + 1
    if distinct == len(x) or distinct < FEW:
        return None
    answers = distinct if y is None else len(pd.DataFrame(y).assign(unit=units).drop_duplicates())
    if answers > 1.2 * distinct:  # Equal rows have different targets, so they are other samples.
        if len(x) >= 10 * distinct:
            return None
    elif y is not None and (x[np.isfinite(x)] % 1).any():  # Fractions are no categories.
        return units
    by_chance = np.prod([_collisions(pd.factorize(column)[0] + 1) for column in x.T])
    return units if _collisions(units) > 2 * by_chance else None


def first_copies(samples: Iterable[Hashable]) -> Units:
    """Return for each sample, such as a text or a file's hash, the position of its first copy."""
    first: dict[Hashable, int] = {}
    return np.array([first.setdefault(each, at) for at, each in enumerate(samples)], np.intp)


def _collisions(codes: Units) -> float:
    """Return the chance that two different rows have the same code."""
    counts = np.bincount(codes)
    return float((counts * (counts - 1)).sum() / (len(codes) * (len(codes) - 1)))


def joined(*groupings: Units | None) -> Units | None:
    """Return the units in which rows stay together if any of the groupings says so."""
    known = [np.unique(each, return_inverse=True)[1] for each in groupings if each is not None]
    if not known:
        return None
    units, before = np.arange(len(known[0])), np.empty(0, np.intp)
    while not np.array_equal(units, before):
        before = units
        for groups in known:
            first = np.full(len(units), len(units))
            np.minimum.at(first, groups, units)
            units = units[first[groups]]
    return units


def deal(units: Units, classes: NDArray[Any] | None, shares: Sequence[float], seed: int) -> Units:
    """Return each row's position in `shares`. Units stay whole, and classes are spread evenly."""
    _, first, rows, sizes = np.unique(
        units, return_index=True, return_inverse=True, return_counts=True
    )
    wanted = [part for part, share in enumerate(shares) if share > 0]
    if len(sizes) < len(wanted):
        raise InputError(
            f"The data has {len(sizes)} different sample(s) or subject(s), too few to be split "
            f"into {len(wanted)} parts. See data.subject."
        )
    kinds = np.zeros(len(sizes)) if classes is None else classes[first]
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.argsort(kinds[order], kind="stable")]
    starts = set(order[np.unique(kinds[order], return_index=True)[1]].tolist())
    largest, total = int(np.argmax(shares)), sum(shares)
    parts, owed = np.zeros(len(sizes), np.intp), [0.0] * len(shares)
    for unit, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        owed = [rows + size * share / total for rows, share in zip(owed, shares, strict=True)]
        is_for_training = unit in starts and shares[largest] > total / 2  # Each class is learnt.
        parts[unit] = part = largest if is_for_training else max(wanted, key=owed.__getitem__)
        owed[part] -= size
    for part in wanted:
        if part not in parts:  # It gets a unit from the part that has most.
            spare = order[parts[order] == np.bincount(parts).argmax()]
            parts[max(spare, key=lambda unit: (unit not in starts, -sizes[unit]))] = part
    return parts[rows]


def assign(
    given: Sides | None,
    units: Units | None,
    classes: NDArray[Any] | None,
    val_fraction: float,
    test_fraction: float,
    seed: int,
) -> Sides:
    """Return each row's side. A given split is kept, and gets a val set if it has none."""
    rows = len(next(each for each in (given, units, classes) if each is not None))
    units = np.arange(rows) if units is None else units
    if given is None:
        shares = [1 - val_fraction - test_fraction, val_fraction, test_fraction]
        return deal(units, classes, shares, seed).astype(np.int8)
    sides = given.copy()
    leaking = (sides == TRAIN) & np.isin(units, units[sides > TRAIN])
    leaking |= (sides == VAL) & np.isin(units, units[sides == TEST])
    if leaking.any():
        log.warning(f"{leaking.sum():,} copies of held-out samples are left out.")
        sides[leaking] = UNUSED
    if not (train := sides == TRAIN).any():
        raise InputError("The split leaves no sample to train on. See data.split.")
    if val_fraction and VAL not in sides:
        kinds = None if classes is None else classes[train]
        sides[train] = deal(units[train], kinds, [1 - val_fraction, val_fraction], seed)
    return sides


def by_side(samples: Sequence[Any], sides: Sides) -> dict[str, list[Any]]:
    """Return the samples as `load_data` does, without a side that has none."""
    rows = {name: np.flatnonzero(sides == side).tolist() for side, name in enumerate(NAMES)}
    return {name: [samples[row] for row in each] for name, each in rows.items() if each}
