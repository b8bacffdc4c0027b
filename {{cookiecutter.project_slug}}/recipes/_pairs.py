"""Reads the pairs of an input and an output text that `lora` and `seq2seq` learn from."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import PositiveInt
from transformers import GenerationConfig

from engine import InputError
from tasks._files import splits
from tasks._files.config import CsvFormat, SplitKeys
from tasks._files.folder import names_a_table, read_grouped
from tasks._files.spelling import plain
from tasks._files.table import Table

log = logging.getLogger(__name__)

Pair = tuple[str, str]


class PairData(SplitKeys, CsvFormat):
    path: Path | None = None
    """A JSONL or CSV file, or a folder with such as train.csv and test.csv; null makes up data."""
    input: str | tuple[str, ...] = "input"
    """The column that the model reads, or several to join, such as [instruction, input]."""
    output: str = "output"
    """The column that it learns to write."""
    max_new_tokens: PositiveInt | None = None
    """Where generation stops; null is twice the longest output of the training set."""

    def input_columns(self, table: Table) -> list[str]:
        return [table.find(name, "data.input") for name in self.prose()[:-1]]

    def prose(self) -> list[str]:
        return [*([self.input] if isinstance(self.input, str) else self.input), self.output]


def load_pairs(data: PairData, made_up: Iterable[Pair], seed: int) -> dict[str, list[Pair]]:
    """Return the splits that the file gives, or else hold out a tenth each for val and test."""
    if data.path:
        pairs, plan = _read(data.path, data)
    else:
        log.info("data.path is not set, so the data is made up.")
        pairs, plan = list(made_up), splits.Plan(None, None, set())
    units = splits.joined(plan.subjects, splits.first_copies(plain(text) for text, _ in pairs))
    return splits.by_side(pairs, splits.assign(plan.given, units, None, 0.1, 0.1, seed))


def _read(path: Path, data: PairData) -> tuple[list[Pair], splits.Plan]:
    table = read_grouped(path, data, data.output)
    columns = [*data.input_columns(table), table.find(data.output, "data.output")]
    if "instruction" in table.columns and data.input == "input":
        raise InputError(
            f"{path} has a column instruction too. Set data.input=[instruction,input] to read "
            "both, or data.input=[input] to leave it out."
        )
    pairs = list(zip(_inputs(table, data), table.cells(columns[-1]), strict=True))
    is_whole = np.array([all(map(str.strip, pair)) for pair in pairs], bool)
    if not is_whole.any():
        raise InputError(f"{path} has no row with both an input and an output.")
    if not is_whole.all():
        first = table.place(int(is_whole.argmin()))
        table.warn(f"{first} lacks an input or an output. {sum(~is_whole):,} such are left out.")
    table.keep(is_whole)
    plan = splits.read_plan(table, data, ignored=columns)
    for note in table.notes:
        log.warning(note)
    return list(itertools.compress(pairs, is_whole)), plan


def _inputs(table: Table, data: PairData) -> list[str]:
    rows = zip(*map(table.cells, data.input_columns(table)), strict=True)
    return ["\n\n".join(filter(str.strip, cells)) for cells in rows]


def generate_plainly(model: Any, **settings: Any) -> None:
    """Keep only the special tokens of a model's settings. A minimum length was for other data."""
    stored = model.generation_config.to_diff_dict()
    tokens = {name: each for name, each in stored.items() if name.endswith(("_id", "_ids"))}
    model.generation_config = GenerationConfig(**tokens, **settings)


def predictions(
    data: PairData, arguments: Sequence[str], size: int, generate: Callable[[list[str]], list[str]]
) -> Iterator[dict[str, str]]:
    """Yield predict.py's rows, `size` at a time. An argument is a text, or a table of inputs."""
    texts = []
    for argument in arguments:
        is_table = names_a_table(argument)
        texts += _inputs(Table(Path(argument), data), data) if is_table else [argument]
    for start in range(0, len(texts), size):
        batch = texts[start : start + size]
        for text, output in zip(batch, generate(batch), strict=True):
            yield {"input": text, "output": output}
