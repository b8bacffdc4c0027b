"""A CSV file as people export them. Cells stay text until a column is asked for as a kind."""

import difflib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.layout import Row, plain, read_rows
from tasks._files.numbers import Numbers

log = logging.getLogger(__name__)

CODE = sorted(Path(__file__).parent.glob("*.py"))  # for caches of what was read
CHUNK_ROWS = 2_000


class Table:
    def __init__(
        self,
        path: Path,
        format: CsvFormat,
        expected: str | None = None,
        is_data: Callable[[list[str]], bool] = lambda cells: False,
        index: str = "",
    ) -> None:
        """`expected` names one of the columns, which helps to find the header.

        `is_data` tells from the first row that there is no header. `index` names a first column
        that has no name, as pandas and R write it; otherwise that is left out.
        """
        self.path, self.format = path, format
        self.usual_mark: str | None = None
        """The decimal mark to take where the file does not show one."""
        self.not_numbers: set[str] = set()
        """Columns whose points and commas say nothing about that mark."""
        self.sep, rows = read_rows(path, format, expected)
        self.header_line, header = first = next(rows)
        if is_data([cell.strip() for cell in header]):
            rows, header = itertools.chain([first], rows), [f"#{n + 1}" for n in range(len(header))]
        self.header = [header[0].strip() or index, *(cell.strip() for cell in header[1:])]
        named = {at: plain(cell) for at, cell in enumerate(self.header) if plain(cell)}
        self.columns = list(named.values())
        """Their names in lower case, with _ for a space."""
        if twice := [name for name in self.columns if self.columns.count(name) > 1]:
            raise InputError(f"{path}, row {self.header_line}: two columns are named {twice[0]}.")
        # One text for a column takes far less memory than one for each cell.
        parts: list[list[str]] = [[] for _ in header]
        lines = []
        checked = self._checked(rows, header)
        while chunk := list(itertools.islice(checked, CHUNK_ROWS)):
            lines.append(np.array([line for line, _ in chunk]))
            for part, cells in zip(parts, zip(*(c for _, c in chunk), strict=True), strict=True):
                part.append("\0" + "\0".join(map(str.strip, cells)))
        self.lines = np.concatenate(lines or [np.empty(0, np.int64)])
        """For each row, its line in the file: the row number that a spreadsheet shows."""
        self._joined = {name: "".join(parts[at]) for at, name in named.items()}
        if any(joined.count("\0") != len(self) for joined in self._joined.values()):
            raise InputError(f"{path} holds NUL characters, so it is damaged or not text.")
        for at, part in enumerate(parts):
            if at not in named and any(text.strip("\0") for text in part):
                log.warning(f"{path}: column {at + 1} has no name, so it is left out.")
        self._numbers: dict[str, Numbers] = {}

    def _checked(self, rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
        width, last = len(header), max(i for i, cell in enumerate(header) if cell.strip())
        warned = False
        for line, cells in rows:
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.path}, row {line}: it has {len(cells)} cells, and the header (row "
                        f"{self.header_line}) has {width}. A cell that holds {self.sep!r} needs "
                        "quotes. If that is not the separator, set data.sep."
                    )
                if len(cells) <= last and not warned:
                    warned = True
                    log.warning(f"{self.path}, row {line} is short; its last cells count as empty.")
                cells = (cells + [""] * width)[:width]
            if cells != header:  # files that were joined repeat it
                yield line, cells

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str, why: str) -> str:
        """The column of this name. `why` is the key that names it, or whatever else needs it."""
        if plain(name) in self.columns:
            return plain(name)
        close = difflib.get_close_matches(plain(name), self.columns, n=1)
        names = ", ".join(filter(None, self.header[:30]))[:600]
        hint = f" Did you mean {close[0]}?" if close else ""
        hint = hint if self.columns[1:] else " If these are several, set data.sep."
        raise InputError(f"{self.path} has no column {name} ({why}). It has {names}.{hint}")

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Drop the other rows."""
        if not rows.all():
            self.lines, self._numbers = self.lines[rows], {}
            for name, joined in self._joined.items():
                self._joined[name] = "\0".join(
                    itertools.compress(joined.split("\0"), [True, *rows])
                )

    def error(self, row: int, column: str, problem: str) -> InputError:
        cell = self._joined[column].split("\0")[row + 1]
        place = f"{self.path}, row {self.lines[row]}, column {column}"
        return InputError(f"{place}: {cell[:80]!r} {problem}.")

    def text(self, column: str) -> list[str]:
        """As written, so NA and 007 are themselves. A missing cell is empty."""
        return self._present(column).split("\0")[1:]

    def _present(self, column: str) -> str:
        joined = self._joined[column]
        for word in self.format.missing:
            zeros = r"(?:[.,]0+)?" if word.removeprefix("-").isdecimal() else ""  # -999 is -999.0
            joined = re.sub(rf"\0{re.escape(word)}{zeros}(?![^\0])", "\0", joined)
        return joined

    def _as_numbers(self, column: str) -> Numbers:
        if column not in self._numbers:
            self._numbers[column] = Numbers(self._present(column))
        return self._numbers[column]

    def is_numeric(self, column: str) -> bool:
        declared = column in map(plain, self.format.categorical)
        return not declared and self._as_numbers(column).is_numeric()

    def numbers(self, column: str) -> NDArray[np.float64]:
        """A missing cell is NaN. TRUE and FALSE are 1 and 0."""
        numbers, mark = self._as_numbers(column), self._decimal_mark(column)
        if (row := numbers.first_stray(mark)) is not None:
            raise self.error(
                row,
                column,
                f"is not a number (with a decimal {'point' if mark == '.' else 'comma'}; see "
                "data.decimal). Fix it, or list the word in data.missing, or the column in "
                "data.categorical or data.drop",
            )
        values = numbers.values(mark)
        if np.isinf(values).any():
            raise self.error(int(np.isinf(values).argmax()), column, "is too large a number")
        return values

    def _decimal_mark(self, column: str) -> str:
        if self.format.decimal:
            return "." if self.format.decimal in ("point", ".") else ","
        numbers = self._as_numbers(column)
        if mark := numbers.own_mark():
            return mark
        if (row := numbers.first_ambiguous()) is None:
            return "."
        if len(self.marks_shown) == 1:
            return next(iter(self.marks_shown))
        if self.sep == "," and "," not in self.marks_shown:
            return "."
        if self.usual_mark:
            return self.usual_mark
        raise self.error(
            row,
            column,
            "may hold a decimal mark or a thousands separator, and no cell shows which. "
            "Set data.decimal=point or data.decimal=comma",
        )

    @cached_property
    def marks_shown(self) -> set[str]:
        names = [name for name in self.columns if name not in self.not_numbers]
        numeric = [self._as_numbers(name) for name in names if self.is_numeric(name)]
        return {mark for numbers in numeric if (mark := numbers.own_mark())}
