"""Fine-tuning a Hugging Face encoder on a CSV file of texts and labels. It needs transformers.

Result: a test accuracy of 69% to 74%, for three seeds, in telling which of four of Shakespeare's
characters has a speech, from 496 speeches to train on, with data.max_tokens=64. Chance is 25%.

It shows a tokenizer in `collate`, and a model that takes keyword arguments.

    python train.py -c recipes/text_classifier.yaml data.path=texts.csv
"""

import csv
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from engine import Config, InputError, Section, Select, SupervisedTask

log = logging.getLogger(__name__)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive a fork


class Data(Section):
    path: Path
    """A UTF-8 CSV file with a header."""
    text: str = "text"
    label: str = "label"
    max_tokens: PositiveInt = 128


class Model(Section):
    name: str = "distilbert/distilbert-base-uncased"
    """A model on the Hugging Face hub, or a folder that holds one."""


class TextConfig(Config):
    data: Data
    model: Model = Model()
    select: Select = Select(metric="val/accuracy")


class TextClassifier(SupervisedTask):
    config: TextConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    @cached_property
    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.config.model.name)

    def prepare(self) -> None:
        self.tokenizer("")  # downloads it once, before there are ranks and workers

    def load_data(self) -> dict[str, Any]:
        data = self.config.data
        try:
            with data.path.open(encoding="utf-8-sig", newline="") as file:
                rows = list(csv.DictReader(file, strict=True, skipinitialspace=True))
        except (OSError, UnicodeError, csv.Error) as error:
            raise InputError(f"data.path: cannot read {data.path} as UTF-8 CSV: {error}") from None
        samples = []
        for number, row in enumerate(rows, 1):
            if None in row or not (row.get(data.text) and row.get(data.label)):
                wanted = f"a {data.text!r} and a {data.label!r}, separated by commas"
                raise InputError(
                    f"{data.path}: row {number} must have {wanted}. It is {row!r:.200}"
                )
            samples.append((row[data.text], normalize("NFKC", row[data.label]).strip()))
        log.info(f"Classes: {dict(Counter(label for _, label in samples))}")  # a typo shows here
        self.info["classes"] = sorted({label for _, label in samples})
        samples = [(text, self.info["classes"].index(label)) for text, label in samples]
        fixed = torch.Generator().manual_seed(0)  # the same split for every seed
        samples = [samples[n] for n in torch.randperm(len(samples), generator=fixed).tolist()]
        tenth = len(samples) // 10
        val, test, train = samples[:tenth], samples[tenth : 2 * tenth], samples[2 * tenth :]
        return {"train": train, "val": val, "test": test}

    def collate(self, samples: list[tuple[str, int]]) -> tuple[Any, Tensor]:
        texts, labels = zip(*samples, strict=True)
        options = {"truncation": True, "max_length": self.config.data.max_tokens}
        tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt", **options)
        return dict(tokens), torch.tensor(labels)

    def build_model(self) -> nn.Module:
        name, labels = self.config.model.name, len(self.info["classes"])
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=labels
        )
        return model

    def forward(self, model: nn.Module, inputs: dict[str, Tensor]) -> Any:
        return model(**inputs).logits

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(1) == targets}

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, str]]:
        return ((text, text) for text in inputs)

    def describe(self, output: Tensor) -> dict[str, Any]:
        probability, label = output.softmax(0).max(0)
        return {"prediction": self.info["classes"][label], "probability": probability.item()}

    def export_notes(self) -> dict[str, Any]:
        notes = {"tokenizer": self.config.model.name, "max_length": self.config.data.max_tokens}
        return notes | {"classes": self.info["classes"]}
