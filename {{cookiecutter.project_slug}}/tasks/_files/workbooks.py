"""Choosing a workbook's sheet, and undoing its merged cells."""

import datetime
import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.spelling import LEVEL, plain, spellings

HEADER_ROWS = 50  # A header lies within these.

Cells = NDArray[Any]


def read_sheet(path: Path, raw: bytes, format: CsvFormat, expected: str | None) -> Cells:
    """Return the cells of the sheet that data.sheet names, or that has the `expected` column."""
    # openpyxl tells of merged cells only if it loads the whole workbook.
    has_merges = path.suffix.lower() in (".xlsx", ".xlsm") and format.rules > 1
    options = {"read_only": False} if has_merges else {}
    with pd.ExcelFile(io.BytesIO(raw), engine_kwargs=options) as book:

        def cells_of(name: str, rows: int | None = None) -> Cells:
            frame = pd.read_excel(
                book, name, header=None, dtype=object, na_filter=False, nrows=rows
            )
            cells: Cells = frame.fillna("").to_numpy(object, copy=True)
            if has_merges:
                _unmerge(cells, [each.bounds for each in book.book[name].merged_cells.ranges])
            return cells

        tops = {name: cells_of(name, HEADER_ROWS) for name in book.sheet_names}
        cells = cells_of(_chosen(path, tops, format, expected))
    if format.rules > 1:
        is_duration = np.vectorize(isinstance, otypes=[bool])(cells, datetime.timedelta)
        cells[is_duration] = [duration.total_seconds() for duration in cells[is_duration]]
    return cells


def _chosen(path: Path, tops: dict[str, Cells], format: CsvFormat, expected: str | None) -> str:
    names = [name for name, cells in tops.items() if cells.size] or list(tops)
    if len(names) == 1 or format.rules == 1 and not format.sheet:
        return names[0]
    if format.sheet:
        fitting = [name for name in names if plain(name) == plain(format.sheet)]
        problem = f"none is named {format.sheet}"
    elif expected:
        fitting = [name for name in names if _has_column(tops[name], expected)]
        problem = f"{' and '.join(fitting) or 'none of them'} may have the column {expected}"
    else:
        fitting, problem = names, "any of them may be meant"
    if len(fitting) != 1:
        raise InputError(
            f"{path} has the sheets {', '.join(names)}, and {problem}. Set data.sheet to one."
        )
    return fitting[0]


def _has_column(top: Cells, name: str) -> bool:
    """A sheet of notes may mention the name too, but in a row with one other cell at most."""
    filled = (top != "").sum(axis=1)
    rows = top[filled > 2] if filled.max() > 2 else top[filled > 1][:1]
    return any(plain(name) in spellings(str(cell)) for cell in rows.flat)


def _unmerge(cells: Cells, ranges: list[tuple[int, int, int, int]]) -> None:
    """Repeat a merged cell in each of its rows, and join a header's levels."""
    across: dict[int, list[slice]] = {}
    tall = set()
    for left, top, right, bottom in ranges:  # These count from 1.
        if top <= len(cells) and left <= cells.shape[1]:
            cells[top:bottom, left - 1] = cells[top - 1, left - 1]
            tall |= {*range(top - 1, bottom - 1)}
            for row in range(top - 1, bottom) if right > left else ():
                across.setdefault(row, []).append(slice(left - 1, right))
    used = np.flatnonzero((cells != "").any(axis=0))
    for row in range(min(HEADER_ROWS, len(cells) - 2)):
        upper, lower = cells[row], cells[row + 1]
        filled = np.flatnonzero(upper != "")
        is_title = len(filled) == 0 or len(filled) == 1 and filled[0] == used[0]
        is_level = row in tall or all(isinstance(cell, str) for cell in lower)
        is_level &= row + 1 in across or (lower != "").sum() > len(used) / 2
        if row in across and is_level and not is_title:
            for span in across[row]:
                upper[span] = upper[span.start]
            for span in across.get(row + 1, []):
                lower[span] = lower[span.start]
            lower[:] = [_joined(*levels) for levels in zip(upper, lower, strict=True)]
            upper[:] = ""
            following = cells[row + 2]
            if not ((following != "") & (lower != "")).any():  # pandas names its index there.
                lower[following != ""], following[:] = following[following != ""], ""
        elif row not in across and len(filled) > max(2, len(used) / 2):
            return  # The table has begun.


def _joined(upper: object, lower: object) -> str:
    return LEVEL.join(filter(None, dict.fromkeys([*str(upper).split(LEVEL), str(lower)])))
