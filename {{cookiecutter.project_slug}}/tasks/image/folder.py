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
from tasks.image.files import entries, images_under, opened, read_image
from tasks.image.splits import split_by_class

SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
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
        """Changes when a file is added, removed or renamed, but not when the folder moves."""
        names = [_composed(path.relative_to(self.root).as_posix()) for path in self.paths()]
        return hashlib.sha256(ascii(names).encode()).hexdigest()

    def usual_side(self) -> int:
        files, sides = self.splits["train"], []
        for path, _ in files[:: len(files) // 32 + 1]:
            with opened(path) as image:
                sides.append(min(image.size))
        return statistics.median_low(sides)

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
    folders = [Path(entry.path) for entry in entries(data.path) if entry.is_dir()]
    roots = {SPLIT_NAMES[f.name.lower()]: f for f in folders if f.name.lower() in SPLIT_NAMES}
    # A class can be called "train" too. Then it holds images, not folders of them.
    if "train" not in roots or len(_by_class(roots["train"])) < 2:
        roots = {"train": data.path}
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
            with opened(path) as image:
                image.verify()
        except InputError as error:
            problems.append(str(error))
    return problems
