"""A model's outputs for new inputs: without gradients, in pieces if need be, and on the CPU."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from engine.errors import InputError
from engine.task import nested
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.evaluation import CPU
from engine.training.model import device_of
from engine.training.modes import inferring
from engine.training.splitting import Splitter


def infer(task: SupervisedHooks, model: nn.Module, inputs: Any, splitter: Splitter) -> Any:
    """Return the model's outputs for one batch of inputs."""

    def forward(pieces: list[Batch]) -> list[Any]:
        return [_forward(task, model, piece.inputs) for piece in pieces]

    with inferring(model):
        return nested.concatenate(splitter.run(forward, [Batch.whole(inputs)]))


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
        self.splitter = Splitter("at a time", splittable=task.splittable)
        self.in_rows: bool | None = None

    def outputs(self, samples: list[Any]) -> list[Any]:
        def forward(pieces: list[Batch]) -> list[Any]:
            groups = [[samples[n] for n in piece.inputs.tolist()] for piece in pieces]
            return [output for group in groups for output in self._each(group)]

        with inferring(self.model):
            return self.splitter.run(forward, [Batch.whole(torch.arange(len(samples)))])

    def _each(self, samples: list[Any]) -> list[Any]:
        if len(samples) > 1 and self.in_rows is None:
            # A first dimension can equal the batch size by chance, but not at two sizes.
            fewer = samples[: min(2, len(samples) - 1)]
            self.in_rows = nested.has_rows(self._together(fewer), len(fewer))
        if len(samples) > 1 and self.in_rows:
            if nested.has_rows(outputs := self._together(samples), len(samples)):
                return [nested.take(outputs, row) for row in range(len(samples))]
            self.in_rows = False
        return [nested.map_leaves(_only_row, self._together([sample])) for sample in samples]

    def _together(self, samples: list[Any]) -> Any:
        try:
            batch = self.task.collate([(sample, 0) for sample in samples])
        except (TypeError, KeyError, AttributeError, ValueError) as error:
            raise InputError(
                f"tasks/{self.task.config.task}: in prediction, each sample that collate() gets is "
                f"(inputs, 0), and it failed on those. {type(error).__name__}: {error}"
            ) from error
        return _forward(self.task, self.model, nested.as_pair(batch, "collate()")[0])


def _only_row(leaf: Any) -> Any:
    return nested.take(leaf, 0) if nested.row_count(leaf) == 1 else leaf
