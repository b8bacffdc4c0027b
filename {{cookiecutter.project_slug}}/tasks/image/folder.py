"""A folder of images: `class/file`, or `train|val|test/class/file`."""

import hashlib
import statistics
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.utils.data import Dataset

from engine import InputError
from tasks.image.config import Folder
from tasks.image.files import check_image, entries, images_under, opened, read_image
from tasks.image.splits import split_by_class

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
Labelled = list[tuple[Path, int]]


class ImageFiles(Dataset[tuple[Tensor, int]]):
    def __init__(self, files: Labelled, size: int) -> None:
        self.files, self.size = files, size

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        return read_image(path, self.size, channels=3), label


@dataclass(frozen=True)
class Listing:
    root: Path
    classes: list[str]
    splits: dict[str, Labelled]

    def paths(self) -> list[Path]:
        return [path for files in self.splits.values() for path, _ in files]

    def digest(self) -> str:
        """Changes when a train or val file is added, removed or renamed; not when all move."""
        files = self.splits["train"] + self.splits["val"]
        names = [_composed(path.relative_to(self.root).as_posix()) for path, _ in files]
        return hashlib.sha256(ascii(names).encode()).hexdigest()

    def usual_side(self) -> int:
        files, sides = self.splits["train"], []
        for path, _ in files[:: len(files) // 32 + 1]:
            with opened(path) as image:
                sides.append(min(image.size))
        return statistics.median_low(sides)

    def unused(self) -> list[str]:
        """The folders at the top from which no image is taken."""
        used = {path.relative_to(self.root).parts[0] for path in self.paths()}
        return [
            entry.name for entry in entries(self.root) if entry.is_dir() and entry.name not in used
        ]

    def verify(self) -> None:
        """Name the files that are not images now, not hours into training."""
        with ThreadPoolExecutor(8) as pool:  # on a network disk the time goes into waiting
            chunks = [self.paths()[start::8] for start in range(8)]
            problems = sorted(line for lines in pool.map(_unreadable, chunks) for line in lines)
        if problems:
            more = [f"... and {len(problems) - 20} more."] if problems[20:] else []
            raise InputError("\n".join([*problems[:20], *more, "Remove or replace them."]))


def list_folder(data: Folder) -> Listing:
    if not data.path.is_dir():
        raise InputError(f"data.path: {data.path} is not a folder.")
    roots = _split_roots(data.path)
    found = {split: _by_class(root) for split, root in roots.items()}
    classes = sorted(found["train"])
    if len(classes) < 2:
        raise InputError(
            f"data.path: {data.path} needs images in at least two class folders, "
            f"as class/file or train/class/file. It has {len(classes)}."
        )
    splits: dict[str, Labelled] = {}
    for split, by_class in found.items():
        if unknown := sorted(by_class.keys() - classes):
            raise InputError(f"{roots[split]} has classes that train lacks: {', '.join(unknown)}.")
        # Labels come from the train classes, so a class that is missing here shifts none.
        if files := [
            (p, label) for label, name in enumerate(classes) for p in by_class.get(name, [])
        ]:
            splits[split] = files
    if "val" not in splits:
        files, test_fraction = (
            splits["train"],
            data.test_fraction if roots["train"] == data.path else 0,
        )
        shares = split_by_class([label for _, label in files], data, test_fraction)
        splits |= {split: [files[row] for row in rows] for split, rows in shares.items()}
    return Listing(data.path, classes, splits)


def _split_roots(root: Path) -> dict[str, Path]:
    """For each split, the folder that holds its class folders."""
    folders = [Path(entry.path) for entry in entries(root) if entry.is_dir()]
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    roots = {SPLIT_NAMES[folder.name.lower()]: folder for folder in named}
    if len(roots) < len(named):
        raise InputError(
            f"{root} has two folders for one split: {', '.join(f.name for f in named)}."
        )
    if "train" in roots and sum(entry.is_dir() for entry in entries(roots["train"])) > 1:
        return roots
    if len(named) > 1:  # one alone may well be a class, such as "train" beside "car"
        raise InputError(
            f"{root} looks split into {', '.join(f.name for f in named)}. Then it needs a train "
            "folder, and in each split a folder for each class: train/class/file."
        )
    return {"train": root}


def _by_class(root: Path) -> dict[str, list[Path]]:
    folders = [entry for entry in entries(root) if entry.is_dir()]
    found = {_composed(entry.name): list(images_under(Path(entry.path))) for entry in folders}
    return {name: files for name, files in found.items() if files}


def _composed(name: str) -> str:
    """macOS stores accents and dakuten apart from their letters."""
    return unicodedata.normalize("NFC", name)


def _unreadable(paths: list[Path]) -> list[str]:
    problems = []
    for path in paths:
        try:
            check_image(path)
        except InputError as error:
            problems.append(str(error))
    return problems
