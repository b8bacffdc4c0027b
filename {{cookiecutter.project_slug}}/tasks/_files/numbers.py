"""Numbers as people write them: either decimal mark, thousands separators, currency, percent, 5K.

A column is judged by its cells' shapes, in which every digit is a 9. A million cells have few.
"""

import math
import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from tasks._files.spelling import folded

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "?", ".", "\\n"}
MISSING |= {"-", "--", "\u2013", "\u2014"}
SWITCHES = {"true": 1.0, "false": 0.0}
INFINITE = {sign + word for sign in ("", "+", "-") for word in ("inf", "infinity")}
MARKS = ".,"

_SHAPE = str.maketrans("012345678", "9" * 9)
_SIGNS = "$€£¥₩₹円"
_POWERS = {"k": "e3", "m": "e6", "b": "e9", "bn": "e9", "t": "e12"}
_SUFFIX = re.compile(rf"(?<=[0-9]) ?(k|m|bn?|t)(?=[ ){_SIGNS}]*(?![^\0]))", re.IGNORECASE)
# A unit follows a number without a currency. A small k and bn can only multiply.
_UNIT = re.compile(r"\0[-+]?[0-9][0-9.,]* ?(?!k\0|bn\0)((?:°|[^\W\d_])(?:[^\W\d_]|/){0,5})\0")


def _pattern(mark: str) -> re.Pattern[str]:
    other, mark = MARKS.replace(mark, ""), re.escape(mark)
    whole = rf"9+|9{{1,3}}(?:[{other} '’]999)+" + ("|99?(?:,99)+,999" if other == "," else "")
    number = rf"(?:(?:{whole})(?:{mark}9*)?|{mark}9+)(?:e[-+]?9+)?"
    sign = f"(?:[{_SIGNS}] ?)?"
    amount = rf"{sign}{number}(?: ?[%{_SIGNS}])?"
    return re.compile(rf"[-+]?{amount}|{sign}-{number}|{number}-|{sign}\({amount}\)")


_PATTERNS = {mark: _pattern(mark) for mark in MARKS}


class Numbers:
    def __init__(self, joined: str, unit: str | None = None) -> None:
        """`joined` holds a column's cells, each after a NUL. With None, they show their unit."""
        if not joined.isascii():
            joined = folded(joined).replace("\u2212", "-")
        shapes = _shapes(joined)
        self.unit = _common_unit(joined, shapes) if unit is None else unit
        if self.unit:
            joined = re.sub(rf"(?<=[0-9]) ?{re.escape(self.unit)}(?![^\0])", "", joined)
            shapes = _shapes(joined)
        has_suffix = not self.unit and any(map(_SUFFIX.search, shapes))
        self.is_scaled = has_suffix and _has_amounts(joined)
        if self.is_scaled:
            joined = _SUFFIX.sub(lambda suffix: _POWERS[suffix[1].lower()], joined)
            shapes = _shapes(joined)
        self.joined = joined
        self.shapes = {s: n for s, n in shapes.items() if s not in MISSING and s not in INFINITE}
        self.is_switch = bool(self.shapes) and self.shapes.keys() <= SWITCHES.keys()
        self.fitting = {m: set(filter(_PATTERNS[m].fullmatch, self.shapes)) for m in MARKS}
        for mark, other in (".,", ",."):  # no number's thousands begin with a zero
            if re.search(rf"\0[-+]?0[{mark}][0-9]", joined):
                self.fitting[other] -= {s for s in self.fitting[mark] if mark in s}
        self.counts = {m: sum(map(self.shapes.__getitem__, self.fitting[m])) for m in MARKS}

    def is_numeric(self) -> bool:
        """Most cells are, and none is a code: 007, or more digits than a float holds."""
        if self.is_switch or not self.shapes:
            return True
        if 2 * max(self.counts.values()) <= sum(self.shapes.values()):
            return False
        cells = self.joined.split("\0") if self.is_scaled or self.unit else []
        if len(set(cells)) < min(20, len(cells) / 3):
            return False  # a few labels that repeat, such as 4K, 8K and HD
        is_whole = all(set(shape) == {"9"} for shape in self.fitting["."] | self.fitting[","])
        return not (is_whole and re.search(r"\0(0[0-9]+|[0-9]{16,})(?![^\0])", self.joined))

    def own_mark(self) -> str | None:
        """The decimal mark, if this column shows it."""
        return (
            None if len(set(self.counts.values())) == 1 else max(MARKS, key=self.counts.__getitem__)
        )

    def first_ambiguous(self) -> int | None:
        """The first cell that each mark reads as another number, such as 1,234."""
        both = self.fitting["."] & self.fitting[","]
        return self._first({shape for shape in both if "." in shape or "," in shape})

    def first_stray(self, mark: str) -> int | None:
        return None if self.is_switch else self._first(self.shapes.keys() - self.fitting[mark])

    def _first(self, shapes: set[str]) -> int | None:
        if not shapes:
            return None
        cells = self.joined.translate(_SHAPE).lower().split("\0")[1:]
        return next(row for row, shape in enumerate(cells) if shape in shapes)

    def values(self, mark: str) -> NDArray[np.float64]:
        """Once no cell is stray. A missing value is NaN."""
        text = self.joined.lower()
        for unwanted in MARKS.replace(mark, "") + " '’" + _SIGNS:
            text = text.replace(unwanted, "")
        cells = text.replace(mark, ".").split("\0")[1:]
        return np.fromiter(map(_number, cells), np.float64, len(cells))


def _shapes(joined: str) -> Counter[str]:
    return Counter(joined.translate(_SHAPE).lower().split("\0")[1:])


def _common_unit(joined: str, shapes: Counter[str]) -> str:
    """Return any letters that follow every number but 0, as in 273.15K or 12 kg."""
    numbers = [shape for shape in shapes if "9" in shape]
    if not any(_UNIT.match(f"\0{shape.upper()}\0") for shape in numbers[:3]):
        return ""
    cells = (cell for cell in set(joined.split("\0")) if re.search("[1-9]", cell))
    units = {found[1] if (found := _UNIT.match(f"\0{cell}\0")) else "" for cell in cells}
    return units.pop() if len(units) == 1 else ""


def _has_amounts(joined: str) -> bool:
    """73.40K, 1.2M and 5k are amounts. Alone, 12B is a seat, 1.5m a length and 273.1 K warm."""
    if re.search(r"[0-9][.,][0-9]+([KT]| ?([kMB]|bn))\b", joined):
        return True
    if re.search(r"[0-9] ?bn\b|[$€£¥] ?[0-9][0-9,]* ?[MB]\b", joined):
        return True
    is_code = re.search(r"[0-9][ACDEFGHJ](?![^\0])", joined)
    return bool(re.search(r"[0-9]([KM]| ?k)\b", joined)) and not is_code


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        if cell in MISSING:
            return math.nan
        if cell in SWITCHES:
            return SWITCHES[cell]
        if cell.endswith("%"):
            return _number(cell[:-1]) / 100
        return -_number(cell.strip("()").removesuffix("-"))  # as accountants write it
