"""A table as people export them. Cells stay text until a column is asked for as a kind."""

import difflib
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.layout import IsData, Row
from tasks._files.numbers import MISSING, Numbers
from tasks._files.opening import open_table
from tasks._files.remarks import without_remarks
from tasks._files.spelling import LEVEL, plain
from tasks._files.spelling import appearance as appearance
from tasks._files.totals import find_totals

log = logging.getLogger(__name__)

CODE = sorted(Path(__file__).parent.glob("*.py"))  # for caches of what was read
CHUNK_ROWS = 2_000
NO_LABEL = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}


def _shortest_names(cells: list[str]) -> list[str]:
    """Under a merged header, a column is named by its last level unless another has that too."""
    lasts = [cell.rpartition(LEVEL)[2] for cell in cells]
    counts = Counter(map(plain, lasts))
    names = (last if counts[plain(last)] == 1 else c for c, last in zip(cells, lasts, strict=True))
    return [name.replace(LEVEL, " ").strip() for name in names]


class Table:
    def __init__(
        self,
        path: Path,
        format: CsvFormat,
        expected: str | None = None,
        is_data: IsData = lambda cells: False,
        index: str = "",
        quiet: bool = False,
    ) -> None:
        """`expected` names one of the columns, which helps to find the header.

        `is_data` tells from the first row that there is no header. `index` names a first column
        that has no name, as pandas and R write it; otherwise that is left out. With `quiet`,
        the caller logs the `summary` and the `notes`.
        """
        self.path, self._quiet = path, quiet
        self.usual_mark: str | None = None
        """The decimal mark to take where the file does not show one."""
        self.usual_units: dict[str, str] | None = None if format.rules > 1 else {}
        """The `units` of the table that a model learnt from. With None, the cells show them."""
        self.units: dict[str, str] = {}
        """For the columns that were read as numbers, the unit that follows each, such as kg."""
        self.not_numbers: set[str] = set()
        """Columns whose points and commas say nothing about that mark."""
        self.notes: list[str] = []
        """The warnings so far, for a task that repeats them when it reads from its cache."""
        layout, self.format, kinds, is_exact = open_table(path, format, expected, is_data)
        self.sep, self.header_line, self._doubtful = layout.sep, layout.line, layout.doubtful
        self.has_header, rows = layout.header is not None, layout.rows
        if not is_exact and format.rules > 1:
            note = "{}, row {} is a remark, such as units or a source, and is left out."
            rows = without_remarks(rows, lambda line: self.warn(note.format(path, line)))
        if (header := layout.header) is None:
            first = next(rows)
            rows = itertools.chain([first], rows)
            header = [str(n + 1) for n in range(len(first[1]))]
        found = {0: "is data, not a header", 1: "is the header", 3: "begins a header of 3 rows"}
        above = f"; {layout.skipped} row(s) above it were skipped" if layout.skipped else ""
        self.summary = f"{path}: row {layout.line} {found[layout.height]}{above}."
        if layout.skipped:
            self.warn(self.summary)
        elif not quiet:
            log.info(self.summary)
        if self._doubtful:
            self.warn(f"{path}: the header looks like data. Set data.header to false or true.")
        self.has_index = not header[0].strip() and plain(index) not in ("", *map(plain, header))
        cells = [index if self.has_index else header[0], *header[1:]]
        self.header = _shortest_names(cells)
        named = {at: plain(cell) for at, cell in enumerate(self.header) if plain(cell)}
        self.columns = list(named.values())
        """Their names in lower case, with _ for a space."""
        self._full_names = {name: cells[at] for at, name in named.items()}
        self._kinds = {named[at]: kind for at, kind in kinds.items() if at in named}
        if twice := [name for name in self.columns if self.columns.count(name) > 1]:
            raise InputError(f"{path}, row {self.header_line}: two columns are named {twice[0]}.")
        # One text for a column takes far less memory than one for each cell.
        parts: list[list[str]] = [[] for _ in header]
        lines = []
        checked = self._checked(rows, header)
        prose = {at for at in named if is_exact and named[at] in map(plain, format.prose())}
        while chunk := list(itertools.islice(checked, CHUNK_ROWS)):
            lines.append(np.array([line for line, _ in chunk]))
            for at, some in enumerate(zip(*(cells for _, cells in chunk), strict=True)):
                parts[at].append("\0" + "\0".join(some if at in prose else map(str.strip, some)))
        self.lines = np.concatenate(lines or [np.empty(0, np.int64)])
        """For each row, its line in the file: the row number that a spreadsheet shows."""
        self._joined = {name: "".join(parts[at]) for at, name in named.items()}
        if any(joined.count("\0") != len(self) for joined in self._joined.values()):
            raise InputError(f"{path} holds NUL characters, so it is damaged or not text.")
        self.files = np.full(len(self), path, object)
        """For each row, its file."""
        self.unnamed = [] if 0 in named else "".join(parts[0][:1]).split("\0")[1:20]
        """The first cells of a first column that was left out."""
        for at, part in enumerate(parts):
            if at == 0 and layout.has_row_names:
                self.warn(
                    f"{path}: each row has a cell more than the header, so the first is taken for "
                    "R's row names. If the extra cell is another, name it in the header."
                )
            elif at not in named and any(text.strip("\0") for text in part):
                self.warn(f"{path}: column {at + 1} has no name, so it is left out.")
        self._numbers: dict[tuple[str, str | None], Numbers] = {}
        if len(self) > 2 and format.rules > 1 and not format.keep_totals:
            self._drop_totals()

    def _drop_totals(self) -> None:
        columns = list(self._joined.values())
        totals = find_totals(columns, lambda at: self._as_numbers(self.columns[at]), len(self))
        if totals.any():
            self.warn(
                f"{self.place(int(totals.argmax()))} holds the sum of the others. {totals.sum():,} "
                "such row(s) are left out; data.keep_totals=true keeps them."
            )
            self.keep(~totals)

    def warn(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            log.log(logging.DEBUG if self._quiet else logging.WARNING, note)

    def warn_of_twins(self, column: str, values: Iterable[str]) -> None:
        """Warn of categories that may be one, or may not, such as rain and Rain, or 1 and 1.0."""
        seen: dict[str, str] = {}
        for value in values:
            if (twin := seen.setdefault(re.sub(r"\.0*$", "", plain(value)), value)) != value:
                both = f"{twin!r} and {value!r}"
                return self.warn(f"Column {column}: {both} count as two values. Are they one?")

    def _checked(self, rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
        width, last = len(header), max(i for i, cell in enumerate(header) if cell.strip())
        warned = False
        for line, cells in rows:
            if len(cells) != width:
                if "".join(cells[width:]).strip():
                    raise InputError(
                        f"{self.path}, row {line}: it has {len(cells)} cells, and row "
                        f"{self.header_line} has {width}. A cell that holds {self.sep!r} needs "
                        "quotes. If that is not the separator, set data.sep."
                    )
                if len(cells) <= last and self.sep == " " and width > 2:
                    raise InputError(
                        f"{self.path}, row {line} has {len(cells)} of {width} cells, and spaces do "
                        "not show which are empty. Write NA for those, or use commas or tabs."
                    )
                if len(cells) <= last and not warned:
                    warned = True
                    self.warn(f"{self.path}, row {line} is short; its last cells count as empty.")
                cells = (cells + [""] * width)[:width]
            if cells != header or not self.has_header:  # files that were joined repeat it
                yield line, cells

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str, why: str) -> str:
        """The column of this name. `why` is the key that names it, or whatever else needs it."""
        if plain(name) in self.columns:
            return plain(name)
        for column, cell in self._full_names.items():  # It may have all levels, or m2 for m².
            if plain(name) == plain(unicodedata.normalize("NFKC", cell)):
                return column
        close = difflib.get_close_matches(plain(name), self.columns, n=1)
        names = ", ".join(filter(None, self.header[:30]))[:600]
        hint = f" Did you mean {close[0]}?" if close else ""
        hint = hint if self.columns[1:] else " If these are several, set data.sep."
        hint += " If that is a row of data, set data.header=false." if self._doubtful else ""
        raise InputError(f"{self.path} has no column {name} ({why}). It has {names}.{hint}")

    def written(self, column: str) -> str:
        """Return a column's name as the file spells it."""
        return next(cell for cell in self.header if plain(cell) == column)

    def add_column(self, name: str, cell: str) -> None:
        """Put a column first that holds the same in each row."""
        self.columns.insert(0, name)
        self.header.insert(0, name)
        self._joined[name] = f"\0{cell}" * len(self)

    def extend(self, others: list["Table"]) -> None:
        """Append the rows of tables with the same columns, before any column is read."""
        tables = [self, *others]
        self._joined = {name: "".join(t._joined[name] for t in tables) for name in self.columns}
        self._kinds = {name: kind for table in tables for name, kind in table._kinds.items()}
        self._numbers = {}
        self.lines = np.concatenate([table.lines for table in tables])
        self.files = np.concatenate([table.files for table in tables])
        notes = [note for table in tables for note in table.notes]
        self.notes = notes[:5] + [f"There are {len(notes) - 5:,} more such warnings."] * (
            len(notes) > 5
        )
        self.sep = self.sep if all(table.sep == self.sep for table in others) else ""

    def keep(self, rows: NDArray[np.bool_]) -> None:
        """Drop the other rows."""
        if not rows.all():
            self.lines, self.files, self._numbers = self.lines[rows], self.files[rows], {}
            for name, joined in self._joined.items():
                self._joined[name] = "\0".join(
                    itertools.compress(joined.split("\0"), [True, *rows])
                )

    def place(self, row: int) -> str:
        return f"{self.files[row]}, row {self.lines[row]}"

    def error(self, row: int, column: str, problem: str) -> InputError:
        cell = self.cells(column)[row]
        return InputError(f"{self.place(row)}, column {column}: {cell[:80]!r} {problem}.")

    def text(self, column: str, known: Iterable[str] = ()) -> list[str]:
        """Return the cells as written, so NA and 007 are themselves. A missing cell is empty.

        Cells that look the same get one spelling: that in `known`, or else the commonest.
        """
        joined, known = self._present(column), dict.fromkeys(known)
        cells = joined.split("\0")[1:]
        if joined.isascii() and all(map(str.isascii, known)):
            return cells
        distinct = [cell for cell, _ in Counter(cells).most_common()]
        looks = {cell: appearance(cell, self.format.rules) for cell in [*known, *distinct]}
        usual = {look: cell for cell, look in reversed(looks.items())} | {"": ""}
        spelt = {cell: cell if cell in known else usual[looks[cell]] for cell in distinct}
        if odd := next((cell for cell in distinct if spelt[cell] != cell), None):
            self.warn(
                f"{self.path}, column {column}: values that look the same count as one, such as "
                f"{odd!a} and {spelt[odd]!a}."
            )
        return [spelt[cell] for cell in cells]

    def cells(self, column: str) -> list[str]:
        """Return the cells exactly as written, but for the spaces around them. See `prose`."""
        return self._joined[column].split("\0")[1:]

    def labels(self, column: str) -> list[str]:
        """Return the text of a column of classes, in which R's NA and its like are empty.

        NA stays a class among other codes of two capitals, and in data.categorical.
        """
        cells = self.text(column)
        if column in map(plain, self.format.categorical):
            return cells
        names = set(cells) - {""}
        absent = set() if all(re.fullmatch("[A-Z]{2}", n) for n in names) else names & NO_LABEL
        place = f"{self.path}, column {column}"
        if absent:
            self.warn(f"{place}: {min(absent)} means no label. If it is one, see data.categorical.")
        if odd := [name for name in names - absent if name.lower() in MISSING]:
            self.warn(f"{place}: {min(odd)} counts as a class. If it is none, see data.missing.")
        return ["" if cell in absent else cell for cell in cells]

    def _present(self, column: str) -> str:
        joined = self._joined[column]
        for word in self.format.missing:
            zeros = r"(?:[.,]0+)?" if word.removeprefix("-").isdecimal() else ""  # -999 is -999.0
            joined = re.sub(rf"\0{re.escape(word)}{zeros}(?![^\0])", "\0", joined)
        return joined

    def _as_numbers(self, column: str) -> Numbers:
        unit = None if self.usual_units is None else self.usual_units.get(column, "")
        if (column, unit) not in self._numbers:
            self._numbers[column, unit] = Numbers(self._present(column), unit)
        return self._numbers[column, unit]

    def is_declared_text(self, column: str) -> bool:
        """Tell whether the file's own types or data.categorical say that a column is text."""
        return self._kinds.get(column) == "text" or column in map(plain, self.format.categorical)

    def is_numeric(self, column: str) -> bool:
        if self.is_declared_text(column):
            return False
        return column in self._kinds or self._as_numbers(column).is_numeric()

    def numbers(self, column: str, infinite: bool = False) -> NDArray[np.float64]:
        """A missing cell is NaN. TRUE and FALSE are 1 and 0. inf is refused, unless `infinite`."""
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
        if not infinite and np.isinf(values).any():
            problem = "is too large a number. Fix it, or list it in data.missing"
            raise self.error(int(np.isinf(values).argmax()), column, problem)
        if (
            numbers.is_scaled
            and (scaled := f" In {column}, K, M, B and T multiply.") not in self.summary
        ):
            self.summary += scaled
        if numbers.unit and column not in self.units:
            self.units[column] = numbers.unit
            self.summary += f" The numbers of {column} are in {numbers.unit}."
        return values

    def _decimal_mark(self, column: str) -> str:
        if self._kinds.get(column) == "number":
            return "."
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
