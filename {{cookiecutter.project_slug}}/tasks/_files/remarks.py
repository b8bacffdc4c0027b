"""Leaving out the rows below a header that are no data."""

import itertools
import re
from collections.abc import Callable, Iterator

from tasks._files.layout import Row, count_filled, count_words, usual_width
from tasks._files.numbers import INFINITE, MISSING

_RULE = re.compile(r"[-=:+| ]*(---|===)[-=:+| ]*")
_NOTE = re.compile(r"[#*(©]|--|\w[\w ]{0,20}:\s")
_UNIT = re.compile(r"[(\[].*[)\]]|-?")


def without_remarks(rows: Iterator[Row], warn: Callable[[int], None]) -> Iterator[Row]:
    """Leave out what is no data: a row of units, rules such as |---|---|, and notes at the end."""
    start = list(itertools.islice(rows, 20))
    if start and _is_units(start[0][1], start[1:]):
        warn(start.pop(0)[0])
    is_wide = usual_width(start) > 1
    has_numbers_first = 2 * count_words([cells[0] for _, cells in start]) < len(start)
    lone: list[Row] = []  # Rows with only a first cell are notes if no fuller row follows them.
    for row in itertools.chain(start, rows):
        cells = row[1]
        if is_wide and (len(cells) == 1 or not cells[-1].strip("-=:+| ")):
            if _RULE.fullmatch("".join(cells)) and max(map(len, cells)) > 2:
                continue
            if not "".join(cells[1:]).strip():
                lone.append(row)
                continue
        if lone:
            yield from lone
            lone = []
        yield row
    for line, cells in lone:
        is_prose = has_numbers_first and len(re.findall(r"[^\W\d]{2,}", cells[0])) > 2
        if is_prose or _NOTE.match(cells[0]) and (has_numbers_first or " " in cells[0]):
            return warn(line)
        yield line, cells


def _is_units(cells: list[str], below: list[Row]) -> bool:
    """Tell whether a row has only words such as kg above columns of numbers, and no other data."""
    columns = zip(cells, *(row for _, row in below if len(row) >= len(cells)), strict=False)
    is_numeric = [
        (top.strip(), 2 * count_words(rest) < count_filled(rest)) for top, *rest in columns
    ]
    units = [top for top, numeric in is_numeric if numeric]
    if any(not numeric and not _UNIT.fullmatch(top) for top, numeric in is_numeric):
        return False
    is_data = any(top.lower() in (MISSING | INFINITE) - {"", "-"} for top in units)
    return len(units) > 1 and count_words(units) == count_filled(units) > 1 and not is_data
