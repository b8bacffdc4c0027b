"""Fine-tuning a pretrained timm backbone on a folder of images. It needs timm and torchvision.

Result: a balanced test accuracy of 97.0% and 97.2%, for two seeds, on 3,000 MNIST digits of which
five classes are rare, with data.size=64.

It shows balanced sampling. The YAML file freezes the backbone at first, and averages the weights.

    python train.py -c recipes/finetune.yaml data.path=photos
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image, ImageOps
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.data import Subset, WeightedRandomSampler
from torchvision import datasets, transforms

from engine import Config, InputError, Section, Select, SupervisedTask


class Data(Section):
    path: Path
    """A folder with a subfolder of images for each class."""
    size: PositiveInt = 224


class Model(Section):
    name: str = "resnet18.a1_in1k"
    """Any pretrained model of timm. It is downloaded from the Hugging Face hub once."""


class FinetuneConfig(Config):
    data: Data
    model: Model = Model()
    select: Select = Select(metric="val/balanced_accuracy")


def open_image(path: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error}") from None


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
        try:
            augmented, plain = (
                datasets.ImageFolder(self.config.data.path, self.transform(each), loader=open_image)
                for each in (True, False)
            )
        except OSError as error:
            raise InputError(f"data.path needs a subfolder for each class: {error}") from None
        self.info["classes"], labels = plain.classes, torch.tensor(plain.targets)
        # Shuffle, sort by class, and deal out in tens, so that each split has every class.
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        order, turn = order[labels[order].argsort(stable=True)], torch.arange(len(labels)) % 10
        self.train_labels = labels[order[turn < 8]]
        return {
            "train": Subset(augmented, order[turn < 8].tolist()),
            "val": Subset(plain, order[turn == 8].tolist()),
            "test": Subset(plain, order[turn == 9].tolist()),
        }

    def sample_order(self, epoch: int) -> Iterable[int]:
        weights = 1 / self.train_labels.bincount()[self.train_labels]  # each class as often
        return WeightedRandomSampler(weights.tolist(), num_samples=len(weights))

    def build_model(self) -> nn.Module:
        backbone = timm.create_model(self.config.model.name, pretrained=True, num_classes=0)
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
        return ((path, self.transform(False)(open_image(path))) for path in inputs)

    def describe(self, output: Tensor) -> dict[str, Any]:
        return {"prediction": self.info["classes"][output.argmax()]}

    def export_notes(self) -> dict[str, Any]:
        inputs = f"Upright RGB images, after torchvision's {self.transform(False)}"
        return {"inputs": inputs, "classes": self.info["classes"]}
