"""Reading the images' classes from a table with a row for each file."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine import InputError
from tasks._files import roles, splits
from tasks._files.labels import is_flag, read_classes, read_one_hot
from tasks._files.spelling import plain
from tasks._files.table import Table
from tasks.image.config import Folder
from tasks.image.files import files_under, is_image
from tasks.image.masks import find_masks
from tasks.image.splits import split_and_rest


class Images:
    """Finds the files that a cell names: by the end of their path, with or without its suffix."""

    def __init__(self, data: Folder, notes: list[str]) -> None:
        self.root, self.names = data.path, list(filter(is_image, files_under(data.path)))
        self.masks = find_masks(data, self.names, notes)
        self.above = _key(data.path.absolute().as_posix())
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


class Labels(NamedTuple):
    files: dict[str, dict[str, list[str]]]  # The sorted files, by split and then by class.
    is_split: bool
    subjects: dict[str, int]  # by file


def read_labels(data: Folder, path: Path, notes: list[str]) -> Labels:
    images = Images(data, notes)

    def is_data(cells: list[str]) -> bool:
        return not data.header and any(is_image(cell) or images.find(cell) for cell in cells)

    named = [data.target] if isinstance(data.target, str) else [*(data.target or ())]
    table = Table(path, data, [*named, data.file_column][0], is_data, index="unnamed")
    column = _file_column(table, data, images, named)
    targets = [table.find(name, "data.target") for name in named] or _targets(table, data, column)
    labels = read_one_hot(table, targets) if targets[1:] else read_classes(table, targets[0])
    table.keep(np.array([*map(bool, labels)], bool))
    counts = {"rows without a class": labels.count("")}
    labels = list(filter(None, labels))
    rows = _row_of_each_file(table, column, labels, images)
    if not 2 <= (count := len(set(labels))) <= max(20, len(rows) / 2):
        raise InputError(
            f"{path}, column {targets[0]}: its {count:,} different value(s) for {len(rows):,} "
            "images cannot be classes. Set data.target to the column that has them."
        )
    in_folders = _sides_of_folders(rows, len(table)) if data.rules > 1 else None
    plan = splits.read_plan(table, data, [column, *targets], elsewhere=in_folders)
    sides = dict.fromkeys(rows, splits.TRAIN)
    if plan.given is not None:
        sides = {name: plan.given[row] for name, row in rows.items()}
    files: dict[str, dict[str, list[str]]] = {"train": {}}
    for name, row in sorted(rows.items()):
        if sides[name] != splits.UNUSED:
            files.setdefault(splits.NAMES[sides[name]], {}).setdefault(labels[row], []).append(name)
    counts["rows without a split"] = [*sides.values()].count(splits.UNUSED)
    counts["repeated rows"] = len(labels) - len(rows)
    counts[f"images in {data.path} without a class"] = len({*images.names} - images.masks - {*rows})
    notes += [f"{path}: {count:,} {what} are left out." for what, count in counts.items() if count]
    subjects = {} if plan.subjects is None else {n: plan.subjects[row] for n, row in rows.items()}
    return Labels(files, plan.given is not None, subjects)


def _sides_of_folders(rows: dict[str, int], count: int) -> splits.Sides | None:
    """Return each row's side, if the files lie in folders such as train_images and test_images."""
    shared = os.path.commonprefix(list(rows)).rfind("/") + 1
    tops = {row: name[shared:].rpartition("/")[0].partition("/")[0] for name, row in rows.items()}
    parsed = {top: found for top in set(tops.values()) if (found := split_and_rest(top))}
    named = {top: split for top, (split, _) in parsed.items()}
    are_alike = len({rest for _, rest in parsed.values()}) == 1  # unlike train_station, test_tube
    if not are_alike or named.keys() != set(tops.values()) or not {"train"} < set(named.values()):
        return None
    sides = np.full(count, splits.UNUSED, np.int8)
    sides[list(tops)] = [splits.NAMES.index(named[top]) for top in tops.values()]
    return sides


def _row_of_each_file(
    table: Table, column: str, labels: list[str], images: Images
) -> dict[str, int]:
    rows: dict[str, int] = {}
    for row, cell in enumerate(table.text(column)):
        if not (found := images.find(cell)):
            raise table.error(row, column, f"is no image in {images.root}. Fix or delete the row")
        if (found := [name for name in found if name not in images.masks] or found)[1:]:
            problem = f"may be {found[0]} or {found[1]}. Set data.path to the folder that is meant"
            raise table.error(row, column, problem)
        if labels[first := rows.setdefault(found[0], row)] != labels[row]:
            problem = f"has another class in row {table.lines[first]}. An image can have only one"
            raise table.error(row, column, problem)
    return rows


def _file_column(table: Table, data: Folder, images: Images, targets: list[str]) -> str:
    if data.file_column:
        return table.find(data.file_column, "data.file_column")
    columns = [name for name in table.columns if name not in map(plain, targets)]
    cells = {name: set(table.text(name)) for name in columns}
    # Row numbers and classes may pass for the names of files that are numbered.
    likely = [name for name in columns if any(map(is_image, cells[name]))] or columns
    found = {name: sum(bool(images.find(cell)) for cell in cells[name]) for name in likely}
    for name in likely if images.masks else []:  # A column of masks counts only if it is alone.
        if all(images.masks.issuperset(images.find(cell)) for cell in cells[name]):
            found[name] = min(found[name], 1)
    best = [name for name, count in found.items() if 2 * count > max(found.values())]
    if len(best) != 1:
        raise InputError(
            f"{table.path}: {'several' if best else 'none'} of the columns {', '.join(columns)} "
            f"name images in {data.path}. Check data.path, or set data.file_column."
        )
    return best[0]


def _targets(table: Table, data: Folder, file_column: str) -> list[str]:
    """Find the column of classes, or the columns of 0 and 1 that stand for one each."""
    known = (file_column, "unnamed", plain(data.split or ""), plain(data.subject or ""))
    others = [name for name in table.columns if name not in known]
    if "label" in others:
        return ["label"]
    others = [name for name in others if not roles.gives_sides(table, name)] or others
    if not others or others[1:] and not all(is_flag(table, name) for name in others):
        raise InputError(
            f"{table.path} has the columns {', '.join(table.columns)}. Set data.target to the one "
            "that names each image's class, or to a list of those that hold 1 for a class each."
        )
    return others
