"""Holding images out for validation and test."""

import random
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks.image.config import Data

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
FILLERS = "(data|sets?|images?|imgs?|photos?|files?|split|folder|dir)"  # as in training_set


def split_and_rest(name: str) -> tuple[str, str] | None:
    """Return the split that a folder's name gives, if any, and the name's other words."""
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [word for each in words if (word := re.sub(f"{FILLERS}+$", "", each))]
    split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)
    return (split, " ".join(word for word in words if word not in SPLIT_NAMES)) if split else None


def split_images(
    labels: list[int], given: list[str] | None, links: Sequence[Sequence[Hashable]], data: Data
) -> dict[str, list[int]]:
    """Return the rows of each split. `given` names each image's split, if the data says so.

    Images that have the same value in one of the `links`, as copies do, stay on one side.
    """
    sides = np.array(given or ["train"] * len(labels), object)
    if data.folds:
        sides[sides == "val"] = "train"
    test_fraction = 0 if given else data.test_fraction
    if links := [each for each in links if len(set(each)) < len(each)]:
        sides = _split_units(np.array(labels), sides, links, data, test_fraction)
    elif "val" not in sides:
        rows = np.flatnonzero(sides == "train")
        for side, some in split_by_class([labels[r] for r in rows], data, test_fraction).items():
            sides[rows[some]] = side
    splits = {side: np.flatnonzero(sides == side).tolist() for side in ("train", "val", "test")}
    return {side: rows for side, rows in splits.items() if rows}


def _split_units(
    labels: NDArray[Any],
    sides: NDArray[Any],
    links: Sequence[Sequence[Hashable]],
    data: Data,
    test_fraction: float,
) -> NDArray[Any]:
    from tasks._files import splits  # It imports pandas.

    units: Any = splits.joined(*map(splits.first_copies, links))
    names = np.array([*splits.NAMES, "unused"], object)
    codes = np.array([splits.NAMES.index(side) for side in sides], np.int8)
    codes = splits.assign(codes, units, labels, 0, 0, data.split_seed)
    if splits.VAL not in codes:
        rows, val = codes == splits.TRAIN, data.val_fraction
        shares, parts = [1 - val - test_fraction, val], [splits.TRAIN, splits.VAL]
        if data.folds:
            shares = [(1 - test_fraction) / data.folds] * data.folds
            parts = [splits.VAL if n == data.fold else splits.TRAIN for n in range(data.folds)]
        dealt = splits.deal(units[rows], labels[rows], [*shares, test_fraction], data.split_seed)
        codes[rows] = np.array([*parts, splits.TEST])[dealt]
    return names[codes]


def split_by_class(labels: Sequence[int], data: Data, test_fraction: float) -> dict[str, list[int]]:
    """The rows of each split. Each class gives the same shares, and keeps an image to train on."""
    by_class = defaultdict(list)
    for row, label in enumerate(labels):
        by_class[label].append(row)
    splits: dict[str, list[int]] = {"train": [], "val": [], "test": []}
    val_fraction = 0 if data.folds else data.val_fraction
    for label, rows in sorted(by_class.items()):
        random.Random(f"{data.split_seed}/{label}").shuffle(rows)
        size = len(rows)
        for split, fraction in (("val", val_fraction), ("test", test_fraction)):
            count = min(max(1, round(size * fraction)), len(rows) - 1) if fraction else 0
            splits[split] += [rows.pop() for _ in range(count)]
        splits["train"] += rows
    if data.folds:  # the rows are sorted by class, so dealing them out gives each fold its share
        rows = splits["train"]
        if len(rows) < data.folds:
            raise InputError(
                f"data.folds is {data.folds}, and only {len(rows)} images can be used."
            )
        splits["val"] = rows[data.fold :: data.folds]
        del rows[data.fold :: data.folds]
    if not splits["val"]:
        raise InputError("Every class has only one image, which leaves none to validate on.")
    return {split: sorted(rows) for split, rows in splits.items() if rows}
