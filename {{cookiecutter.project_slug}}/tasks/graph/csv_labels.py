"""The labels and the splits in the user's file of nodes."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files import splits
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.graph.config import Csv
from tasks.graph.graph import NO_SPLIT

FEW_CLASSES = 20


def read_classes(table: Table, column: str) -> tuple[list[str], NDArray[np.int64]]:
    """Return the classes, and each node's number among them, or -1 if it has no label."""
    cells = table.labels(column)
    classes = sorted(set(cells) - {""})
    if column not in map(plain, table.format.categorical):
        others = [name for name in classes if not re.fullmatch(r"-(1|100|99+)([.,]0+)?", name)]
        # It is a class in -1 against 1, and on a scale that goes further down.
        if 2 <= len(others) < len(classes) and not any(re.match(r"-\d", n) for n in others):
            mark, classes = min({*classes} - {*others}).partition(".")[0], others
            table.warn(
                f"{table.path}, column {column}: {mark} usually means no label, and is read so. "
                f"If it is a class, set data.categorical=[{column}]."
            )
        _check_are_classes(table, column, classes, sum(map(set(classes).__contains__, cells)))
    if len(classes) < 2:
        raise InputError(f"{table.path}: column {column} must hold two classes or more.")
    table.warn_of_twins(column, classes)
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, np.array([numbers.get(cell, -1) for cell in cells])


def _check_are_classes(table: Table, column: str, classes: list[str], labelled: int) -> None:
    """Refuse names and amounts, of which a model could only learn the training nodes by heart."""
    place, count = f"{table.path}, column {column}", len(classes)
    if count == labelled > 1:
        raise InputError(
            f"{place}: each label occurs once, so these are no classes. In Gephi's files, Label "
            f"is the display name. Set data.target to one of {', '.join(table.columns[:30])}."
        )
    is_numeric, is_many = table.is_numeric(column), count > FEW_CLASSES
    has_fractions = is_numeric and any(re.search(r"[.,]\d*[1-9]", name) for name in classes)
    advice = (
        "This task predicts classes. Group amounts into ranges, or see data.target. If they are "
        f"classes, set data.categorical=[{column}]."
    )
    if is_many and count > labelled / 2:
        raise InputError(f"{place}: {count:,} values on {labelled:,} nodes rarely repeat. {advice}")
    if is_many and has_fractions:
        raise InputError(f"{place}: its {count:,} different numbers look like amounts. {advice}")
    if has_fractions or is_many and is_numeric and not {"0", "1", "0.0", "1.0"} & set(classes):
        table.warn(f"{place}: each of its {count:,} different numbers is a class. {advice}")


def zero_or_one(table: Table, column: str) -> NDArray[np.int8]:
    values = table.numbers(column)
    if (wrong := ~np.isnan(values) & (values != 0) & (values != 1)).any():
        raise table.error(int(wrong.argmax()), column, "is not 0, 1 or empty. See data.missing")
    return np.nan_to_num(values, nan=-1).astype(np.int8)


def read_split(
    table: Table, data: Csv, labels: NDArray[Any], ignored: list[str]
) -> tuple[NDArray[np.int8], set[str]]:
    """Return each node's side, and the columns that are no features for the split's sake.

    Nodes with equal features are no copies, since each has its own place in the graph.
    """
    known: Any = (labels.reshape(len(table), -1) >= 0).any(axis=1)
    if data.rules > 1:
        given, subjects, columns = splits.read_plan(table, data, ignored)
    else:
        column = table.find(data.split, "data.split") if data.split else "split"
        given = splits.read_sides(table, column) if column in table.columns else None
        subjects, columns = None, {column}
    if given is None and subjects is None:
        return _random_split(data, labels, known), columns
    codes = np.full(len(table), NO_SPLIT, np.int8)
    given = None if given is None else given[known]
    subjects = None if subjects is None else subjects[known]
    classes = labels[known] if labels.ndim == 1 else None
    shares = data.val_fraction, data.test_fraction
    codes[known] = splits.assign(given, subjects, classes, *shares, data.split_seed)
    return codes, columns


def _random_split(data: Csv, labels: NDArray[Any], known: NDArray[Any]) -> NDArray[np.int8]:
    """Each class gives its share, and keeps a node for training."""
    codes = np.full(len(labels), NO_SPLIT, np.int8)
    shuffled = np.random.default_rng(data.split_seed).permutation(np.flatnonzero(known))
    classes = labels[shuffled] if labels.ndim == 1 else np.zeros(len(shuffled))
    for members in (shuffled[classes == each] for each in np.unique(classes)):
        val = min(len(members) - 1, max(1, round(len(members) * data.val_fraction)))
        test = min(len(members) - 1 - val, round(len(members) * data.test_fraction))
        codes[members], codes[members[:val]], codes[members[val : val + test]] = 0, 1, 2
    return codes
