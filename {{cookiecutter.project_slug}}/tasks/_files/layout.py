"""Finding the table in a text file: its separator, its header and what lies above that."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.numbers import INFINITE, MISSING
from tasks._files.spelling import plain as plain
from tasks._files.spelling import spellings

csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.

SEPARATORS = "\t;,| "
SAMPLE_ROWS = 200
FENCE = re.compile(r"```\w*\s*")  # Markdown has it around a pasted table.
_NUMBER_OR_DATE = re.compile(r"[-+$€£]*\.?[0-9][-0-9.,/: ]*([eE][-+]?[0-9]+|%)?")

Row = tuple[int, list[str]]  # a row's line in the file, and its cells
IsData = Callable[[list[str]], bool]


class Layout(NamedTuple):
    sep: str
    line: int  # of the header, or of the first row if there is none
    header: list[str] | None
    height: int  # the header's rows
    skipped: int  # the rows above that line, without the blank ones
    doubtful: bool  # the header looks like a row of data
    rows: Iterator[Row]
    has_row_names: bool = False  # as R writes them, with no cell in the header


def find_layout(
    path: Path, text: TextIO, format: CsvFormat, expected: str | None, is_data: IsData
) -> Layout:
    """`expected` is a name in the header, and `is_data` knows a row that cannot be one."""
    start = list(itertools.islice(text, SAMPLE_ROWS))
    expected = None if format.header is False else expected
    sep, sample = _separator(path, start, format, expected, is_data)
    if not sample:
        raise InputError(f"{path} is empty.")
    if format.header is False:
        at = next((at for at, (_, cells) in enumerate(sample) if not _is_title(cells, sample)), 0)
    else:
        at = _header_with(sample, expected) if _has(sample, expected) else _header(sample)
    at, joined = _three_rows(sample, at, format) or (at, [])
    height = 3 if joined else 1
    line, below = sample[at][0], sample[at + height :]
    rows = _rows(path, itertools.chain(start[line - 1 :], text), sep, first_line=line)

    if format.header is False or is_data([cell.strip() for cell in sample[at][1]]):
        _refuse_skipped_data(path, sample[:at], sample[at], sep, is_data)
        return Layout(sep, line, None, 0, at, False, rows)
    (_, names), *_ = itertools.islice(rows, height)
    names = joined or names
    if names[0] == "#" and len(names) == usual_width(below) + 1:  # from numpy.savetxt
        names = names[1:]
    # Unquoted decimal commas make every row too wide as well.
    may_be_from_r = bool(below) and (sep != "," or start[below[0][0] - 1][0] == '"')
    if has_row_names := may_be_from_r and _has_row_names(names, below):
        names = ["", *names]
    doubtful = not format.header and _is_like_data(names, below)
    is_position = expected in [str(number) for number in range(len(names) + 1)]
    is_amid_rows = at > 0 and count_filled(sample[at - 1][1]) >= count_filled(names)
    if not format.header and doubtful + is_position + is_amid_rows >= 2:
        raise InputError(
            f"{path} seems to have no header: row {line} looks like data. Set data.header=false, "
            "and the columns are named 1, 2, ... If that row is the header, set data.header=true."
        )
    return Layout(sep, line, names, height, at, doubtful, rows, has_row_names)


def _rows(
    path: Path, lines: Iterator[str], sep: str, strict: bool = True, first_line: int = 1
) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    lines = (line.rstrip(" \r\n") + "\n" for line in lines) if sep == " " else lines
    reader = csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            if len(cells) == 1 and FENCE.fullmatch(cells[0]):
                cells = []
            if (cells and cells[0].strip(" \t\xa0\u3000\x1a")) or "".join(cells[1:]).strip():
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if strict:
            raise InputError(
                f"{path}, row {line}: a quote is not closed, or text follows it ({error})."
            ) from None


def _separator(
    path: Path, start: list[str], format: CsvFormat, expected: str | None, is_data: IsData
) -> tuple[str, list[Row]]:
    """data.sep holds for each file that it splits, since a graph's two files may differ."""
    given = {"tab": "\t", r"\t": "\t", "space": " "}.get(format.sep or "", format.sep or "")
    samples = {sep: list(_rows(path, iter(start), sep, strict=False)) for sep in given + SEPARATORS}
    named = [sep for sep in samples if _has(samples[sep], expected)]
    if given in named or given and usual_width(samples[given]) > 1 and not set(named) - {" "}:
        return given, samples[given]
    spaced = samples.pop(" ")
    sep = max(samples, key=lambda sep: _likelihood(samples[sep], expected))
    # Names and dates hold spaces too, so these separate only if something else says so.
    if sep not in named and usual_width(spaced) > 1:
        is_even = len({len(cells) for _, cells in spaced}) == 1
        last = next((cells for _, cells in reversed(spaced) if cells[0] != "#"), ["#"])
        has_numbers = is_even and count_words(last) < usual_width(spaced)
        is_table = has_numbers or format.header is False or is_data(last)
        if " " in named or is_table and usual_width(samples[sep]) < 2:
            return " ", spaced
    return sep, samples[sep]


def _likelihood(rows: list[Row], expected: str | None) -> tuple[float, ...]:
    """The right separator shows the expected name, and gives rows of one width, with numbers."""
    widths = Counter(len(cells) for _, cells in rows)
    width, count = widths.most_common(1)[0] if rows else (0, 0)
    cells = [cell.strip() for _, row in rows for cell in row]
    numbers = sum(bool(_NUMBER_OR_DATE.fullmatch(cell)) for cell in cells) / max(1, len(cells))
    named = len(rows[_header_with(rows, expected)][1]) if _has(rows, expected) else 0
    return min(named, 2), width > 1 and named != 1, count, numbers


def _has(rows: list[Row], expected: str | None) -> bool:
    return _header_with(rows, expected) >= 0


def _header_with(rows: list[Row], expected: str | None) -> int:
    """A title may hold the name too, and is emptier. So may a row of data, which has numbers."""
    name = plain(expected) if expected else None
    top = enumerate(rows[:50] if name else [])
    holding = [at for at, (_, cells) in top if any(name in spellings(cell) for cell in cells)]
    return max(holding, key=lambda at: count_words(rows[at][1]), default=-1)


def _header(rows: list[Row]) -> int:
    """Find the first row about as full as the table, unless a fuller one of words follows."""
    usual = Counter(count_filled(cells) for _, cells in rows[-50:]).most_common(1)[0][0]
    for at, ((_, cells), (_, following)) in enumerate(itertools.pairwise(rows)):
        is_words = count_words(following) == count_filled(following)
        is_wide = (
            len(cells) >= usual and count_filled(cells) > usual / 2 and cells[0] not in ("#", "%")
        )
        is_from_r = count_words(cells) == len(cells) == usual - 1 > 1 and following[0] == "1"
        if (
            is_from_r
            or is_wide
            and not (is_words and count_filled(following) > count_filled(cells))
        ):
            return at
    return 0


def _is_title(cells: list[str], rows: list[Row]) -> bool:
    is_comment = cells[0] in ("#", "%") or cells[0].startswith(("# ", "% "))
    return (
        is_comment
        or count_words(cells) == count_filled(cells) == 1
        and len(cells) < usual_width(rows)
    )


def _refuse_skipped_data(
    path: Path, skipped: list[Row], first: Row, sep: str, is_data: IsData
) -> None:
    """Without a header, a row that is only spelt otherwise must not pass for a title."""
    for line, cells in skipped:
        parts = re.split(r"[\s;,|]+", sep.join(cells).strip(SEPARATORS))
        is_alike = len(parts) == len(first[1]) and count_words(parts) < len(parts)
        if parts[0] not in "#%" and (is_alike or len(parts) <= len(first[1]) and is_data(parts)):
            raise InputError(
                f"{path}, row {line}: {sep.join(cells)[:80]!r} looks like data, but row {first[0]} "
                f"has {len(first[1])} cells with {sep!r} between them. Fix it, or delete it."
            )


def _three_rows(rows: list[Row], near: int, format: CsvFormat) -> tuple[int, list[str]] | None:
    """Join yfinance's header, which is a row of prices, one of tickers and one for the index."""
    for at in range(max(0, near - 2), min(near + 1, len(rows) - 2)):
        levels = {plain(cells[0]): cells[1:] for _, cells in rows[at : at + 2]}
        index = rows[at + 2][1]
        if levels.keys() == {"price", "ticker"} and count_filled(index) == 1:
            prices, tickers = levels["price"], levels["ticker"]
            if not {*tickers} & {*format.missing}:  # which makes them rows without a target
                both = map(" ".join, zip(prices, tickers, strict=False))
                return at, [index[0], *(both if len({*tickers} - {""}) > 1 else prices)]
    return None


def _has_row_names(header: list[str], below: list[Row]) -> bool:
    """R's write.table gives its row names no cell in the header."""
    is_wider = all(len(cells) == len(header) + 1 for _, cells in below)
    is_unique = len({cells[0] for _, cells in below}) == len(below)
    return is_wider and is_unique and any(cells[-1].strip() for _, cells in below)


def _is_like_data(header: list[str], below: list[Row]) -> bool:
    """A header has a word above a column of numbers, or counts its columns as pandas does."""
    names = [cell.strip() for cell in header if cell.strip()]
    counted = [name for name in names if name.isdecimal()]
    is_count = any(counted == [str(first + n) for n in range(len(counted))] for first in (0, 1))
    if is_count and (counted == names or len(counted) > 2):
        return False
    columns = zip(header, *(cells for _, cells in below if len(cells) >= len(header)), strict=False)
    above = [name for name, *cells in columns if 2 * count_words(cells) < count_filled(cells)]
    above = [name for name in above if name.strip().lower() not in MISSING | INFINITE]
    return bool(above) and not count_words(above)


def usual_width(rows: list[Row]) -> int:
    return Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 0


def count_words(cells: list[str]) -> int:
    return count_filled([cell for cell in cells if not _NUMBER_OR_DATE.fullmatch(cell.strip())])


def count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
