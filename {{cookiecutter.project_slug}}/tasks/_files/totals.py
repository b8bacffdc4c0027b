"""Finding the rows that sum up other rows. A word makes a row suspect, and arithmetic decides."""

import functools
import re
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from tasks._files.numbers import Numbers

_TOTALS = [
    "total",
    "sum",
    "all",
    "gesamt",
    "ergebnis",
    "somme",
    "totaal",
    "итого",
    "всего",
    "計",
    "计",
    "계",
]
_TOTAL = r"(?:grand|sub|sous|zwischen|ins|gesamt|teil)?[- ]?(?:total[es]?|sum(?:me|a)?|all|overall"
_TOTAL += r"|gesamt|ergebnis|somme|totaal|итого|всего)|[合小総总]?[計计]|[합소총]계"
_ONLY_TOTAL = re.compile(rf"\W*(?:{_TOTAL})\W*")
_WITH_TOTAL = re.compile(rf"\W*(?:{_TOTAL})\b.*|.*(?:\b(?:{_TOTAL})|[計计])\W*")
_MEAN = re.compile(r"\0(?:average|avg|mean|mittelwert|moyenne|平均)[.:]?(?![^\0])")
MAX_LEVELS = 4  # Subtotals and a grand total count each row twice.
NEAR = 50

Mask = NDArray[np.bool_]
Values = NDArray[np.float64]


def find_totals(columns: list[str], numbers: Callable[[int], Numbers], rows: int) -> Mask:
    """Mark the totals. Each of the `columns` holds its cells, with a NUL before each."""

    @functools.cache
    def amounts() -> list[Values]:
        found = (_values(numbers(at)) for at in range(len(columns)))
        return [values for values in found if values is not None]

    lowered = [column.lower() for column in columns]
    means = np.zeros(rows, bool)
    for column in lowered:  # A row of means may follow the totals, and would spoil their sum.
        last = "\0" + "\0".join(column.rsplit("\0", 3)[1:])
        if (found := _MEAN.search(last)) and column.count(found[0]) == 1:
            means[rows - last.count("\0", found.start())] = True

    best, least = np.zeros(rows, bool), np.inf
    for suspects, is_named in _suspects(lowered, rows):
        rest = ~suspects & ~means
        errors = sorted(_errors(amounts(), suspects, rest, 2 if is_named else 5)) or [np.inf]
        # With a word, one column is enough and may be rounded. Without, half of them must agree.
        error = errors[0] if is_named else errors[(len(errors) - 1) // 2]
        limit = 1e-3 if is_named else 1e-5
        if is_named and rows > NEAR and suspects[-1] and suspects.sum() == 1:
            limit = 0.5  # A last row of totals is stale if rows were edited or filtered since.
        if error < min(limit, least - 1e-9):
            best, least = suspects, error
    rest = ~best & ~means
    if means.any() and rest.sum() > 2:
        pairs = ((v[means][0], v[rest & ~np.isnan(v)]) for v in amounts())
        if any(len(set(v)) > 2 and np.isclose(mean, v.mean(), rtol=0.005) for mean, v in pairs):
            return best | means
    return best


def _suspects(columns: list[str], rows: int) -> Iterator[tuple[Mask, bool]]:
    """Yield sets of rows that may be all the totals, and whether a word says so."""
    loose, strict, blanks = np.zeros(rows, bool), np.zeros(rows, bool), list[Mask]()
    for column in columns:
        if any(word in column for word in _TOTALS):
            cells = column.split("\0")[1:]
            named = {cell for cell in set(cells) if len(cell) < 80 and _WITH_TOTAL.fullmatch(cell)}
            only = set(filter(_ONLY_TOTAL.fullmatch, named))
            loose |= [cell in named for cell in cells]
            strict |= [cell in only for cell in cells]
        if ("\0\0" in column or column.endswith("\0")) and not blanks[3:]:
            blanks.append(np.array([not cell for cell in column.split("\0")[1:]]))
    yield from ((mask, True) for mask in (loose, strict) if mask.any())
    yield from ((mask | strict, False) for mask in blanks if mask.sum() < rows / 2)
    firsts = (column.split("\0", NEAR + 1)[1 : NEAR + 1] for column in columns)
    lasts = (column.rsplit("\0", NEAR)[:0:-1] for column in columns)
    for row, ends in ((0, firsts), (rows - 1, lasts)):
        if any(map(_outweighs_its_neighbours, ends)):  # This spares most tables the full sums.
            yield np.arange(rows) == row, bool(loose[row])


def _outweighs_its_neighbours(cells: list[str]) -> bool:
    values = _values(Numbers("\0" + "\0".join(cells))) if re.search("[1-9]", cells[0]) else None
    return values is not None and bool(values[0] >= 0.99 * np.nansum(values[1:]) > 0)


def _errors(amounts: list[Values], totals: Mask, rest: Mask, least: int) -> Iterator[float]:
    """For each column, yield by what share the totals miss a whole multiple of the rest's sum."""
    for values in amounts:
        summed, parts = (values[rows & ~np.isnan(values)] for rows in (totals, rest))
        if not len(summed):
            continue
        is_telling = np.count_nonzero(parts) >= least * len(summed) and parts.sum()
        if not is_telling or np.abs(summed).max() <= np.abs(parts).max():
            yield np.inf
            continue
        ratio = summed.sum() / parts.sum()
        yield abs(ratio / np.clip(np.round(ratio), 1, min(len(summed), MAX_LEVELS)) - 1)


def _values(numbers: Numbers) -> Values | None:
    mark = numbers.own_mark() or "."
    is_clean = numbers.is_numeric() and numbers.shapes.keys() <= numbers.fitting[mark]
    if not is_clean:
        return None
    values = numbers.values(mark)
    return np.where(np.isinf(values), np.nan, values)
