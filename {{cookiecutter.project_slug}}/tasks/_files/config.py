"""The keys that settle what a CSV file leaves open."""

import codecs
from typing import Literal

from pydantic import field_validator

from engine import Section


class CsvFormat(Section):
    encoding: str | None = None
    """Such as cp932 (Shift-JIS) or cp1252; null reads UTF-8 and UTF-16."""
    sep: str | None = None
    """The character between cells, tab or space; null finds those, comma, semicolon and bar."""
    header: bool | None = None
    """With false, the columns are named 1, 2, ...; true accepts a header that looks like data."""
    decimal: Literal["point", "comma", ".", ","] | None = None
    """The decimal mark; null finds it."""
    date_format: str | None = None
    """Of a table's data.time: such as '%d/%m/%Y', or excel, unix or number. null finds it."""
    missing: tuple[str, ...] = ()
    """Further words that stand for a missing value."""
    categorical: tuple[str, ...] = ()
    """Columns to read as text, although they hold numbers."""

    @field_validator("encoding")
    @classmethod
    def _is_encoding(cls, name: str | None) -> str | None:
        try:
            "".encode(codecs.lookup(name or "utf-8").name)
        except (LookupError, ValueError):
            raise ValueError(f"{name} is not an encoding such as cp932 or cp1252") from None
        return name

    @field_validator("sep")
    @classmethod
    def _is_character(cls, sep: str | None) -> str | None:
        if sep not in (None, "tab", "space", r"\t") and (len(sep) != 1 or sep in '"\r\n'):
            raise ValueError("must be one character, tab or space")
        return sep
