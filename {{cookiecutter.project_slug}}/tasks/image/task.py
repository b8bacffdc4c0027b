"""The image task: what the engine's loop asks of it."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from engine import InputError, Run, SupervisedTask
from tasks.image import metrics, models
from tasks.image.augment import augment_images, beside, mix_up
from tasks.image.config import Backbone, Cnn, Download, Folder, ImageConfig
from tasks.image.dataset import ImageFiles, choose_bits, usual_side
from tasks.image.files import files_under, how_to_read, is_image, read_image
from tasks.image.folder import Listing, list_folder
from tasks.image.public import fetch, load_public

log = logging.getLogger(__name__)


class ImageTask(SupervisedTask):
    """Images stay uint8 until they are on the device, which makes batches a quarter the size."""

    config: ImageConfig
    splittable = True  # No sample's loss depends on the rest of its batch.
    augment_on_device = True
    has_data = False  # load_data sets it: a trained run that is opened needs no pretrained weights

    @cached_property
    def last_scored(self) -> list[Tensor]:
        """The true and the predicted classes. Checkpoints leave a cached property out."""
        return []

    def prepare(self) -> None:
        data = self.config.data
        if isinstance(data, Folder):
            self.open_folder(data, list_folder(data))
        elif isinstance(data, Download):
            fetch(data, train=True)

    def load_data(self) -> dict[str, Any]:
        data, self.has_data = self.config.data, True
        splits: dict[str, Any]
        if isinstance(data, Folder):
            splits = self.open_folder(data, listing := list_folder(data))
            names, labels = listing.classes, [label for _, label in listing.splits["train"]]
            more = ", ..." if names[12:] else "."
            log.info(f"{len(names)} classes: {', '.join(names[:12])}{more}")
            for note in listing.notes:
                log.warning(note)
        else:
            splits, classes = load_public(data)
            train = splits["train"]
            (channels, side, _), labels = train[0][0].shape, train.dataset.tensors[1][train.indices]
            self.info = {"classes": classes, "channels": channels, "image_side": side}
            self.info |= self.model_input(side)
        self.class_weights = self.weigh_classes(torch.as_tensor(labels))
        self.val_set = splits["val"]
        return splits

    def open_folder(self, data: Folder, listing: Listing) -> dict[str, ImageFiles]:
        """Fill in `info` and return the splits. The files are checked and cached the first time."""
        cache, bits = listing.cache, choose_bits(data, listing.depths, listing.notes)
        wanted = self.model_input(usual_side(data, listing))
        side, files = wanted["input_side"], listing.digest(with_labels=bool(data.labels))
        self.info = {"classes": listing.classes, "channels": 3, "files": files, "image_side": side}
        self.info |= wanted | ({"bits": bits} if bits != 16 else {})
        self.info |= {"colour_bits": bits} if bits != 16 and data.rules > 1 else {}
        cached, reading = cache.pixels(side, **self.reading()), self.reading()
        rows = {name: row for row, name in enumerate(cache.names)}
        return {
            split: ImageFiles(data.path, files, lambda: cached, rows, side, reading)
            for split, files in listing.splits.items()
        }

    def model_input(self, image_side: int) -> dict[str, Any]:
        """Return the part of `info` that says how the model takes its images."""
        data, model = self.config.data, self.config.model
        if isinstance(model, Cnn):
            return {"input_side": min(max(image_side, 4), 64) if data.size == "auto" else data.size}
        design = models.design_of(model)
        least = design.side if model.pretrained else design.least_side
        image_side -= image_side % 32 if model.timm_name else 0  # some have patches or windows
        side = min(max(image_side, least), design.side) if data.size == "auto" else data.size
        info: dict[str, Any] = {"input_side": side}
        if not (model.pretrained or model.timm_name):
            return info
        if design.normalisation != models.IMAGENET:
            # An array, unlike a list, does not make this other data to a checkpoint without it.
            info["normalisation"] = np.array(design.normalisation)
        if model.pretrained and (
            data.resize == "pretrained" or not data.resize and model.timm_name
        ):
            info["resize"] = design.resize
        return info

    def reading(self) -> dict[str, Any]:
        """Return the arguments of `read_image` with which training and prediction read a file."""
        is_folder = isinstance(self.config.data, Folder)  # a public data set's are not cropped
        keys = ("bits", "colour_bits", "resize") if is_folder else ()
        return {key: self.info[key] for key in keys if key in self.info}

    def weigh_classes(self, labels: Tensor) -> Tensor:
        """Return each class's weight in the loss, such that the mean over `labels` is 1."""
        given, classes = self.config.loss.class_weights or {}, self.info["classes"]
        if given == "balanced":
            weights = 1 / labels.bincount(minlength=len(classes)).clamp(min=1)
        elif unknown := sorted(given.keys() - classes):
            known = ", ".join(classes[:30])
            raise InputError(f"loss.class_weights: {unknown[0]} is no class. They are {known}.")
        else:
            weights = torch.tensor([given.get(name, 1.0) for name in classes])
        return weights / weights[labels].double().mean()

    def build_model(self) -> nn.Module:
        config, side, classes = self.config.model, self.info["input_side"], self.info["classes"]
        if isinstance(config, Cnn):
            return models.small_cnn(config, self.info["channels"], side, len(classes))
        build = models.timm_model if config.timm_name else models.torchvision_model
        pretrained = config.pretrained and self.has_data
        return build(config.timm_name or config.name, side, len(classes), pretrained)

    def augment(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For mixup, smoothing and class weights, a label becomes a weight for each class."""
        config, loss = self.config.data.augment, self.config.loss
        inputs, classes = augment_images(inputs, config), len(self.info["classes"])
        if not (config.mixup or loss.label_smoothing or loss.class_weights):
            return inputs, targets
        shares = nn.functional.one_hot(targets, classes) * (1 - loss.label_smoothing)
        shares += loss.label_smoothing / classes
        if config.mixup:
            inputs, shares = mix_up(inputs, shares, config.mixup)
        return inputs, shares * beside(shares, self.class_weights)

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        pixels, side = inputs / 255, self.info["input_side"]
        if pixels.shape[-1] != side:
            mode = self.info.get("resize", {}).get("interpolation", "bilinear")
            pixels = nn.functional.interpolate(pixels, side, mode=mode, antialias=True)
        if isinstance(self.config.model, Backbone):  # grey becomes three channels here too
            means, deviations = np.asarray(self.info.get("normalisation", models.IMAGENET)).tolist()
            planes = zip(pixels.expand(-1, 3, -1, -1).unbind(1), means, deviations, strict=True)
            pixels = torch.stack([(plane - mean) / std for plane, mean, std in planes], dim=1)
        return model(pixels)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"true": targets, "predicted": outputs.argmax(1)}

    def summarize(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        true, predicted = self.last_scored[:] = values["true"], values["predicted"]
        accuracy = (true == predicted).double().mean().item()
        return {"accuracy": accuracy, "f1": metrics.macro_f1(true, predicted)}

    def fit(self, run: Run) -> Mapping[str, float]:
        """Train, and write the best model's confusion matrix: of test, or without that of val."""
        scores = super().fit(run)  # which ends by scoring the test split
        if len(self.info["classes"]) <= metrics.MAX_CLASSES:
            scored = self.last_scored if "test/accuracy" in scores else self.score_val_again(run)
            true, predicted = scored
            path = run.dir / "confusion_matrix.csv"
            metrics.write_confusion(path, true, predicted, self.info["classes"])
        return scores

    def score_val_again(self, run: Run) -> tuple[Tensor, Tensor]:
        """Return the true and the predicted classes under the best weights, not the last."""
        self.has_data, loader = False, self.config.loader
        model = self.load_model(run.dir).to(run.device)
        batches = DataLoader(self.val_set, loader.eval_batch_size or loader.batch_size)
        pairs = [(labels, self.infer(model, images).argmax(1)) for images, labels in batches]
        true, predicted = map(torch.cat, zip(*pairs, strict=True))
        return true, predicted

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        side, channels = self.info["image_side"], self.info["channels"]
        for given in (Path(os.path.expanduser(text)) for text in inputs):
            for name in filter(is_image, files_under(given)) if given.is_dir() else [""]:
                yield str(given / name), read_image(given / name, side, channels, **self.reading())

    def describe(self, output: Tensor) -> dict[str, Any]:
        probability, label = output.softmax(0).max(0)
        return {
            "prediction": self.info["classes"][label],
            "probability": round(float(probability), 6),
        }

    def export_notes(self) -> dict[str, Any]:
        return how_to_read(self.info["image_side"], self.info["channels"], **self.reading()) | {
            "output": "It has a score for each of the classes. Softmax gives their probabilities.",
            "classes": self.info["classes"],
        }
