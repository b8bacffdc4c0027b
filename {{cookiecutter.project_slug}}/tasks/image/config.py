"""The image task's keys."""

import difflib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from engine import Config, Section, Select

Share = Annotated[float, Field(ge=0, lt=1)]


class Augment(Section):
    """Random changes to each training image."""

    flip: bool = False
    """Mirror half of the images."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """By up to this many degrees, either way."""
    shift: Share = 0.0
    """By up to this share of the side."""
    zoom: Share = 0.0
    """In or out, by up to this share."""
    brightness: Share = 0.0
    """Up or down, by up to this share."""
    contrast: Share = 0.0
    """Up or down, by up to this share."""


class Data(Section):
    name: str
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Of each class, where the data comes without a val split."""
    test_fraction: Share = 0.1
    """Of each class, where the data comes without any split."""
    split_seed: NonNegativeInt = 0
    """Apart from seed, so that runs of different seeds are scored on the same images."""
    size: Annotated[int, Field(ge=4)] | Literal["auto"] = "auto"
    """The side of the model's square input, in pixels."""
    augment: Augment = Augment()

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1 and not isinstance(self, Download):
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        return self


class Digits(Data):
    name: Literal["digits"] = "digits"


class Folder(Data):
    name: Literal["folder"] = "folder"
    path: Path
    """Holds class/file, or train|val|test/class/file."""


class Download(Data):
    name: Literal["mnist", "fashion-mnist", "cifar10", "cifar100"] = "mnist"
    path: Path = Path("data")
    """Where torchvision keeps the download."""


class Cnn(Section):
    name: Literal["cnn"] = "cnn"
    hidden: PositiveInt = 32
    """Channels of the first convolution; the later ones have twice as many."""
    layers: PositiveInt = 2
    """Convolutions."""
    dropout: Share = 0.1
    """Before the last layer."""


class Torchvision(Section):
    name: str
    """Any of torchvision's classification models, such as resnet18."""
    pretrained: bool = False
    """Start from its ImageNet weights, which are downloaded once."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        from torchvision import models

        known = ["cnn", *models.list_models(models)]
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
            raise ValueError(f"{name} is not cnn or a torchvision model. Did you mean {close}?")
        return name


class ImageConfig(Config):
    data: Digits | Folder | Download = Digits()
    model: Cnn | Torchvision = Cnn()
    select: Select = Select(metric="val/accuracy")
