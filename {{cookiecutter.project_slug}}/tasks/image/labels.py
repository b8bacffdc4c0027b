"""Reading the images' classes from a table with a row for each file."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from engine import InputError
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.image.config import Folder
from tasks.image.files import files_under, is_image


class Images:
    """Finds the files that a cell names: by the end of their path, with or without its suffix."""

    def __init__(self, root: Path) -> None:
        self.names = list(filter(is_image, files_under(root)))
        self.above = _key(root.absolute().as_posix())
        self.exact, self.endings = (
            defaultdict[str, list[str]](list),
            defaultdict[str, list[str]](list),
        )
        for name in self.names:
            for key in (whole := _key(name), whole.rpartition(".")[0]):
                self.exact[key].append(name)
                while key := key.partition("/")[2]:
                    self.endings[key].append(name)

    def find(self, cell: str) -> list[str]:
        key = _key(cell)
        if found := self.exact.get(key) or self.endings.get(key):
            return found
        for cut in re.finditer("/", key):  # it may begin above data.path
            if self.above.endswith(key[: cut.start()]) and key[cut.end() :] in self.exact:
                return self.exact[key[cut.end() :]]
        return []


def _key(path: str) -> str:
    return unicodedata.normalize("NFKC", path).replace("\\", "/").removeprefix("./")


def read_labels(data: Folder, path: Path, notes: list[str]) -> dict[str, list[str]]:
    """Return the sorted files of each class."""
    images = Images(data.path)

    def is_data(cells: list[str]) -> bool:
        return not data.header and any(is_image(cell) or images.find(cell) for cell in cells)

    table = Table(path, data, data.target or data.file_column, is_data, index="unnamed")
    column = _file_column(table, data, images)
    target = _target(table, data, column)
    labels = _classes(table, target)
    rows: dict[str, int] = {}  # of each file
    for row, cell in enumerate(table.text(column)):
        if not labels[row]:
            continue
        if not (found := images.find(cell)):
            raise table.error(row, column, f"is no image in {data.path}. Fix or delete the row")
        if found[1:]:
            problem = f"may be {found[0]} or {found[1]}. Set data.path to the folder that is meant"
            raise table.error(row, column, problem)
        if labels[first := rows.setdefault(found[0], row)] != labels[row]:
            problem = f"has another class in row {table.lines[first]}. An image can have only one"
            raise table.error(row, column, problem)
    by_class = defaultdict[str, list[str]](list)
    for name, row in sorted(rows.items()):
        by_class[labels[row]].append(name)
    if len(by_class) < 2 or len(by_class) > max(20, len(rows) / 2):
        raise InputError(
            f"{path}, column {target}: its {len(by_class):,} different value(s) for {len(rows):,} "
            "images cannot be classes. Set data.target to the column that has them."
        )
    counts = {"rows without a class": labels.count("")}
    counts["repeated rows"] = len(labels) - labels.count("") - len(rows)
    counts[f"images in {data.path} without a class"] = len(images.names) - len(rows)
    notes += [f"{path}: {count:,} {what} are left out." for what, count in counts.items() if count]
    return by_class


def _file_column(table: Table, data: Folder, images: Images) -> str:
    if data.file_column:
        return table.find(data.file_column, "data.file_column")
    columns = [name for name in table.columns if name != plain(data.target or "")]
    cells = {name: set(table.text(name)) for name in columns}
    # Row numbers and classes may pass for the names of files that are numbered.
    likely = [name for name in columns if any(map(is_image, cells[name]))] or columns
    found = {name: sum(bool(images.find(cell)) for cell in cells[name]) for name in likely}
    best = [name for name, count in found.items() if 2 * count > max(found.values())]
    if len(best) != 1:
        raise InputError(
            f"{table.path}: {'several' if best else 'none'} of the columns {', '.join(columns)} "
            f"name images in {data.path}. Check data.path, or set data.file_column."
        )
    return best[0]


def _target(table: Table, data: Folder, file_column: str) -> str:
    if data.target:
        return table.find(data.target, "data.target")
    others = [name for name in table.columns if name not in (file_column, "unnamed")]
    if len(others) != 1 and "label" not in others:
        raise InputError(
            f"{table.path} has the columns {', '.join(table.columns)}. Set data.target to the one "
            "that names each image's class."
        )
    return "label" if "label" in others else others[0]


def _classes(table: Table, target: str) -> list[str]:
    """Return each row's class, or an empty text. pandas writes 1 as 1.0 beside a missing one."""
    labels = table.labels(target)
    table.warn_of_twins(target, sorted(set(labels) - {""}))
    if target in map(plain, table.format.categorical) or not table.is_numeric(target):
        return labels
    labels = [re.sub(r"(?<=\d)[.,]0$", "", label) for label in labels]
    for row, label in enumerate(labels):
        if re.search(r"\d[.,]\d", label):
            problem = "is an amount. If it is a class, list the column in data.categorical"
            raise table.error(row, target, problem)
    if "-1" in labels and "0" in labels:
        table.warn(f"{table.path}: -1 counts as a class. If it is none, set data.missing=[-1].")
    return labels
