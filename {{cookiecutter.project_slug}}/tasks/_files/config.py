"""The keys that settle what a table leaves open."""

import codecs
from typing import Any, ClassVar, Literal

from pydantic import field_validator, model_validator

from engine import Config, Section


class Rules(Section):
    rules: Literal[1, 2] = 2
    """The edition of the rules for reading and splitting. A stored run keeps the one it had."""


class CsvFormat(Rules):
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
    sheet: str | None = None
    """The name of a workbook's sheet; null takes the one that has the target."""
    keep_totals: bool = False
    """Keep the rows that hold the sums of other rows."""

    def prose(self) -> list[str]:
        """Return the columns whose outer spaces count, where the file's format is sure of them."""
        return []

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


class SplitKeys(Section):
    split: str | None = None
    """A column that says train, val or test, or the word random; null looks for such a column."""
    subject: str | None = None
    """A column such as the patient or the user, whose rows stay on one side of each split."""


class FilesConfig(Config):
    """The base for the config of a task whose `data` may have `Rules`."""

    EARLIER: ClassVar[dict[str, Any]] = {"rules": 1}  # What the releases without these keys did.

    @model_validator(mode="before")
    @classmethod
    def _keeps_its_rules(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Migrate a saved config, which has a version and names each key that its release had."""
        if "format_version" not in given or not isinstance(data := given.get("data"), Section):
            return given
        absent = type(data).model_fields.keys() - data.model_fields_set
        earlier = {key: value for key, value in cls.EARLIER.items() if key in absent}
        return given | {"data": data.model_copy(update=earlier)}
