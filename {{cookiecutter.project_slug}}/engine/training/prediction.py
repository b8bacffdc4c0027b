"""A model's outputs for new inputs: without gradients, in parts if need be, and on the CPU."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from engine.errors import InputError
from engine.task import nested
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.data.micro_batches import InferenceBatches
from engine.training.devices.precision import autocast_for, tf32
from engine.training.evaluation import CPU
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
        return [_forward(task, model, part.inputs) for part in parts]

    with inferring(model), contextlib.ExitStack() as precision:
        if training_precision:
            hardware = task.config.hardware
            precision.enter_context(tf32(hardware.tf32))
            precision.enter_context(autocast_for(hardware.precision, device_of(model))())
        return nested.concatenate(micro_batches.run(forward, Batch.whole(inputs)))


def _forward(task: SupervisedHooks, model: nn.Module, inputs: Any) -> Any:
    return nested.to_device(task.forward(model, nested.to_device(inputs, device_of(model))), CPU)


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

    def outputs(self, samples: list[Any]) -> list[Any]:
        def forward(parts: Sequence[Batch]) -> list[Any]:
            groups = [[samples[n] for n in part.inputs.tolist()] for part in parts]
            return [output for group in groups for output in self._each(group)]

        with inferring(self.model):
            return self.micro_batches.run(forward, Batch.whole(torch.arange(len(samples))))

    def _each(self, samples: list[Any]) -> list[Any]:
        if self.has_rows is None:
            # A first dimension can equal the batch size by chance, but hardly at two sizes.
            other = (samples * 3)[: 3 if len(samples) == 2 else 2]
            self.has_rows = _rows_of(self._together(other), len(other))
        if all(self.has_rows):
            outputs = self._together(samples)
            if nested.has_rows(outputs, len(samples)):
                return [nested.take(outputs, row) for row in range(len(samples))]
        alone = [self._together([sample]) for sample in samples]
        for rows in (_rows_of(each, 1) for each in alone):
            # A list with an item for each sample has another number of parts than the probe's.
            same = len(rows) == len(self.has_rows)
            self.has_rows = list(map(min, rows, self.has_rows)) if same else [False]
        return [_without_batch_dimension(each, iter(self.has_rows)) for each in alone]

    def _together(self, samples: list[Any]) -> Any:
        try:
            batch = self.task.collate([(sample, 0) for sample in samples])
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise InputError(
                f"tasks/{self.task.config.task}: in prediction, each sample that collate() gets is "
                f"(inputs, 0), and it failed on those. {type(error).__name__}: {error}"
            ) from error
        return _forward(self.task, self.model, nested.as_pair(batch, "collate()")[0])


def _without_batch_dimension(output: Any, has_rows: Iterator[bool]) -> Any:
    return nested.map_leaves(lambda x: nested.take(x, 0) if next(has_rows, False) else x, output)


def _rows_of(outputs: Any, samples: int) -> list[bool]:
    return [nested.has_rows(leaf, samples) for leaf in nested.leaves(outputs)]
