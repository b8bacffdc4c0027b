"""Grey images of 28x28 pixels for the recipes: from a table's rows, or drawn on the spot."""

import logging
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from engine import InputError
from tasks._files import roles, splits
from tasks._files.cache import cached
from tasks._files.config import CsvFormat
from tasks._files.table import CODE, Table

log = logging.getLogger(__name__)


class Pixels(CsvFormat):
    path: Path | None = None
    """A table with 784 pixels from 0 to 255 in each row, and perhaps a label; null draws digits."""


def drawn_digit(number: int) -> Image.Image:
    """Draw the last digit of a number, in a size and at an angle that the number seeds."""
    rng, image = random.Random(number), Image.new("L", (28, 28))
    place, font = [rng.uniform(12, 16) for _ in "xy"], ImageFont.load_default(rng.randint(20, 27))
    ImageDraw.Draw(image).text((place[0], place[1]), str(number % 10), 255, font, "mm")
    return image.rotate(rng.uniform(-25, 25), Image.Resampling.BILINEAR)


def read_pixels(data: Pixels) -> tuple[Tensor, splits.Sides | None]:
    """Return [images, 1, 28, 28], from 0 to 1, and their sides if a column gives the split."""
    sides = None
    if not (path := data.path):
        log.info("data.path is not set, so the images are 1,000 drawn digits.")
        rows = torch.from_numpy(np.array([drawn_digit(number) for number in range(1000)]))
    else:
        found = cached([path], data.model_dump(), CODE, lambda: _read(path, data))
        rows, sides = found["rows"], found["sides"].numpy() if "sides" in found else None
    return rows.view(-1, 1, 28, 28) / 255, sides


def _read(path: Path, data: Pixels) -> dict[str, Any]:
    def is_data(cells: list[str]) -> bool:
        """A header has words, or numbers the columns up to 783, which no pixel reaches."""
        is_header = "783" in cells or any(cell[:1].isalpha() for cell in cells[:784])
        return not (data.header or is_header)

    table = Table(path, data, is_data=is_data)
    words = [name for name in table.columns if data.rules > 1 and not table.is_numeric(name)]
    marking = [name for name in words if roles.gives_sides(table, name)]
    others = ("id", "label", "class", "target", *marking)
    columns = [name for name in table.columns if name not in others]
    if len(columns) < 784 or not len(table):
        raise InputError(f"data.path: {path} must hold rows of 784 pixels. It has {len(columns)}.")
    if len(columns) == 785 and data.rules > 1:  # The label is at the end that is 0 less often.
        first, last = (table.cells(name).count("0") for name in (columns[0], columns[-1]))
        columns = columns[1:] if first < last / 2 else columns
    rows = np.stack([table.numbers(name).astype(np.float32) for name in columns[:784]], axis=1)
    if len(wrong := np.argwhere(~((rows >= 0) & (rows <= 255)))):
        raise table.error(wrong[0, 0], columns[wrong[0, 1]], "is not a pixel from 0 to 255")
    sides = {"sides": torch.from_numpy(splits.read_sides(table, marking[0]))} if marking else {}
    return {"rows": torch.from_numpy(rows)} | sides
