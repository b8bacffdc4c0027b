"""Opening a table file of any format as rows of text, with the types that it declares."""

import csv
import gzip
import io
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, NamedTuple

import pandas as pd

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.layout import FENCE, IsData, Layout, find_layout
from tasks._files.spelling import LEVEL
from tasks._files.workbooks import read_sheet

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
JSON_LINES = (".jsonl", ".ndjson")
_NOT_TEXT = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"BZh9", b"\xfd7zXZ", b"ARROW1")

Kind = Literal["number", "text"]


class Opened(NamedTuple):
    layout: Layout
    format: CsvFormat  # The keys to read the cells with: pandas writes decimal points.
    kinds: dict[int, Kind]  # What the file declares, by the column's position.
    is_exact: bool = True  # The format has no room for remarks.


def open_table(path: Path, format: CsvFormat, expected: str | None, is_data: IsData) -> Opened:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    converted = format.model_copy(update={"sep": ",", "decimal": None})
    kinds: dict[int, Kind] = {}
    try:
        raw = path.read_bytes()
        raw = gzip.decompress(raw) if path.suffix.lower() == ".gz" else raw
        if not raw:
            raise InputError(f"{path} is empty.")
        if suffix in PARQUET:
            return _parquet(raw, converted)
        if suffix in WORKBOOKS:
            sheet = pd.DataFrame(read_sheet(path, raw, format, expected), dtype=object)
            raw = sheet.to_csv(header=False, index=False).encode()
            format = converted.model_copy(update={"encoding": None})
            kinds = {at: "text" for at in sheet if format.rules > 1 and _holds_codes(sheet[at])}
    except InputError:
        raise
    except Exception as error:  # Each library has its own for a damaged file.
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}.") from None
    text = _decoded(path, raw, format)
    if suffix in JSON_LINES:
        return _json_lines(path, text, converted)
    return Opened(find_layout(path, text, format, expected, is_data), format, kinds, False)


def _decoded(path: Path, raw: bytes, format: CsvFormat) -> io.TextIOWrapper:
    if raw.startswith(_NOT_TEXT):
        raise InputError(
            f"{path} is a workbook or is packed. Unpack it, or give it its own ending: .xlsx, "
            ".parquet or .gz."
        )
    found = json.detect_encoding(raw)  # UTF-8, -16 or -32, with or without a BOM
    encoding = found if found != "utf-8" else format.encoding or found
    try:
        raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, row {line}: this is not {encoding} text. If it is Shift-JIS, set "
            "data.encoding=cp932; if it is from a Western Windows, data.encoding=cp1252."
        ) from None
    return io.TextIOWrapper(io.BytesIO(raw), encoding, newline="")


def _holds_codes(cells: pd.Series) -> bool:
    """Sheets often store amounts as text by accident, so only a few repeated numbers are codes."""
    cells = cells[cells != ""]
    if pd.api.types.infer_dtype(cells) != "string":
        return False
    numbers = cells[cells.str.fullmatch("[0-9.]+")]
    return bool(0 < numbers.nunique() <= min(20, len(numbers) / 3))


def _parquet(raw: bytes, format: CsvFormat) -> Opened:
    frame = pd.read_parquet(io.BytesIO(raw))
    if any(frame.index.names) or not frame.index.equals(pd.RangeIndex(len(frame))):
        names = [name or "" for name in frame.index.names]
        frame = frame.reset_index(names=names, allow_duplicates=True)
    return _typed(frame, range(2, len(frame) + 2), format)


def _json_lines(path: Path, text: Iterable[str], format: CsvFormat) -> Opened:
    records = {}
    for line, written in enumerate(text, 1):
        if not written.strip() or FENCE.fullmatch(written):
            continue
        try:
            records[line] = {key: _json_cell(v) for key, v in json.loads(written).items()}
        except (ValueError, AttributeError, RecursionError):
            raise InputError(
                f'{path}, row {line}: each line must be one JSON object, such as {{"a": 1}}.'
            ) from None
    if not any(records.values()):
        raise InputError(f"{path} is empty.")
    return _typed(pd.DataFrame(list(records.values()), dtype=object), records, format)


def _json_cell(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _typed(frame: pd.DataFrame, lines: Iterable[int], format: CsvFormat) -> Opened:
    """Return the rows of a format that names its columns and their types."""
    kinds: dict[int, Kind] = {}
    for at in range(frame.shape[1]) if format.rules > 1 else ():
        kind = pd.api.types.infer_dtype(column := frame.iloc[:, at])
        if kind.startswith("timedelta"):
            frame.isetitem(at, pd.to_timedelta(column).dt.total_seconds())
        if kind in ("string", "categorical") and column.notna().any():
            kinds[at] = "text"
        elif kind in ("floating", "decimal", "timedelta64", "timedelta"):
            kinds[at] = "number"
    levels = frame.columns.to_frame().astype(str).to_numpy()
    header = [LEVEL.join(filter(None, names)) for names in levels]
    text = io.StringIO(frame.to_csv(header=False, index=False, lineterminator="\r\n"), newline="")
    rows = zip(lines, csv.reader(text), strict=True)
    return Opened(Layout(",", 1, header, 1, 0, False, rows), format, kinds)
