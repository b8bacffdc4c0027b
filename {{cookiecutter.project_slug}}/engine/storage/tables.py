"""CSV that a spreadsheet shows as it was meant."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from engine.config import secrets
from engine.config.syntax import NUMBER


def write_csv(out: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    value = secrets.masked_text(value)
    if value.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(value):
        value = f"'{value}"
    return value.replace("\r", "\n")  # unquoted, a lone CR would start a row
