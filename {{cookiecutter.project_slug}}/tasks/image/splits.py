"""Holding images out for validation and test."""

import random
from collections import defaultdict
from collections.abc import Sequence

from engine import InputError
from tasks.image.config import Data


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
