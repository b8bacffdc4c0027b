"""A folder of images: `class/file`, `train|val|test/class/file`, or with a table of labels."""

import hashlib
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import InputError
from tasks.image.cache import ImageCache
from tasks.image.config import Folder
from tasks.image.files import Depth, entries, files_under, is_image
from tasks.image.masks import find_masks
from tasks.image.splits import SPLIT_NAMES, split_and_rest, split_images

Labelled = list[tuple[str, int]]  # paths from data.path, with their labels
ByClass = dict[str, list[str]]


@dataclass(frozen=True)
class Listing:
    classes: list[str]
    splits: dict[str, Labelled]
    notes: list[str]  # about what was left out, or may have been misread
    cache: ImageCache
    depths: list[Depth]  # of the 16-bit files

    def digest(self, with_labels: bool) -> str:
        """Changes when a train or val file is added, removed or renamed; not when all move."""
        files = self.splits["train"] + self.splits["val"]
        names = [_composed(f"{name},{label}" if with_labels else name) for name, label in files]
        return hashlib.sha256(ascii(names).encode()).hexdigest()


def list_folder(data: Folder) -> Listing:
    if not data.path.is_dir():
        raise InputError(f"data.path: {data.path} is not a folder.")
    notes: list[str] = []
    subjects: dict[str, Any] = {}
    if data.labels:
        from tasks.image.labels import read_labels  # it imports pandas

        found, is_given, subjects = read_labels(data, data.labels, notes)
        roots = dict.fromkeys(found, data.labels)
    else:
        roots = _split_roots(data.path, notes)
        found, is_given = _by_class(data, roots, notes), roots["train"] != data.path
    classes = sorted(found["train"])
    if len(classes) < 2:
        raise InputError(
            f"data.path: {data.path} needs images in at least two class folders, as class/file or "
            f"train/class/file. It has {len(classes)}. If a CSV file has the classes, set "
            f"data.labels. {' '.join(notes)}".strip()
        )
    splits: dict[str, Labelled] = {}
    for split, by_class in found.items():
        unknown = sorted(by_class.keys() - classes)
        if len(by_class) == len(unknown) <= 1:  # as a competition's test/images/
            notes.append(f"{roots[split]} has no labels, as no folder in it is named for a class.")
        elif unknown:
            raise InputError(f"{roots[split]} has classes that train lacks: {', '.join(unknown)}.")
        else:  # labels come from the train classes, so a class that is missing here shifts none
            splits[split] = [
                (f, n) for n, name in enumerate(classes) for f in by_class.get(name, [])
            ]
    if data.folds and "val" in splits:
        notes.append(f"The images in {roots['val']} join those of train, to be cut into folds.")
    sides = [side for side in ("train", "val", "test") for _ in splits.get(side, [])]
    files = [file for side in dict.fromkeys(sides) for file in splits[side]]
    cache = ImageCache(data, sorted(name for name, _ in files))
    hashes, depths = cache.check()
    links = [subjects] if subjects else []
    if data.rules > 1 and len(set(hashes)) >= 3 * len(classes):  # Fewer cannot fill three splits.
        links.append(dict(zip(cache.names, hashes, strict=True)))
    linked = [[link[name] for name, _ in files] for link in links]
    rows = split_images([n for _, n in files], sides if is_given else None, linked, data)
    splits = {side: [files[row] for row in some] for side, some in rows.items()}
    if is_given and (lost := {*range(len(classes))} - {n for _, n in splits["train"]}):
        raise InputError(
            f"{data.path}: class {classes[min(lost)]} has no image left to train on, apart from "
            "copies of those that are held out."
        )
    return Listing(classes, splits, notes, cache, depths)


def _split_roots(root: Path, notes: list[str]) -> dict[str, Path]:
    """Return, for each split, the folder that holds its class folders."""
    folders = _folders(root)
    named = _named_as_splits(folders)
    roots = {split: _inside_its_double(folder) for folder, split in named.items()}
    listed = ", ".join(folder.name for folder in named)
    if len(roots) < len(named):
        raise InputError(f"{root} has two folders for one split: {listed}.")
    if "train" in roots and len(_folders(roots["train"])) > 1:
        if unused := [folder.name for folder in folders if folder not in named]:
            notes.append(f"No image is taken from these folders: {', '.join(unused)}.")
        return roots
    if len(named) > 1:  # one alone may well be a class, such as "train" beside "car"
        raise InputError(
            f"{root} looks split into {listed}. Then it needs a train folder, and in each split a "
            "folder for each class: train/class/file. If a CSV file has the classes, set "
            "data.labels."
        )
    if _may_be_splits(folders):
        notes.append(
            f"The folders in {root} are taken for the classes, but may be splits. If they are, "
            "arrange them as train/class/file, with val and test beside train."
        )
    return {"train": root}


def _named_as_splits(folders: list[Path]) -> dict[Path, str]:
    """Find train, training_set and seg_train, but leave train_station and test_tube alone."""
    parsed = {folder: found for folder in folders if (found := split_and_rest(folder.name))}
    exact = {f: SPLIT_NAMES[f.name.lower()] for f in folders if f.name.lower() in SPLIT_NAMES}
    named, kinds = dict(exact), Counter(parsed.values())
    all_are = len(parsed) == len(folders) and all(map(_folders, folders))
    for folder, (split, rest) in parsed.items():
        akin = {other for other, its in kinds if its == rest or all_are}
        is_one_of_several = "train" in akin and len(akin) > 1
        is_plain = not rest and kinds[split, rest] == 1  # dev1 and dev2 are classes
        if split not in exact.values() and (is_one_of_several or is_plain):
            named[folder] = split
    return named


def _inside_its_double(folder: Path) -> Path:
    """Unpacking an archive often leaves train/train/."""
    return folder / folder.name if _folders(folder) == [folder / folder.name] else folder


def _by_class(data: Folder, roots: dict[str, Path], notes: list[str]) -> dict[str, ByClass]:
    found: dict[str, ByClass] = {}
    spellings: dict[str, str] = {}
    left_out: list[str] = []
    top = data.path
    for split in sorted(roots, key="train".__ne__):
        root, by_class = roots[split], found.setdefault(split, {})
        left_out += [e.path for e in entries(root) if is_image(e.name) and not e.is_dir()]
        for folder in _folders(root):
            files = list(files_under(folder, f"{folder.relative_to(top).as_posix()}/"))
            left_out += [f"{top}/{file}" for file in files if not is_image(file)]
            if not (images := list(filter(is_image, files))):
                notes.append(f"{folder} holds no image.")
                continue
            name = spellings.setdefault(_appearance(folder.name), _composed(folder.name))
            if name in by_class:
                notes.append(f"{root}: {folder.name!a} looks the same as {name!a}, and joins it.")
            by_class.setdefault(name, []).extend(images)
    names = [name for by_class in found.values() for each in by_class.values() for name in each]
    masks = find_masks(data, names, notes)
    for split, by_class in found.items():
        kept = {key: [name for name in each if name not in masks] for key, each in by_class.items()}
        found[split] = {key: each for key, each in kept.items() if each}
    if left_out:
        notes.append(
            f"{len(left_out):,} files are left out, as they are no images or lie in no class "
            f"folder. One is {left_out[0]}."
        )
    return found


def _may_be_splits(folders: list[Path]) -> bool:
    """Tell whether would-be classes hold the same folders, or hold splits, or are named as one."""
    inner = Counter(each.name.lower() for folder in folders for each in _folders(folder))
    del inner["images"], inner["masks"]
    parsed = {folder: found for folder in folders if (found := split_and_rest(folder.name))}
    vehicle = "train" if len(folders) > 3 else None
    named = [f for f, (_, rest) in parsed.items() if _folders(f) or not rest and f.name != vehicle]
    return bool(named) or any(count > 1 or name in SPLIT_NAMES for name, count in inner.items())


def _folders(root: Path) -> list[Path]:
    return [Path(entry) for entry in entries(root) if entry.is_dir()]


def _composed(name: str) -> str:
    """macOS stores accents and dakuten apart from their letters."""
    return unicodedata.normalize("NFC", name)


def _appearance(name: str) -> str:
    return " ".join(re.sub("[\u200b\u2060\ufeff]", "", unicodedata.normalize("NFKC", name)).split())
