"""CSV that a spreadsheet shows as it was meant."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def write_csv(out: TextIO, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(value):
        value = f"'{value}"
    return value.replace("\r", "\n")  # unquoted, a lone CR would start a row
