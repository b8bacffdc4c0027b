"""A folder as one table: its files are parts of the table, or groups such as AAPL and MSFT."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.opening import JSON_LINES, PARQUET, WORKBOOKS
from tasks._files.spelling import plain
from tasks._files.table import Table

ENDINGS = (".csv", ".tsv", ".txt", ".dat", ".gz", *WORKBOOKS, *PARQUET, *JSON_LINES)
# Spark, Dask, DuckDB, Arrow and Hugging Face name their parts so.
_PART = re.compile(
    r"(\b|_)(part|chunk|shard|batch)[-_. ]?\d|^data[-_]\d|\d-of-\d|^0{3}\d+(_\d+)?\.|[0-9a-f]{12}"
)
_SPLIT = re.compile(r"(train|valid|val|dev|test)(ing|ation)?(-\d+-of-\d+.*)?\.", re.IGNORECASE)


def files_of(path: Path) -> list[Path]:
    """Return the tables in a folder, or the one file that `path` is."""
    if not path.is_dir():
        return [path]
    if files := list(filter(_is_table, _visible(path))):
        return files
    raise InputError(f"The folder {path} holds no file that ends in {', '.join(ENDINGS)}.")


def names_a_table(argument: str) -> bool:
    """Tell a table's name from a text, among the inputs of predict.py."""
    is_name = os.path.isfile(argument) or len(argument.split()) == 1
    return is_name and argument.lower().endswith(ENDINGS)


def has_groups(path: Path, format: CsvFormat) -> bool:
    """Tell whether `path` is a folder whose files' names say something about their rows."""
    if not path.is_dir() or format.rules == 1:
        return path.is_dir()
    files = files_of(path)
    is_marked = path.suffix in PARQUET or any(path.glob("_SUCCESS")) or any(path.glob("_*metadata"))
    are_parts = all(file.parent != path or _PART.search(file.name.lower()) for file in files)
    is_counted = {file.name.split(".")[0] for file in files} == {*map(str, range(len(files)))}
    is_counted &= files[0].suffix in PARQUET
    return not (is_marked or are_parts or is_counted or _are_splits(files))


def read_grouped(
    path: Path, format: CsvFormat, expected: str | None, index: str = "", group: str | None = None
) -> Table:
    """Read a file or a folder. A file without the column `group` gets its own name there.

    The caller logs the table's summary and notes.
    """
    files = files_of(path)
    tables = [Table(file, format, expected, index=index, quiet=True) for file in files]
    are_splits = format.rules > 1 and _are_splits(files)
    named: dict[str, Path] = {}
    for table in tables:
        for folder in table.path.relative_to(path).parts[:-1]:
            key, _, cell = map(unquote, folder.partition("="))
            if plain(key) not in table.columns:
                table.add_column(plain(key), "" if cell == "__HIVE_DEFAULT_PARTITION__" else cell)
        if are_splits and "split" not in table.columns:
            table.add_column("split", re.split("[-.]", table.path.name)[0])
        if group and group not in table.columns:
            name = Path(table.path.name.removesuffix(".gz")).stem
            if named.setdefault(name, table.path) != table.path:
                raise InputError(f"{named[name]} and {table.path} are both {name}. Keep one.")
            table.add_column(group, name)
        if odd := {*table.columns} ^ {*tables[0].columns}:
            raise InputError(
                f"Only one of {tables[0].path} and {table.path} has a column {min(odd)}. Give "
                "them the same columns, or move one out of the folder."
            )
    table, *others = tables
    if path.is_dir():
        table.extend(others)
        table.path = path
        table.summary = f"{path} has {len(tables):,} file(s), such as {table.summary}"
        if unread := [file.name for file in _visible(path) if not _is_table(file)]:
            table.warn(
                f"{path}: left out {len(unread)} other file(s) or folder(s), such as {unread[0]}."
            )
    return table


def _are_splits(files: list[Path]) -> bool:
    words = {found[1].lower() if (found := _SPLIT.match(file.name)) else "" for file in files}
    return "train" in words and "" not in words and len(words) > 1


def _visible(folder: Path) -> Iterator[Path]:
    """Yield what a folder holds, and what its partitions such as year=2024/ hold."""
    for entry in sorted(folder.iterdir()):
        if "=" in entry.name and entry.is_dir():
            yield from _visible(entry)
        elif not re.match(r"\.|~\$|_(SUCCESS|(common_)?metadata|started|committed)", entry.name):
            yield entry


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in ENDINGS and not file.is_dir()
