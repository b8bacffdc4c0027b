"""Fine-tuning a Hugging Face encoder on a table of texts and labels. It needs transformers.

Result: an accuracy of 65% in validation and 53% in the test, for one seed, in telling which of four
of Shakespeare's characters has a speech, with data.max_tokens=64. Each of these sets has about 60
of the 620 speeches, so a score has a standard error of 6 points. Chance is 25%.

It shows a tokenizer in `collate`, and a model that takes keyword arguments.

    python train.py -c recipes/text_classifier.yaml data.path=texts.csv
"""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from engine import InputError, Section, Select, SupervisedTask
from tasks._files import splits
from tasks._files.config import CsvFormat, FilesConfig, SplitKeys
from tasks._files.folder import names_a_table, read_grouped
from tasks._files.labels import read_classes
from tasks._files.spelling import appearance, plain
from tasks._files.table import Table

log = logging.getLogger(__name__)
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive a fork


class Data(SplitKeys, CsvFormat):
    path: Path | None = None
    """A table, such as a CSV, JSONL or Parquet file; null makes up some reviews."""
    text: str = "text"
    label: str = "label"
    max_tokens: PositiveInt = 128


class Model(Section):
    name: str = "distilbert/distilbert-base-uncased"
    """A model on the Hugging Face hub, or a folder that holds one."""


class TextConfig(FilesConfig):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/accuracy")


def made_up_reviews() -> tuple[list[str], list[str], splits.Plan]:
    log.info("data.path is not set, so the texts are made-up reviews.")
    words = {"good": "fine superb lovely charming", "bad": "dull awful tedious clumsy"}
    things = itertools.product(["film", "book", "meal", "hotel", "play"], ["", "very ", "rather "])
    rows = [
        (f"The {thing} was {degree}{word}.", label)
        for thing, degree in things
        for label in words
        for word in words[label].split()
    ]
    return [text for text, _ in rows], [label for _, label in rows], splits.Plan(None, None, set())


def read_texts(path: Path, data: Data) -> tuple[list[str], list[str], splits.Plan]:
    """Return the texts, their labels, and what the table says about its split."""
    table = read_grouped(path, data, data.label)
    text, label = table.find(data.text, "data.text"), table.find(data.label, "data.label")
    if data.rules == 1:  # These take each label as it is written.
        labels = [appearance(cell, rules=1) for cell in table.cells(label)]
    else:
        pairs = zip(table.cells(text), read_classes(table, label), strict=True)
        if not (is_whole := np.array([all(pair) for pair in pairs], bool)).all():
            table.warn(f"{path}: left out {(~is_whole).sum():,} row(s) without a text or a label.")
        table.keep(is_whole)
        labels = read_classes(table, label)
    plan = splits.read_plan(table, data, ignored=[text, label])
    for note in table.notes:
        log.warning(note)
    return table.cells(text), labels, plan


class TextClassifier(SupervisedTask):
    config: TextConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(self.config.model.name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # GPT-2 has none.
        return tokenizer

    def prepare(self) -> None:
        self.tokenizer("")  # downloads it once, before there are ranks and workers

    def load_data(self) -> dict[str, Any]:
        data = self.config.data
        texts, labels, plan = read_texts(data.path, data) if data.path else made_up_reviews()
        classes, codes = np.unique(labels, return_inverse=True)
        if not 2 <= len(classes) <= max(20, len(labels) / 2):
            raise InputError(f"data.label: {len(classes):,} different value(s) cannot be classes.")
        log.info(f"Classes: {dict(Counter(labels))}")  # A typo shows here.
        self.info["classes"] = classes.tolist()
        samples = list(zip(texts, codes.tolist(), strict=True))
        if data.rules == 1:  # These split at random.
            order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
            samples, tenth = [samples[row] for row in order.tolist()], len(samples) // 10
            val, test, train = samples[:tenth], samples[tenth : 2 * tenth], samples[2 * tenth :]
            return {"train": train, "val": val, "test": test}
        copies = splits.first_copies(map(plain, texts))
        if are_categories := (distinct := len(set(copies))) < min(splits.FEW, len(texts) / 5):
            log.warning(f"The {distinct} different texts are categories, and lie on every side.")
        units = splits.joined(plan.subjects, None if are_categories else copies)
        sides = splits.assign(plan.given, units, codes, 0.1, 0.1, splits.seed_of(self.config))
        return splits.by_side(samples, sides)

    def collate(self, samples: list[tuple[str, int]]) -> tuple[Any, Tensor]:
        texts, labels = zip(*samples, strict=True)
        options = {"truncation": True, "max_length": self.config.data.max_tokens}
        tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt", **options)
        return dict(tokens), torch.tensor(labels)

    def build_model(self) -> Any:
        names = dict(enumerate(self.info["classes"]))
        model: Any = AutoModelForSequenceClassification.from_pretrained(
            self.config.model.name,
            id2label=names,  # An export keeps these.
            label2id={name: number for number, name in names.items()},
            ignore_mismatched_sizes=True,  # It may come with a head for other classes.
            dtype=torch.float32,  # In bfloat16, small updates would round away.
        )
        if model.config.pad_token_id is None:
            model.config.pad_token_id = self.tokenizer.pad_token_id
        return model

    def forward(self, model: nn.Module, inputs: dict[str, Tensor]) -> Any:
        return model(**inputs).logits

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(1) == targets}

    def read_inputs(self, inputs: Sequence[str]) -> Iterator[tuple[str, str]]:
        data = self.config.data
        for argument in inputs:
            texts = [argument]
            if names_a_table(argument):
                table = Table(Path(argument), data, data.text)
                texts = table.cells(table.find(data.text, "data.text"))
            yield from ((text, text) for text in texts)

    def describe(self, output: Tensor) -> dict[str, Any]:
        probability, label = output.softmax(0).max(0)
        return {"prediction": self.info["classes"][label], "probability": probability.item()}

    def export_notes(self) -> dict[str, Any]:
        notes = {"tokenizer": self.config.model.name, "max_length": self.config.data.max_tokens}
        return notes | {"classes": self.info["classes"]}
