"""The target as numbers: its values, or the positions of its classes."""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files.table import Table
from tasks.tabular.config import Csv

MAX_AUTO_CLASSES = 10
MAX_CLASSES = 1000
_NAME_OF_CLASSES = re.compile(r"(.*_)?(class|label|category|type|state|status|code|id)")


def has_target(table: Table, column: str) -> NDArray[np.bool_]:
    if table.is_numeric(column):
        return ~np.isnan(table.numbers(column))
    return np.array(list(map(bool, table.labels(column))), bool)


def read_target(table: Table, column: str, data: Csv) -> tuple[NDArray[np.float64], list[str]]:
    """Return the values and no classes; or each row's class number, and the classes as spelt."""
    values: NDArray[Any]
    kind = data.kind
    known, cells = has_target(table, column), np.array(table.text(column), object)
    if kind == "regression" or table.is_numeric(column):
        values = (numbers := table.numbers(column))[known]
        is_few = len(np.unique(values)) <= MAX_AUTO_CLASSES and (values == values.round()).all()
        if is_few and kind == "auto" and data.rules > 1 and _is_count(table, column, values, data):
            table.summary += f" Column {column} is taken for a count, and not for classes."
            return numbers, []
        if kind == "regression" or (kind == "auto" and not is_few):
            return numbers, []
    else:
        values = cells[known]
    _, first_rows, codes = np.unique(values, return_index=True, return_inverse=True)
    if kind == "auto" and len(first_rows) > max(20, len(values) / 2):
        raise table.error(
            int(known.argmax()),
            column,
            "is not a number, and as classes the column's values rarely repeat. See data.kind",
        )
    if not 2 <= len(first_rows) <= MAX_CLASSES:
        raise InputError(
            f"{table.path}: as classes, column {column} would have {len(first_rows):,}, and 2 to "
            f"{MAX_CLASSES:,} can be learnt. See data.target and data.kind."
        )
    numbers = np.full(len(table), np.nan)
    numbers[known] = codes
    return numbers, cells[known][first_rows].tolist()


def _is_count(table: Table, column: str, values: NDArray[Any], data: Csv) -> bool:
    """Tell a few whole numbers that count from those that name classes. A count tails off."""
    distinct, rows = np.unique(values, return_counts=True)
    if len(distinct) == 2 or _NAME_OF_CLASSES.fullmatch(column):
        return False
    is_mostly_zero = distinct[0] == 0 and rows[0] > len(values) / 2 and len(distinct) > 3
    tails_off = rows[-1] < 0.05 * len(values) or is_mostly_zero
    if data.is_forecast:  # Codes for classes would also follow each other.
        return bool(tails_off or len(distinct) == 1 or np.ptp(distinct) >= len(distinct))
    if not tails_off or distinct[0] < 0:
        return False
    towards_peak = np.where(np.arange(len(rows) - 1) < rows.argmax(), 1, -1)
    if (np.diff(rows) * towards_peak < -3 * np.sqrt(rows[1:] + rows[:-1])).any():
        return False  # There are several peaks.
    if len(distinct) > 3 and distinct[0] <= 1 and rows[-1] < 0.02 * len(values):
        return True
    raise InputError(
        f"{table.path}: column {column} has whole numbers up to {distinct[-1]:g}, of which the "
        "largest are rare. If they count or measure something, set "
        "data.kind=regression. If they name classes, set data.kind=classification."
    )


def target_like(table: Table, column: str, classes: list[str]) -> NDArray[np.float64]:
    """Read another file's target as training did. A class may be spelt 1 there and 1.0 here."""
    if not classes:
        return table.numbers(column)
    cells: Any = table.text(column, classes)
    names = pd.Index(classes, dtype=object)
    if table.is_numeric(column) and pd.to_numeric(names, errors="coerce").notna().all():
        cells, names = table.numbers(column), pd.to_numeric(names)
    codes = names.get_indexer(cells)
    if (new := (codes < 0) & has_target(table, column)).any():
        raise table.error(int(new.argmax()), column, "is not a class that the model has learnt")
    return np.where(codes < 0, np.nan, codes)
