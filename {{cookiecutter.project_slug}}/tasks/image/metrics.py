"""Macro F1 and the confusion matrix, from each image's true and predicted class."""

import csv
import io
import re
from pathlib import Path

import torch
from torch import Tensor

from engine import atomic_write

MAX_CLASSES = 2000  # in a confusion matrix, which grows with their square


def macro_f1(true: Tensor, predicted: Tensor) -> float:
    """Return the mean F1 of the classes that are among either, as scikit-learn does."""
    both = torch.cat([true, predicted]).bincount().double()
    right = true[true == predicted].bincount(minlength=len(both))
    return (2 * right / both).nanmean().item()


def write_confusion(path: Path, true: Tensor, predicted: Tensor, classes: list[str]) -> None:
    """Write a row for each true class, with a column for each predicted one."""
    size = len(classes)
    counts = (true * size + predicted).bincount(minlength=size**2).view(size, size).tolist()
    # An apostrophe keeps a spreadsheet from running a name as a formula.
    names = [f"'{name}" if re.match(r"\s*[-=+@](?!\d+$)", name) else name for name in classes]
    rows = [[name, *row] for name, row in zip(names, counts, strict=True)]
    csv.writer(text := io.StringIO()).writerows([["true/predicted", *names], *rows])
    with atomic_write(path) as partial:
        partial.write_bytes(text.getvalue().encode(errors="backslashreplace"))
