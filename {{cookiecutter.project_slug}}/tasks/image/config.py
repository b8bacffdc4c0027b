"""The image task's keys."""

import difflib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from engine import Section, Select
from tasks._files.config import CsvFormat, FilesConfig, SplitKeys

Share = Annotated[float, Field(ge=0, lt=1)]
CACHE_GIB = 10.0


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
    mixup: NonNegativeFloat = 0.0
    """Blend each image and its label with another's, by a draw from Beta(mixup, mixup)."""


class Data(Section):
    name: str
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Of each class, where the data comes without a val split."""
    test_fraction: Share = 0.1
    """Of each class, where the data comes without any split."""
    split_seed: NonNegativeInt = 0
    """Apart from seed, so that runs of different seeds are scored on the same images."""
    folds: Annotated[int, Field(ge=2)] | None = None
    """Cut all but the test images into this many folds, instead of using val_fraction."""
    fold: NonNegativeInt = 0
    """The fold to validate on, counted from 0."""
    size: Annotated[int, Field(ge=4)] | Literal["auto"] = "auto"
    """The side of the model's square input, in pixels."""
    resize: Literal["pretrained", "plain"] | None = None
    """Crop and interpolate as a pretrained model's weights expect, or take the centre square.
    null means pretrained for timm, and plain for torchvision."""
    bits: Annotated[int, Field(ge=8, le=16)] | Literal["auto"] = "auto"
    """How many bits the pixels of 16-bit files use. auto goes by the brightest areas."""
    augment: Augment = Augment()

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError(f"fold counts from 0, so fold {self.fold} needs more data.folds")
        held_out = self.test_fraction + (0 if self.folds else self.val_fraction)
        if held_out >= 1 and not isinstance(self, Download):
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        return self


class Digits(Data):
    name: Literal["digits"] = "digits"


class Folder(SplitKeys, CsvFormat, Data):
    name: Literal["folder"] = "folder"
    path: Path
    """Holds class/file, or train|val|test/class/file. With labels, any layout will do."""
    labels: Path | None = None
    """A CSV file with a row for each image, which gives the classes instead of the folders."""
    file_column: str | None = None
    """Its column of file names; null finds it."""
    target: str | tuple[str, ...] | None = None
    """Its column of classes, or a list of columns of 0 and 1, one for each; null finds them."""
    keep_masks: bool = False
    """Take files that look like segmentation masks for samples too."""
    cache: bool | NonNegativeFloat = CACHE_GIB
    """The GiB of disk that resized images may take in data/cache/images/, or false."""

    @model_validator(mode="after")
    def _has_a_table(self) -> Self:
        if (self.split or self.subject) and not self.labels:
            raise ValueError("data.split and data.subject name columns, so they need data.labels")
        return self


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


class Backbone(Section):
    name: str
    """A torchvision classifier, such as resnet18, or a timm model, such as timm/convnext_tiny."""
    pretrained: bool = False
    """Start from its published weights, which are downloaded once."""

    @property
    def timm_name(self) -> str | None:
        return self.name.removeprefix("timm/") if self.name.startswith("timm/") else None

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        from torchvision import models

        known = ["cnn", *models.list_models(models)]
        if name not in known:
            import timm

            known += [f"timm/{each}" for each in (*timm.list_models(), *timm.list_pretrained())]
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0)[0]
            close = f"timm/{name}" if f"timm/{name}" in known else close
            raise ValueError(f"{name} is not cnn, or in torchvision or timm. Did you mean {close}?")
        return name


class Loss(Section):
    """These apply in training only, so that val/loss compares between runs."""

    label_smoothing: Share = 0.0
    """The share of each label that is spread over all classes."""
    class_weights: dict[str, PositiveFloat] | Literal["balanced"] | None = None
    """By class name, with 1 for the others. balanced makes every class count the same."""


class ImageConfig(FilesConfig):
    data: Digits | Folder | Download = Digits()
    model: Cnn | Backbone = Cnn()
    loss: Loss = Loss()
    select: Select = Select(metric="val/accuracy")

    EARLIER = FilesConfig.EARLIER | {"bits": 16}
