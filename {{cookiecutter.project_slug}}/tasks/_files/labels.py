"""A table's column of classes, or its columns of 0 and 1 for each class."""

import re

import numpy as np

from engine import InputError
from tasks._files.table import Table


def read_classes(table: Table, column: str) -> list[str]:
    """Return each row's class, or an empty text. pandas writes 1 as 1.0 beside a missing one."""
    labels = table.labels(column)
    if table.is_numeric(column):
        labels = [re.sub(r"(?<=\d)[.,]0$", "", label) for label in labels]
        for row, label in enumerate(labels):
            if re.search(r"\d[.,]\d", label):
                problem = "is an amount. If it is a class, list the column in data.categorical"
                raise table.error(row, column, problem)
        if "-1" in labels and "0" in labels:
            table.warn(f"{table.path}: -1 counts as a class. If it is none, set data.missing=[-1].")
    table.warn_of_twins(column, sorted(set(labels) - {""}))
    return labels


def is_flag(table: Table, column: str) -> bool:
    """Tell whether a column holds nothing but 0, 1 and empty cells."""
    return table.is_numeric(column) and {*np.nan_to_num(table.numbers(column))} <= {0, 1}


def read_one_hot(table: Table, columns: list[str]) -> list[str]:
    """Return for each row the name of the column that holds 1, or an empty text if none does."""
    for column in columns:
        if not is_flag(table, column):
            raise InputError(f"{table.path}: column {column} must hold 0 or 1. See data.target.")
    flags = np.stack([table.numbers(column) == 1 for column in columns], axis=1)
    if len(several := np.flatnonzero(flags.sum(axis=1) > 1)):
        raise InputError(
            f"{table.place(several[0])} has several classes, and only one can be learnt. Set "
            "data.target to one column, or to a list of those that exclude each other."
        )
    names = [table.written(column) for column in columns]
    return [names[row.argmax()] if row.any() else "" for row in flags]
