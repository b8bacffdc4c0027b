"""A model's outputs for new inputs: without gradients, in parts if need be, and on the CPU."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from engine.errors import InputError
from engine.task import nested
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.data.measures import CPU
from engine.training.data.micro_batches import InferenceBatches
from engine.training.devices.precision import autocast_for, tf32, widened
from engine.training.model import device_of, inferring


def infer(
    task: SupervisedHooks,
    model: nn.Module,
    inputs: Any,
    micro_batches: InferenceBatches,
    training_precision: bool,
) -> Any:
    """Return the model's outputs for one batch of inputs."""

    def forward(parts: Sequence[Batch]) -> list[Any]:
        return [_forward(task, model, part.inputs, training_precision) for part in parts]

    with inferring(model), tf32(training_precision and task.config.hardware.tf32):
        return nested.concatenate(micro_batches.run(forward, Batch.whole(inputs)))


def _forward(task: SupervisedHooks, model: nn.Module, inputs: Any, as_trained: bool = False) -> Any:
    hardware, device = task.config.hardware, device_of(model)
    with autocast_for(hardware.precision if as_trained else hardware.eval_precision, device)():
        outputs = nested.to_device(task.forward(model, nested.to_device(inputs, device)), CPU)
    return outputs if as_trained or hardware.eval_precision == "fp32" else widened(outputs)


def predict(
    task: SupervisedHooks, model: nn.Module, inputs: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield a row for each sample. It is lazy, so memory does not grow with their number."""
    size = task.config.loader.eval_batch_size or task.config.loader.batch_size
    named, predictor = iter(task.read_inputs(inputs)), _Predictor(task, model)
    while chunk := list(itertools.islice(named, size)):
        outputs = predictor.outputs([sample for _, sample in chunk])
        for (name, _), output in zip(chunk, outputs, strict=True):
            yield {"input": name, **task.describe(output)}


class _Predictor:
    """Gives each sample its own output.

    Outputs are cut apart where all of their parts have a row for each sample. Otherwise, as with a
    scalar or a graph's nodes among them, the samples go through the model one at a time.
    """

    def __init__(self, task: SupervisedHooks, model: nn.Module) -> None:
        self.task, self.model = task, model
        self.micro_batches = InferenceBatches(task, model, None)
        self.has_rows: list[bool] | None = None  # for each part of the outputs
        self.sample_lists: set[nested.Place] = set()  # as a detector's list of boxes is

    def outputs(self, samples: list[Any]) -> list[Any]:
        def forward(parts: Sequence[Batch]) -> list[Any]:
            groups = [[samples[n] for n in part.inputs.tolist()] for part in parts]
            return [output for group in groups for output in self._each(group)]

        with inferring(self.model):
            return self.micro_batches.run(forward, Batch.whole(torch.arange(len(samples))))

    def _each(self, samples: list[Any]) -> list[Any]:
        size = len(samples)
        if self.has_rows is None:
            # A first dimension can equal the batch size by chance, but hardly at two sizes.
            other = 3 if size == 2 else 2
            probe = self._together((samples * 3)[:other])
            if places := nested.lists_of(probe, other).keys():
                self.sample_lists = places & nested.lists_of(self._together(samples[:1]), 1).keys()
            self.has_rows = self._rows_of(probe, other)
        if all(self.has_rows):
            outputs = self._together(samples)
            lists = self._lists_in(outputs, size)
            if nested.has_rows(outputs, size, lists):
                return [nested.take(outputs, row, lists) for row in range(size)]
        alone = [self._together([sample]) for sample in samples]
        for rows in (self._rows_of(each, 1) for each in alone):
            is_same_form = len(rows) == len(self.has_rows)
            self.has_rows = list(map(min, rows, self.has_rows)) if is_same_form else [False]
        return [self._without_batch_dimension(each, iter(self.has_rows)) for each in alone]

    def _lists_in(self, outputs: Any, size: int) -> list[Any]:
        return [v for k, v in nested.lists_of(outputs, size).items() if k in self.sample_lists]

    def _rows_of(self, outputs: Any, size: int) -> list[bool]:
        lists = self._lists_in(outputs, size)
        parts = nested.leaves(outputs, nested.is_one_of(lists))
        return [nested.has_rows(part, size, lists) for part in parts]

    def _without_batch_dimension(self, output: Any, has_rows: Iterator[bool]) -> Any:
        def first(part: Any) -> Any:
            return nested.take(part, 0, lists) if next(has_rows, False) else part

        lists = self._lists_in(output, 1)
        return nested.map_leaves(first, output, nested.is_one_of(lists))

    def _together(self, samples: list[Any]) -> Any:
        try:
            batch = self.task.collate([(sample, 0) for sample in samples])
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise InputError(
                f"tasks/{self.task.config.task}: in prediction, each sample that collate() gets is "
                f"(inputs, 0), and it failed on those. {type(error).__name__}: {error}"
            ) from error
        return _forward(self.task, self.model, nested.as_pair(batch, "collate()")[0])
