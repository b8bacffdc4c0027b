"""A folder's images as data sets, at the size and in the range that the model takes."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from tasks.image.config import Folder
from tasks.image.files import Depth, opened, read_image
from tasks.image.folder import Labelled, Listing


@dataclass(eq=False)
class ImageFiles(Dataset[tuple[Tensor, int]]):
    """Reads an image from the cache if that holds it, and else from its file, with one result."""

    root: Path
    files: Labelled
    pixels: Callable[[], Any]  # gives the cache, which is no part of the data's fingerprint
    rows: dict[str, int]  # of each file there
    side: int
    reading: dict[str, Any]  # further arguments of read_image

    @property
    def cached(self) -> Any:
        """uint8 [images, side, side, 3]"""
        return self.pixels()

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        name, label = self.files[index]
        if (row := self.rows[name]) < len(self.cached):
            return torch.from_numpy(self.cached[row].copy()).permute(2, 0, 1), label
        return read_image(self.root / name, self.side, 3, **self.reading), label

    def _as_tensor_dataset(self) -> Subset[Any] | None:
        """Return the same samples for the engine to keep on the GPU, if all are cached."""
        rows = [self.rows[name] for name, _ in self.files]
        if max(rows) >= len(self.cached):
            return None
        with warnings.catch_warnings(action="ignore"):  # that the file is mapped read-only
            images = torch.from_numpy(self.cached).permute(0, 3, 1, 2)
        labels = torch.zeros(len(images), dtype=torch.int64)
        labels[rows] = torch.tensor([label for _, label in self.files])
        return Subset(TensorDataset(images, labels), rows)


def usual_side(data: Folder, listing: Listing) -> int:
    """Return the median shorter side of a few images, which is the same for every fold."""
    files, sides = listing.splits["train"], []
    files = sorted(files + listing.splits["val"]) if data.folds else files
    for name, _ in files[:: len(files) // 32 + 1]:
        with opened(data.path / name) as image:
            sides.append(min(image.size))
    return statistics.median_low(sides)


def choose_bits(data: Folder, depths: list[Depth], notes: list[str]) -> int:
    """Return the bits that 16-bit pixels are scaled from, and note if that loses much of them."""
    if not (depths := [each for each in depths if each.is_grey or data.rules > 1]):
        return 16
    brightest, darkest = max(d.brightest for d in depths), min(d.darkest for d in depths)
    bright = sorted(each.bright for each in depths)
    median, nearly_all = statistics.median_low(bright), bright[int(0.98 * (len(bright) - 1))]
    needed, usual, enough = (max(8, each.bit_length()) for each in (brightest, median, nearly_all))
    # Hot pixels, or a few saturated files, must not turn all the others black.
    automatic = enough if needed > enough + 2 and data.rules > 1 else needed
    bits = automatic if data.bits == "auto" else data.bits
    if usual <= bits - 4:
        notes.append(
            f"Most 16-bit images use little of the range, up to {median} of {2**bits - 1}, so "
            f"they are read as nearly black. Set data.bits={usual}."
        )
    elif median - darkest < 2 ** (bits - 4):
        notes.append(
            f"Most 16-bit images use little of the range, from {darkest} to {median}, so they are "
            "read as nearly flat. Subtract the offset."
        )
    if needed > bits:
        notes.append(f"Pixels go up to {brightest}, and data.bits={bits} clips them.")
    return bits
