"""Seeding the random generators that a data set keeps for itself, as albumentations does.

They are seeded for each sample, like the global ones, and put back afterwards. So it makes no
difference which process has read a batch, also to other code that draws from the same generator.
"""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from engine.task.base import Task, defines
from engine.training.checkpoints import checksums, plain_values
from engine.training.data.seeding import derive

DEPTH = 12  # of objects and containers inside each other
MAX_ITEMS = 256  # A longer container holds samples, not transforms.


class OwnGenerators:
    """Finds the generators inside the data sets, and those that the task's batch hooks may use."""

    def __init__(self, task: Task, splits: Mapping[str, Any], streams: set[str]) -> None:
        self.seed, self.by_split, self.on_task = task.config.seed, dict[str, list[Any]](), []
        if not task.config.loader.seed_generators:
            return
        self.by_split = {split: list(_find(each, set(), DEPTH)) for split, each in splits.items()}
        for split in streams:  # A stream's draws follow each other, and are part of its state.
            self._seed(self.by_split.pop(split), split)
        if defines(task, "collate") or defines(task, "augment"):
            self.on_task = list(_find(task, set(map(id, splits.values())), DEPTH))

    @contextlib.contextmanager
    def of_split(self, split: str) -> Iterator[Callable[..., None]]:
        """Give a function that seeds a data set's generators for a sample's position."""
        generators = self.by_split.get(split, [])
        with _preserved(generators):
            yield functools.partial(self._seed, generators)

    @contextlib.contextmanager
    def of_task(self, *position: object) -> Iterator[None]:
        """Seed the task's generators for a call of `collate` or `augment`."""
        with _preserved(self.on_task):
            self._seed(self.on_task, *position)
            yield

    def _seed(self, generators: list[Any], *position: object) -> None:
        for number, generator in enumerate(generators):
            seed = derive(self.seed, "own generator", number, *position)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seed)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(seed).state
            else:
                generator.seed(seed if isinstance(generator, random.Random) else seed >> 32)


@contextlib.contextmanager
def _preserved(generators: list[Any]) -> Iterator[None]:
    states = [checksums.generator_state(each) for each in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            plain_values.set_generator_state(generator, state)


def _find(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    if type(value) in checksums.SCALARS or id(value) in seen or not depth:
        return
    seen.add(id(value))
    if checksums.generator_state(value) is not None:
        yield value
        return
    for inner in _contents(value):
        yield from _find(inner, seen, depth - 1)


def _contents(value: Any) -> list[Any]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(items) <= MAX_ITEMS else []
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, FunctionType):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            return [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, checksums.NO_STATE):
        return []
    children = list(value.children()) if isinstance(value, nn.Module) else []
    return [*checksums.attributes_of({"": value}).values(), *children]
