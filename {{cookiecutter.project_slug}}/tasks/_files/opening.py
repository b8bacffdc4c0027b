"""Opening a table file as CSV text, whichever format it has."""

import gzip
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import TextIO

import pandas as pd

from engine import InputError
from tasks._files.config import CsvFormat

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
_NOT_TEXT = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1", b"BZh9", b"\xfd7zXZ", b"ARROW1")


def open_table(
    path: Path, format: CsvFormat, warn: Callable[[str], None]
) -> tuple[TextIO, CsvFormat]:
    """Return the text, and the keys to read it with: pandas writes commas and decimal points."""
    suffix = path.suffix.lower()
    try:
        raw = gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes()
        if suffix in WORKBOOKS + PARQUET:
            raw = (_parquet(raw) if suffix in PARQUET else _first_sheet(path, raw, warn)).encode()
            format = format.model_copy(update={"encoding": None, "sep": ",", "decimal": None})
    except Exception as error:  # each library has its own for a damaged file
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}.") from None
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
    return io.TextIOWrapper(io.BytesIO(raw), encoding, newline=""), format


def _parquet(raw: bytes) -> str:
    frame = pd.read_parquet(io.BytesIO(raw))
    is_counted = frame.index.equals(pd.RangeIndex(len(frame)))
    return str(frame.to_csv(index=any(frame.index.names) or not is_counted))


def _first_sheet(path: Path, raw: bytes, warn: Callable[[str], None]) -> str:
    with pd.ExcelFile(io.BytesIO(raw)) as book:
        if book.sheet_names[1:]:
            warn(f"{path}: only the first sheet, {book.sheet_names[0]}, is read.")
        cells = pd.read_excel(book, header=None, dtype=object, keep_default_na=False)
    return str(cells.to_csv(header=False, index=False))
