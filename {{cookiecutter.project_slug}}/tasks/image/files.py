"""Finding image files and reading one. Training and prediction both go through here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from engine import InputError

# HEIC is listed so that such photos are named as unreadable, rather than quietly left out.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".heic", ".heif"}
SYSTEM_FOLDERS = {"__macosx", "__pycache__", "$recycle.bin", "@eadir", "lost+found"}
SYSTEM_FOLDERS |= {"system volume information"}


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted, without hidden and system files."""
    try:
        found = [e for e in os.scandir(folder) if e.name.lower() not in SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted((e for e in found if not e.name.startswith(".")), key=lambda entry: entry.name)


def images_under(folder: Path) -> Iterator[Path]:
    for entry in entries(folder):
        path = Path(entry.path)
        if not entry.is_dir():
            if path.suffix.lower() in SUFFIXES:
                yield path
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(path.resolve())):
            yield from images_under(path)  # but never along a link that leads back up


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
                raise ValueError("its 32-bit pixels have no known range; save it with 8 or 16")
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = (
            "it is not in a known format" if unknown else getattr(error, "strerror", None) or error
        )
        raise InputError(f"Cannot read the image {path}: {reason}.") from None


def check_image(path: Path) -> None:
    """Decode only what cannot show in a quicker way that it is whole."""
    with opened(path) as image:
        if image.format == "PNG":
            image.verify()
            return
        with path.open("rb") as file:
            file.seek(-2, os.SEEK_END)
            ends_as_jpeg = file.read() == b"\xff\xd9"
        if not (image.format == "JPEG" and ends_as_jpeg):
            image.load()


def read_image(path: Path, size: int, channels: int) -> Tensor:
    """uint8 [channels, size, size]: upright, and the centre square if it is not square."""
    with opened(path) as file:
        file.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a fraction
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # converting would clip 16-bit grey, not scale it
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:  # hidden pixels hold any colour; viewers show white
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (size, size):
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
