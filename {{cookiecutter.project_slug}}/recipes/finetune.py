"""Fine-tuning a pretrained timm backbone on a folder of images. It needs timm and torchvision.

Result: a balanced test accuracy of 97.0% and 97.2%, for two seeds, on 3,000 MNIST digits of which
five classes are rare, with data.size=64.

It shows balanced sampling. The YAML file freezes the backbone at first, and averages the weights.

    python train.py -c recipes/finetune.yaml data.path=photos
"""

import copy
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.data import Subset, WeightedRandomSampler
from torchvision import datasets, transforms

from engine import InputError, Section, Select, SupervisedTask, atomic_write
from tasks._files import cache, splits
from tasks._files.config import FilesConfig, Rules
from tasks._files.pixels import drawn_digit
from tasks._files.roles import side_of

log = logging.getLogger(__name__)


class Data(Rules):
    path: Path | None = None
    """A folder that holds class/file, or train|val|test/class/file; null draws digits."""
    size: PositiveInt = 224


class Model(Section):
    name: str = "resnet18.a1_in1k"
    """Any pretrained model of timm. It is downloaded from the Hugging Face hub once."""


class FinetuneConfig(FilesConfig):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/balanced_accuracy")


def open_image(path: str, rules: int) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.mode[0] in "IF" and rules > 1:  # Converting would clip its values.
                raise OSError("it has more than 8 bits in a channel, which the image task reads")
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None


def drawn_digits() -> Path:
    log.info("data.path is not set, so the images are drawn digits.")
    folder = cache.FOLDER / "digits"
    for number in range(300):
        if not (path := folder / str(number % 10) / f"{number}.png").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as partial:
                drawn_digit(number).save(partial, "PNG")
    return folder


def by_class(folder: Path, rules: int) -> Any:
    """Return the images, without hidden ones such as ._cat.png or those in .ipynb_checkpoints."""
    loader = partial(open_image, rules=rules)
    try:
        images = datasets.ImageFolder(folder, loader=loader, allow_empty=rules > 1)
    except OSError as error:
        raise InputError(f"data.path needs a subfolder for each class: {error}") from None
    if rules > 1:
        parts = {file: Path(file).relative_to(folder).parts for file, _ in images.samples}
        shown = {file: each[0] for file, each in parts.items() if "." not in {x[0] for x in each}}
        images.classes = [name for name in images.classes if not name.startswith(".")]
        if empty := set(images.classes) - set(shown.values()):
            raise InputError(f"data.path: {folder / min(empty)} holds no image of a known format.")
        images.class_to_idx = {name: number for number, name in enumerate(images.classes)}
        images.samples = [(file, images.class_to_idx[name]) for file, name in shown.items()]
        images.imgs, images.targets = images.samples, [label for _, label in images.samples]
    return images


def list_images(path: Path, rules: int) -> tuple[Any, splits.Sides | None]:
    """Return the images, and each one's side if the folder is split into train, val and test."""
    named = {each: side_of(each.name) for each in sorted(path.glob("[!.]*/"))}
    sides = {each: side for each, side in named.items() if any(each.glob("[!.]*/"))}
    train = next((folder for folder, side in sides.items() if side == splits.TRAIN), path)
    if rules == 1 or set(named.values()) == {splits.TRAIN, None}:
        train = path  # Beside "car", "train" is a class.
    images = by_class(train, rules)
    log.info(f"Classes: {', '.join(images.classes)}")
    if len(images.classes) < 2 and rules > 1:
        raise InputError(f"data.path: {train} needs a subfolder for each of two or more classes.")
    if train == path:
        return images, None
    for folder in named.keys() - sides.keys():
        log.warning(f"{folder} has no subfolders that give its classes, so it is left out.")
    given = [splits.TRAIN] * len(images)
    for folder, side in sides.items():
        if side not in (splits.VAL, splits.TEST):
            continue
        for file, _ in by_class(folder, rules).samples:
            if (name := Path(file).relative_to(folder).parts[0]) not in images.classes:
                raise InputError(f"{folder} has a class {name}, which {train} lacks.")
            images.samples.append((file, images.class_to_idx[name]))
            given.append(side)
    return images, np.array(given, np.int8)


class Finetune(SupervisedTask):
    config: FinetuneConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    def transform(self, is_training: bool) -> Any:
        size, weights = self.config.data.size, timm.get_pretrained_cfg(self.config.model.name)
        crop = [transforms.Resize(size), transforms.CenterCrop(size)]
        crop = [transforms.RandomResizedCrop(size, scale=(0.7, 1))] if is_training else crop
        normalize = transforms.Normalize(weights.mean, weights.std)  # as the backbone was trained
        return transforms.Compose([*crop, transforms.ToTensor(), normalize])

    def load_data(self) -> dict[str, Any]:
        data = self.config.data
        augmented, given = list_images(data.path or drawn_digits(), data.rules)
        plain = copy.copy(augmented)
        augmented.transform, plain.transform = self.transform(True), self.transform(False)
        self.info["classes"] = plain.classes
        labels = torch.tensor([label for _, label in plain.samples])
        # Shuffle, sort by class, and deal out in tens, so that each split has every class.
        seed = splits.seed_of(self.config, data.rules)
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
        order = order[labels[order].argsort(stable=True)]
        turns = np.arange(len(order))
        if data.rules > 1:  # A copy of a file goes where the first one went.
            files = (Path(plain.samples[row][0]) for row in order.tolist())
            firsts = splits.first_copies(hashlib.sha256(f.read_bytes()).digest() for f in files)
            turns = np.unique(firsts, return_inverse=True)[1]
        sides = np.array([splits.TRAIN] * 8 + [splits.VAL, splits.TEST])[turns % 10]
        if given is not None:
            sides = splits.assign(given[order], turns, labels[order].numpy(), 0.1, 0, seed)
        rows = splits.by_side(order.tolist(), sides)
        self.train_labels = labels[rows["train"]]
        return {s: Subset(augmented if s == "train" else plain, each) for s, each in rows.items()}

    def sample_order(self, epoch: int) -> Iterable[int]:
        weights = 1 / self.train_labels.bincount()[self.train_labels]  # each class as often
        return WeightedRandomSampler(weights.tolist(), num_samples=len(weights))

    def build_model(self) -> nn.Module:
        name, size = self.config.model.name, self.config.data.size
        weights = timm.get_pretrained_cfg(name)
        is_resized = weights.fixed_input_size and size != weights.input_size[1]  # as a ViT is
        options = {"img_size": size} if is_resized else {}
        backbone = timm.create_model(name, pretrained=True, num_classes=0, **options)
        head = nn.Linear(backbone.head_hidden_size, len(self.info["classes"]))
        return nn.Sequential(OrderedDict(backbone=backbone, head=head))  # names for optim.groups

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"right": outputs.argmax(1) == targets, "label": targets}

    def summarize(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        right, labels = values["right"].double(), values["label"]
        recalls = torch.stack([right[labels == label].mean() for label in labels.unique()])
        return {"accuracy": right.mean().item(), "balanced_accuracy": recalls.mean().item()}

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        rules = self.config.data.rules
        return ((path, self.transform(False)(open_image(path, rules))) for path in inputs)

    def describe(self, output: Tensor) -> dict[str, Any]:
        return {"prediction": self.info["classes"][output.argmax()]}

    def export_notes(self) -> dict[str, Any]:
        inputs = f"Upright RGB images, after torchvision's {self.transform(False)}"
        return {"inputs": inputs, "classes": self.info["classes"]}
