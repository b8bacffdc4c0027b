"""A folder with a file for each group, such as AAPL.csv and MSFT.csv, as one table."""

from pathlib import Path

from engine import InputError
from tasks._files.config import CsvFormat
from tasks._files.opening import PARQUET, WORKBOOKS
from tasks._files.table import Table

ENDINGS = (".csv", ".tsv", ".txt", ".dat", ".gz", *WORKBOOKS, *PARQUET)


def files_of(path: Path) -> list[Path]:
    """Return the tables in a folder, or the one file that `path` is."""
    if not path.is_dir():
        return [path]
    if files := [file for file in _visible(path) if _is_table(file)]:
        return files
    raise InputError(f"The folder {path} holds no file that ends in {', '.join(ENDINGS)}.")


def read_grouped(
    path: Path, format: CsvFormat, expected: str, index: str, group: str | None
) -> Table:
    """Read a file or a folder. A file without the column `group` gets its own name there.

    The caller logs the table's summary and notes.
    """
    tables = [Table(file, format, expected, index=index, quiet=True) for file in files_of(path)]
    named: dict[str, Path] = {}
    for table in tables:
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


def _visible(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not file.name.startswith((".", "~$")))


def _is_table(file: Path) -> bool:
    return file.suffix.lower() in ENDINGS and not file.is_dir()
