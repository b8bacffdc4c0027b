"""Finding the table in a text file: its encoding, its separator and its header."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from engine import InputError
from tasks._files.config import CsvFormat

SEPARATORS = "\t;,|"
SAMPLE_ROWS = 200
_NUMBER_OR_DATE = re.compile(r"[-+]?[0-9][-0-9.,/: ]*")

Row = tuple[int, list[str]]  # a row's line in the file, and its cells


def plain(name: str) -> str:
    """A column's name without what people vary: case, spacing and full-width forms."""
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def read_rows(path: Path, format: CsvFormat, expected: str | None) -> tuple[str, Iterator[Row]]:
    """The separator, and the rows from the header on. `expected` is a name in that header."""
    text = _open(path, format.encoding)
    start = list(itertools.islice(text, SAMPLE_ROWS))
    given = {"tab": "\t", r"\t": "\t"}.get(format.sep or "", format.sep)
    samples = {
        sep: list(_rows(path, iter(start), sep, strict=False)) for sep in given or SEPARATORS
    }
    sep = max(samples, key=lambda sep: _likelihood(samples[sep], expected))
    if not samples[sep]:
        raise InputError(f"{path} is empty.")
    line = _header_with(samples[sep], expected) or _header(samples[sep])
    return sep, _rows(path, itertools.chain(start[line - 1 :], text), sep, first_line=line)


def _open(path: Path, encoding: str | None) -> TextIO:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if raw.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1")):
        raise InputError(f"{path} is a workbook or is packed. Save or unpack it as CSV.")
    found = json.detect_encoding(raw)  # UTF-8, -16 or -32, with or without a BOM
    encoding = found if found != "utf-8" else encoding or found
    try:
        raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {line}: this is not {encoding} text. If it is Shift-JIS, set "
            "data.encoding=cp932; if it is from a Western Windows, data.encoding=cp1252."
        ) from None
    return io.TextIOWrapper(io.BytesIO(raw), encoding, newline="")


def _rows(
    path: Path, lines: Iterator[str], sep: str, strict: bool = True, first_line: int = 1
) -> Iterator[Row]:
    """Without the blank ones."""
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if (cells and cells[0].strip(" \t\xa0\u3000\x1a")) or "".join(cells[1:]).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}, row {line}: a quote is not closed, or text follows it ({error})."
            ) from None


def _likelihood(rows: list[Row], expected: str | None) -> tuple[float, ...]:
    """The right separator shows the expected name, and gives rows of one width, with numbers."""
    widths = Counter(len(cells) for _, cells in rows)
    width, count = widths.most_common(1)[0] if rows else (0, 0)
    cells = [cell.strip() for _, row in rows for cell in row]
    numbers = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in cells) / max(1, len(cells))
    named = len(dict(rows).get(_header_with(rows, expected) or 0, []))
    return min(named, 2), width > 1 and named != 1, count, numbers


def _header_with(rows: list[Row], expected: str | None) -> int | None:
    """A title may hold the name too, and is emptier. So may a row of data, which has numbers."""
    holding = [row for row in rows[:50] if expected and plain(expected) in map(plain, row[1])]
    return max(holding, key=lambda row: _words(row[1]))[0] if holding else None


def _header(rows: list[Row]) -> int:
    """The first row that is about as full as the table, unless a fuller row of words follows."""
    usual = Counter(_filled(cells) for _, cells in rows[-50:]).most_common(1)[0][0]
    for (line, cells), (_, following) in itertools.pairwise(rows):
        is_words = _words(following) == _filled(following)
        is_wide = len(cells) >= usual and _filled(cells) > usual / 2
        if is_wide and not (is_words and _filled(following) > _filled(cells)):
            return line
    return rows[0][0]


def _words(cells: list[str]) -> int:
    return _filled([cell for cell in cells if not _NUMBER_OR_DATE.fullmatch(cell.strip())])


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
