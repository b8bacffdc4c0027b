"""The labels and the splits in the user's file of nodes."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.graph.config import Csv
from tasks.graph.graph import NO_SPLIT

SPLIT_WORDS = {"train": 0, "training": 0, "test": 2, "testing": 2, "": NO_SPLIT, "na": NO_SPLIT}
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "dev"], 1)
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


def given_split(table: Table, column: str, known: NDArray[Any]) -> NDArray[np.int8]:
    words = [cell.lower() for cell in table.text(column)]
    if wrong := [row for row, word in enumerate(words) if word not in SPLIT_WORDS]:
        raise table.error(wrong[0], column, "is not train, val, test or empty")
    return np.where(known, [SPLIT_WORDS[word] for word in words], NO_SPLIT).astype(np.int8)


def random_split(data: Csv, labels: NDArray[Any], known: NDArray[Any]) -> NDArray[np.int8]:
    """Each class gives its share, and keeps a node for training."""
    codes = np.full(len(labels), NO_SPLIT, np.int8)
    shuffled = np.random.default_rng(data.split_seed).permutation(np.flatnonzero(known))
    classes = labels[shuffled] if labels.ndim == 1 else np.zeros(len(shuffled))
    for members in (shuffled[classes == each] for each in np.unique(classes)):
        val = min(len(members) - 1, max(1, round(len(members) * data.val_fraction)))
        test = min(len(members) - 1 - val, round(len(members) * data.test_fraction))
        codes[members], codes[members[:val]], codes[members[val : val + test]] = 0, 1, 2
    return codes
