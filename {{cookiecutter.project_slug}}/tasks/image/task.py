"""The image task: what the engine's loop asks of it."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engine import SupervisedTask
from tasks.image import models
from tasks.image.augment import augment_images
from tasks.image.config import Cnn, Download, Folder, ImageConfig, Torchvision
from tasks.image.files import images_under, read_image
from tasks.image.folder import ImageFiles, list_folder
from tasks.image.public import fetch, load_public

log = logging.getLogger(__name__)

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class ImageTask(SupervisedTask):
    """Images stay uint8 until they are on the device, which makes batches a quarter the size."""

    config: ImageConfig
    has_data = False  # load_data sets it: a trained run that is opened needs no pretrained weights

    def prepare(self) -> None:
        data = self.config.data
        if isinstance(data, Folder):
            list_folder(data).verify()
        elif isinstance(data, Download):
            fetch(data, train=True)

    def load_data(self) -> dict[str, Any]:
        data, self.has_data = self.config.data, True
        if isinstance(data, Folder):
            listing = list_folder(data)
            names = listing.classes
            log.info(
                f"{len(names)} classes: {', '.join(names[:12])}{', ...' if names[12:] else '.'}"
            )
            if unused := listing.unused():
                log.warning(f"No image is taken from these folders: {', '.join(unused)}.")
            side = self.input_side(listing.usual_side())
            self.info = {"classes": listing.classes, "channels": 3, "files": listing.digest()}
            self.info |= {"image_side": side, "input_side": side}
            return {split: ImageFiles(files, side) for split, files in listing.splits.items()}
        splits, classes = load_public(data)
        channels, side, _ = splits["train"][0][0].shape
        self.info = {"classes": classes, "channels": channels}
        self.info |= {"image_side": side, "input_side": self.input_side(side)}
        return splits

    def input_side(self, image_side: int) -> int:
        size, model = self.config.data.size, self.config.model
        if size != "auto":
            return size
        if isinstance(model, Cnn):
            return min(max(image_side, 4), 64)
        return models.usual_side(model, image_side)

    def build_model(self) -> nn.Module:
        config, side, classes = (
            self.config.model,
            self.info["input_side"],
            len(self.info["classes"]),
        )
        if isinstance(config, Cnn):
            return models.small_cnn(config, self.info["channels"], side, classes)
        model = models.torchvision_model(config, side, classes)
        if config.pretrained and self.has_data:
            models.load_pretrained(model, config)
        return model

    def augment(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return augment_images(inputs, self.config.data.augment), targets

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        pixels, side = inputs / 255, self.info["input_side"]
        if pixels.shape[-1] != side:
            pixels = nn.functional.interpolate(pixels, side, mode="bilinear", antialias=True)
        if isinstance(self.config.model, Torchvision):  # grey becomes three channels here too
            pairs = zip(
                pixels.expand(-1, 3, -1, -1).unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True
            )
            pixels = torch.stack([(plane - mean) / std for plane, mean, std in pairs], dim=1)
        return model(pixels)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(1) == targets}

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        for given in (Path(os.path.expanduser(text)) for text in inputs):
            for path in images_under(given) if given.is_dir() else [given]:
                yield str(path), read_image(path, self.info["image_side"], self.info["channels"])

    def describe(self, output: Tensor) -> dict[str, Any]:
        probability, label = output.softmax(0).max(0)
        return {
            "prediction": self.info["classes"][label],
            "probability": round(float(probability), 6),
        }
