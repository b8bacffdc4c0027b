"""Recognising the columns that bear on a split: sides, dates, ids and row numbers."""

import contextlib
import re

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files import dates
from tasks._files.spelling import plain
from tasks._files.table import Table

TRAIN, VAL, TEST, UNUSED = 0, 1, 2, -1
SIDES = dict.fromkeys(["train", "training"], TRAIN)
SIDES |= dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval"], VAL)
SIDES |= dict.fromkeys(["test", "testing", "holdout"], TEST)

_PERSON = "patient|subject|participant|user|customer|client|person|speaker|student|household|animal"
_ID = re.compile(r"(.*_)?(id|uuid|guid|identifier)|id_.*")
_PERSON_ID = re.compile(rf"({_PERSON})(_?(id|no|nr|nbr|num|number|code|name|key|#))?|pid|uid|mrn")
_COUNTER = re.compile(r"unnamed.*|index|idx|row(_?(no|num|number))?|no|nr|#|s_?no|serial(_no)?")
_TIME = re.compile(r"date|datum|time|epoch|created|(^|_)(ts|dt|at|day)$")
_YEAR, _MONTH, _DAY = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
_COMPACT = re.compile(
    rf"{_YEAR}{_MONTH}({_DAY}(\d\d){{0,3}})?|{_YEAR}\.{_MONTH}|[0-3]?\d[0-3]\d{_YEAR}"
)
_PARTS = ["year|yr|yyyy|jahr|年", "month|mon|mo|mnth|mm|monat|月|quarter|qtr|week", "day|dd|tag|日"]


def side_of(cell: str) -> int | None:
    """Return the side that a word such as Train or test_set names."""
    return SIDES.get(re.sub(r"_?(set|data)$", "", plain(cell)))


def flagged_side(column: str) -> int | None:
    """Return the side that a column of 0 and 1 such as is_test marks."""
    return side_of(re.sub(r"^(is|in)_?|_(mask|flag|image|img)$", "", column))


def gives_sides(table: Table, column: str) -> bool:
    if table.is_numeric(column):
        is_flag = flagged_side(column) is not None and side_of(column) is None
        return is_flag and set(_numbers(table, column)) == {0, 1}
    cells = set(table.text(column)) - {""}
    if len(cells) > 12:
        return False
    sides = [side_of(cell) for cell in cells]
    is_named = column in ("split", "set", "subset", "partition")
    return TRAIN in sides and (is_named or len({*sides} - {None}) > 1 and sides.count(None) < 2)


def counts_rows(table: Table, column: str) -> bool:
    """Tell whether a column numbers the rows, even after a shuffle or a filter."""
    if (
        len(table) < 20
        or len(set(table.cells(column))) < len(table)
        or not table.is_numeric(column)
    ):
        return False
    values = _numbers(table, column)
    if not np.isfinite(values).all() or (values % 1).any() or len(np.unique(values)) < len(values):
        return False
    is_sorted = abs(np.sign(np.diff(values)).sum()) == len(values) - 1
    is_dense = np.ptp(values) < len(values) * (1.25 if is_sorted else 1)
    name = _words(table, column)
    return bool(is_dense or any(each.fullmatch(name) for each in (_ID, _PERSON_ID, _COUNTER)))


def has_repeating_ids(table: Table, column: str) -> bool:
    """Tell ids from categories by the column's name, or by many cells such as P017."""
    name = _words(table, column)
    least = 5 if _PERSON_ID.fullmatch(name) else 20
    is_named = bool(_PERSON_ID.fullmatch(name) or _ID.fullmatch(name))
    if not is_named and table.is_numeric(column):
        return False
    cells = list(filter(None, table.text(column)))
    ids = set(cells)
    if not least <= len(ids) < 0.98 * len(cells):
        return False
    stems = {re.sub(r"\d{2,}$", "#", cell) for cell in ids}
    return is_named or len(stems) == 1 and len(ids) > len(cells) / 50


def date_columns(table: Table, columns: list[str]) -> list[str]:
    """Return the first column of dates, or those of a year, a month and perhaps a day."""
    for column in columns:
        distinct = list(dict.fromkeys(filter(None, table.text(column)[:: len(table) // 500 + 1])))
        if are_dates(distinct, column):
            return [column]
    for column in columns:
        if not (year := re.fullmatch(rf"(.*_)?(?:{_PARTS[0]})(_.*)?", _words(table, column))):
            continue
        before, after = (re.escape(each or "") for each in year.groups())
        patterns = [re.compile(f"{before}({part}){after}") for part in _PARTS]
        found = [[c for c in columns if each.fullmatch(_words(table, c))][:1] for each in patterns]
        if found[1]:
            return [name for names in found for name in names]
    return []


def are_dates(distinct: list[str], column: str = "") -> bool:
    """Numbers that count days or seconds are dates only under a name that says so."""
    cells = [cell.removesuffix(".0") for cell in distinct if re.search(r"\d", cell)]
    if len(cells) < max(3, len(distinct) - 2):
        return False
    if all(re.fullmatch(r"\d+(\.\d+)?", cell) for cell in cells):
        low, high = min(map(float, cells)), max(map(float, cells))
        is_unix = any(3e8 * unit < low and high < 4e9 * unit for unit in (1, 1e3, 1e6, 1e9))
        is_excel = "date" in column and low > 20_000 and high < 60_000
        is_count = (is_unix or is_excel) and bool(_TIME.search(column))
        return is_count or all(map(_COMPACT.fullmatch, cells))
    if all(re.fullmatch(rf"{_YEAR}-?W\d\d?(-\d)?|{_YEAR}M\d\d?", cell) for cell in cells):
        return True
    for order in dates.ORDERS:
        with contextlib.suppress(dates.Unreadable):
            return bool(dates.read_dates(cells[:: len(cells) // 20 + 1], None, order))
    return False


def _numbers(table: Table, column: str) -> NDArray[np.float64]:
    """Return NaN if a cell is no number. That is an error only in a column that the task uses."""
    try:
        return table.numbers(column)
    except InputError:
        return np.full(len(table), np.nan)


def _words(table: Table, column: str) -> str:
    """Return a column's name with _ between its words, as in patient_id for PatientID."""
    return plain(re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", " ", table.written(column)))
