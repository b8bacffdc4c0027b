"""Reads the images and the boxes in COCO's format that `detection` learns from."""

import hashlib
import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageDraw, ImageOps
from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms.functional import to_tensor

from engine import InputError, Section, atomic_write
from tasks._files import roles, splits

log = logging.getLogger(__name__)

SHAPES = Path("data/shapes/annotations.json")
Boxes = dict[str, Tensor]  # For each box, it has the corners in "boxes", and one of the "labels".


class CocoData(Section):
    path: Path | None = None
    """A JSON file in COCO's format; null draws shapes into data/shapes."""
    val: Path | None = None
    """Another such file; null holds out a tenth of the first."""
    test: Path | None = None
    """Likewise, but there is no test set if only data.val is given."""
    images: Path | None = None
    """The images' folder, in which {split} is train, val or test; null is that of each file."""
    min_score: float = Field(default=0.5, ge=0, le=1)
    """predict.py lists the boxes that have at least this score."""


class Picture(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None
    split: str | None = None


class Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class Category(BaseModel):
    id: int | str
    name: str


class CocoFile(BaseModel, coerce_numbers_to_str=True):
    images: list[Picture] = Field(min_length=1)
    annotations: list[Annotation] = Field(min_length=1)
    categories: list[Category]


class Sample(NamedTuple):
    path: Path
    size: tuple[int, int]
    boxes: list[tuple[list[float], str, bool]]  # the corners, the class, and whether it is a crowd


class Images(Dataset[tuple[Tensor, Boxes]]):
    def __init__(self, samples: list[Sample], classes: list[str]) -> None:
        self.samples, self.labels = samples, {name: n + 1 for n, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Boxes]:
        path, _, boxes = self.samples[index]
        return read_image(path), {
            "boxes": torch.tensor([box[0] for box in boxes], dtype=torch.float32).view(-1, 4),
            "labels": torch.tensor([self.labels[box[1]] for box in boxes], dtype=torch.int64),
            "iscrowd": torch.tensor([box[2] for box in boxes], dtype=torch.bool),
        }


def load_coco(data: CocoData, seed: int) -> tuple[dict[str, Images], list[str]]:
    """Return the splits, with all copies of an image on one side, and the classes."""
    if not data.path:
        log.info(f"data.path is not set, so the images are the drawn shapes of {SHAPES}.")
    samples, sides = [], []
    for side, path in enumerate([data.path or SHAPES, data.val, data.test]):
        if path:
            folder = str(data.images or path.parent).replace("{split}", splits.NAMES[side])
            for sample, own_side in _read_file(path, Path(folder)):
                samples.append(sample)
                sides.append(own_side if side == splits.TRAIN else side)
    given = None if set(sides) == {splits.TRAIN} else np.array(sides, np.int8)
    digests = (hashlib.sha256(sample.path.read_bytes()).hexdigest() for sample in samples)
    assigned = splits.assign(given, splits.first_copies(digests), None, 0.1, 0.1, seed)
    classes = sorted({name for sample in samples for _, name, _ in sample.boxes})
    parts = splits.by_side(samples, assigned)
    return {split: Images(part, classes) for split, part in parts.items()}, classes


def _read_file(path: Path, folder: Path) -> Iterator[tuple[Sample, int]]:
    """Yield a file's images, each with the side that its own "split" names, or else TRAIN."""
    try:
        file = CocoFile.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is not in COCO's format. {place}: {first['msg']}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a JSON file in COCO's format: {error}") from None
    names = {str(each.id): each.name.strip() for each in file.categories}
    annotations: dict[str, list[Annotation]] = {str(each.id): [] for each in file.images}
    if len(annotations) < len(file.images) or len(names) < len(file.categories):
        raise InputError(f"{path}: two images or two categories have one id. Give each its own.")
    for number, each in enumerate(file.annotations):
        if str(each.image_id) not in annotations or str(each.category_id) not in names:
            raise InputError(f"{path}: annotations.{number} names an unlisted image or category.")
        annotations[str(each.image_id)].append(each)
    if max(max(each.bbox) for each in file.annotations) <= 1:
        raise InputError(f"{path}: its boxes are fractions of the image. COCO's are in pixels.")
    empty = 0
    for picture in file.images:
        image = folder / picture.file_name.replace("\\", "/")
        if not image.is_file():
            raise InputError(f"{path}: there is no {image}. Set data.images to the images' folder.")
        width, height = _upright_size(image)
        if (picture.width or width, picture.height or height) != (width, height):
            raise InputError(
                f"{image} is {width} by {height} when upright, and {path} gives another size, so "
                "its boxes would not fit. Use the image as it was labelled."
            )
        boxes = []
        for each in annotations[str(picture.id)]:
            x, y, w, h = each.bbox
            corners = [max(x, 0), max(y, 0), min(x + w, width), min(y + h, height)]
            if corners[0] < corners[2] and corners[1] < corners[3]:
                boxes.append((corners, names[str(each.category_id)], each.iscrowd))
            else:
                empty += 1
        side = roles.side_of(picture.split or "train")
        if side is None:
            raise InputError(f"{path}: the split of {picture.file_name} is not train, val or test.")
        yield Sample(image, (width, height), boxes), side
    if empty:
        log.warning(f"{path}: {empty:,} box(es) cover nothing of their image, and are left out.")


@contextmanager
def _opened(path: Path | str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            if image.mode[0] in "IF":  # Converting would clip its values.
                raise OSError("it has more than 8 bits in a channel")
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None


def _upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        is_on_its_side = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_on_its_side else image.size


def read_image(path: Path | str) -> Tensor:
    """Return an upright RGB image, with values from 0 to 1."""
    with _opened(path) as image:
        pixels: Tensor = to_tensor(ImageOps.exif_transpose(image).convert("RGB"))
        return pixels


def draw_shapes() -> None:
    """Write 200 images of one to three shapes with their boxes, unless they are there."""
    if SHAPES.exists():
        return
    SHAPES.parent.mkdir(parents=True, exist_ok=True)
    draw, names = random.Random(0), ["ellipse", "rectangle", "triangle"]
    coco: dict[str, list[Any]] = defaultdict(list)
    for number in range(200):
        image = Image.new("RGB", (128, 128), tuple(draw.choices(range(100), k=3)))
        pen = ImageDraw.Draw(image)
        for left, top in draw.sample([(0, 0), (0, 64), (64, 0), (64, 64)], draw.randint(1, 3)):
            (w, h), kind = draw.choices(range(24, 60), k=2), draw.randrange(3)
            x, y = left + draw.randrange(64 - w), top + draw.randrange(64 - h)
            right, bottom, colour = x + w - 1, y + h - 1, tuple(draw.choices(range(120, 256), k=3))
            if names[kind] == "triangle":
                pen.polygon([(x, bottom), (right, bottom), (x + w // 2, y)], colour)
            else:
                getattr(pen, names[kind])([x, y, right, bottom], colour)
            box = {"image_id": number, "category_id": kind, "bbox": [x, y, w, h]}
            coco["annotations"].append(box | {"id": len(coco["annotations"]) + 1})
        image.save(SHAPES.with_name(f"{number}.png"))
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
    coco["categories"] = [{"id": n, "name": name} for n, name in enumerate(names)]
    with atomic_write(SHAPES) as temporary:
        temporary.write_text(json.dumps(coco))
