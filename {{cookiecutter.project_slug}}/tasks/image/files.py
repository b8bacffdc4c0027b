"""Finding image files and reading one. Training and prediction both go through here."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from engine import InputError

# HEIC is listed so that such photos are named as unreadable, rather than quietly left out.
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".heic", ".heif"}
SYSTEM_FOLDERS = {"__macosx", "__pycache__", "$recycle.bin", "@eadir", "lost+found"}
SYSTEM_FOLDERS |= {"system volume information"}
Image.MAX_IMAGE_PIXELS = MAX_PIXELS = 300_000_000  # Pillow's own limit is below a phone's photos


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted, without hidden and system files."""
    try:
        found = [e for e in os.scandir(folder) if e.name.lower() not in SYSTEM_FOLDERS]
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted((e for e in found if not e.name.startswith(".")), key=lambda entry: entry.name)


def files_under(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yield the files' paths from `folder`, as text: making a Path costs more than listing it."""
    for entry in entries(folder):
        if not entry.is_dir():
            yield prefix + entry.name
        elif not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
            yield from files_under(Path(entry), f"{prefix}{entry.name}/")  # never back up a link


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F" or (image.mode == "I" and image.format not in ("PNG", "PPM")):
                raise ValueError(
                    "its 32-bit or signed pixels have no known range; save it with 8 or 16 bits"
                )
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        known: dict[type, str] = {
            UnidentifiedImageError: "it is not in a known format",
            Image.DecompressionBombError: f"it has over {MAX_PIXELS // 10**6} megapixels",
        }
        reason = known.get(type(error)) or getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the image {path}: {reason}.") from None


class Depth(NamedTuple):
    """Says how much of its range a 16-bit image uses."""

    is_grey: bool
    brightest: int
    bright: int  # The brightest that two neighbours reach, which leaves out hot pixels.
    darkest: int


def check_image(path: Path, rules: int) -> tuple[str, Depth | None]:
    """Raise unless the file is whole. Return a hash of its pixels, and its levels if it is deep."""
    with opened(path) as file:
        if file.format == "TIFF" and rules > 1:
            _refuse_stacks(file)
        file.draft(None, (64, 64))
        deep = _deep_pixels(path, file)
        pixels = np.asarray(ImageOps.exif_transpose(file).convert("RGBA")) if deep is None else deep
    digest = hashlib.blake2b(ascii(pixels.shape).encode() + pixels.tobytes(), digest_size=8)
    if deep is None:
        return digest.hexdigest(), None
    values = np.atleast_3d(deep)[..., :3]
    pairs = np.minimum(values[:, 1:], values[:, :-1]) if values.shape[1] > 1 else values
    depth = Depth(deep.ndim == 2, int(values.max()), int(pairs.max()), int(values.min()))
    return digest.hexdigest(), depth


def _refuse_stacks(file: Any) -> None:
    """Refuse a TIFF of which Pillow would read only a part, or read noise."""
    bits, is_planar = file.tag_v2.get(258, (1,)), file.tag_v2.get(284) == 2
    if is_planar and len(bits) > 1 and bits[0] > 8:
        raise ValueError("its 16-bit channels lie in separate planes; save them interleaved")
    if file.is_animated:
        first = file.size
        file.seek(1)
        if file.size == first:  # A smaller page is only a preview.
            raise ValueError("it has several pages; save one, or make them its colour channels")
        file.seek(0)


def _deep_pixels(path: Path, file: Any) -> NDArray[np.uint16] | None:
    """Return the upright pixels of a 16-bit file that is not yet decoded, or else None."""
    if file.mode.startswith("I"):
        return np.asarray(ImageOps.exif_transpose(file)).astype(np.uint16)
    if not re.search("'[RGBAX]+;16[BLN]", str(file.tile)):
        return None
    # Pillow keeps a colour's upper byte. Told the opposite byte order, it keeps the lower one.
    with Image.open(path) as again:
        again.tile = [tile._replace(args=_byte_swapped(tile.args)) for tile in file.tile]
        upper, lower = (np.asarray(ImageOps.exif_transpose(each)) for each in (file, again))
    return np.asarray(upper.astype(np.uint16) << 8 | lower, np.uint16)


def _byte_swapped(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return _byte_swapped(arguments[0]), *arguments[1:]
    return arguments[:-1] + ("L" if arguments.endswith("B") else "B")


def read_image(
    path: Path,
    size: int,
    channels: int,
    bits: int = 16,
    resize: dict[str, Any] | None = None,
    colour_bits: int = 16,
) -> Tensor:
    """Return uint8 [channels, size, size], upright.

    That is the centre square, unless `resize` has the crop and interpolation of pretrained weights.
    """
    with opened(path) as file:
        file.draft(None, (2 * size, 2 * size))  # a large JPEG decodes faster at a fraction
        if (deep := _deep_pixels(path, file)) is None:
            image = ImageOps.exif_transpose(file)
        else:  # Converting would clip it, not scale it. Transparency always has all 16 bits.
            used = np.array(bits if deep.ndim == 2 else [*[colour_bits] * 3, 16][: deep.shape[2]])
            shifted = deep >> (used - 8).astype(np.uint16)
            image = Image.fromarray(shifted.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:  # hidden pixels hold any colour; viewers show white
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        image = image.convert("L" if channels == 1 else "RGB")
        if resize:
            from timm.data import create_transform

            pixels: Tensor = create_transform(size, normalize=False, **resize)(image)
            return pixels
        if image.size != (size, size):
            image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def how_to_read(
    size: int,
    channels: int,
    bits: int = 16,
    resize: dict[str, Any] | None = None,
    colour_bits: int = 16,
) -> dict[str, Any]:
    """Describe `read_image` in Pillow's terms, for the user of an exported model."""
    mode, square = "L" if channels == 1 else "RGB", (size, size)
    scale = f"Resize its centre square: ImageOps.fit(image, {square}, Image.Resampling.BILINEAR)."
    if resize:
        options = "".join(f", {key}={value!r}" for key, value in resize.items())
        scale = f"Resize and crop it: timm.data.create_transform({size}, normalize=False{options})."
    steps = [
        f"Open the file. A large JPEG is decoded smaller: image.draft(None, {2 * size, 2 * size}).",
        "Turn it upright: ImageOps.exif_transpose(image).",
        f"Shift 16-bit grey right by {bits - 8} bits, and 16-bit colour by {colour_bits - 8}. "
        "Clip them, and put any transparency on white.",
        f"Convert its colours: image.convert({mode!r}).",
        scale,
        "Stack the images as uint8, channels first. Do not scale or normalise the pixels: the "
        "task's forward() does, which is inside an .onnx or .pt2 file.",
    ]
    return {"inputs": steps}
