"""Evaluating: in full precision, with no graph, and each output moved to the CPU."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, Interrupted, did_you_mean
from engine.hardware import budget
from engine.process import stop
from engine.task import nested
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import losses, modes, splitting
from engine.training.data import fingerprint, seeding
from engine.training.data.batch import Batch, BatchIndices, evaluation_order
from engine.training.data.datasets import Datasets
from engine.training.data.loader import Loader
from engine.training.data.workers import why_no_workers
from engine.training.devices import ranks
from engine.training.model import device_of

CPU = torch.device("cpu")


class Evaluator:
    """Computes a model's metrics over a whole split, whatever the batch size and the ranks."""

    def __init__(
        self, task: SupervisedHooks, model: nn.Module, kept_in_eval: set[nn.Module] | None = None
    ) -> None:
        self.task, self.model, self.kept_in_eval = task, model, kept_in_eval
        self.device, self.weighting = device_of(model), losses.Weighting(task)
        self.splitter = splitting.Splitter("at a time in evaluation", splittable=task.splittable)

    def score(self, loader: Loader, split: str) -> dict[str, float]:
        """Return the metrics of "val" or "test", or none if there is no such split."""
        if defines(self.task, "score"):
            return self._ask_task(split)
        if split not in loader.datasets.splits:
            return {}
        shares = evaluation_order(self.task, loader.datasets.size(split), split)
        own, sums = shares[ranks.rank()], Sums(self.task.config.task)
        ranks.share_buffers(self.model)
        with modes.inferring(self.model, self.kept_in_eval):
            # All ranks must make the same number of all-reduce calls. Rank 0 has the most batches.
            for _, indices, batch in itertools.zip_longest(shares[0], own, loader.load(own)):
                if signum := ranks.all_reduce_max(stop.requested())[0]:
                    raise Interrupted(signum)
                if batch is not None:
                    self.weighting.warn_of_uncounted_padding(batch)
                    self.measure(indices, batch, sums)
            whole = Sums(self.task.config.task)
            for part in ranks.gather((sums.loss, sums.count, sums.values())):
                whole.add(*part)
        loss = whole.loss / whole.count if whole.count else math.nan
        metrics = {"loss": loss, **self.task.summarize(whole.values())}
        return {f"{split}/{name}": float(value) for name, value in metrics.items()}

    def _ask_task(self, split: str) -> dict[str, float]:
        """Call the task's own `score` on rank 0. It changes nothing, so a signal may cut it off."""
        metrics: Mapping[str, float] = {}
        if ranks.rank() == 0:
            seeding.reseed(self.task.config.seed, split, device=self.device.type)
            at_once = stop.deferred(deferring=False)
            evaluating = modes.inferring(self.model, self.kept_in_eval)
            with evaluating, contextlib.suppress(Interrupted), at_once:
                stop.check()
                metrics = self.task.score(self.model, split)
        if signum := ranks.all_reduce_max(stop.requested())[0]:
            raise Interrupted(signum)
        return ranks.gather({name: float(value) for name, value in metrics.items()})[0]

    def measure(self, indices: BatchIndices, batch: Batch, sums: "Sums") -> None:
        """Add one batch to `sums`. The model must be in evaluation mode."""

        def forward(pieces: list[Batch]) -> list[Any]:
            # Each batch gets noise of its own, and the same in every validation. The first takes
            # the seed of a task's own `score`.
            first = [int(indices.rows[0])] if indices.rows[0] else []
            seeding.reseed(self.task.config.seed, indices.split, *first, device=self.device.type)
            return [self._measure_piece(piece) for piece in pieces]

        for part in self.splitter.run(forward, [batch]):
            sums.add(*part)

    def _measure_piece(self, piece: Batch) -> tuple[float, float, dict[str, Tensor]]:
        count = self.weighting.count(piece)
        inputs, targets = nested.to_device(piece[:2], self.device)
        outputs = self.task.forward(self.model, inputs)
        loss = self.weighting.mean(self.task.loss(outputs, targets), count).item()
        measured = dict(self.task.measure(outputs, targets))
        for name, each in measured.items():
            if not isinstance(each, Tensor) or not each.dim():
                raise InputError(
                    f"tasks/{self.task.config.task}: measure() must give a tensor with a value "
                    f"for each sample, and {name} is not one. Leave the mean to summarize()."
                )
        return loss * count if count else 0.0, count, nested.to_device(measured, CPU)


class Sums:
    """Adds up a split's batches: the loss, its count, and all that `measure` gave."""

    def __init__(self, task_name: str) -> None:
        self.task_name, self.loss, self.count = task_name, 0.0, 0.0
        self.chunks = defaultdict[str, list[Tensor]](list)

    def add(self, loss: float, count: float, measured: Mapping[str, Tensor]) -> None:
        """Add a piece, or another rank's sums."""
        self.loss, self.count = self.loss + loss, self.count + count
        for name, values in measured.items():
            chunks = self.chunks[name]
            if chunks and chunks[0].shape[1:] != values.shape[1:]:
                raise InputError(
                    f"tasks/{self.task_name}: measure() gave {name} in different lengths, as "
                    f"{list(chunks[0].shape)} and {list(values.shape)}. Give one value for each "
                    "sample, or a flat tensor without the padding, such as right[targets != -100]."
                )
            chunks.append(values)
            # Thousands of small tensors between large, freed ones would fragment the heap.
            while len(chunks) > 1 and len(chunks[-2]) <= len(chunks[-1]):
                chunks[-2:] = [torch.cat(chunks[-2:])]

    def values(self) -> dict[str, Tensor]:
        """Return one tensor for each name that was measured."""
        return {name: torch.cat(chunks) for name, chunks in self.chunks.items()}


def require_metric(metric: str, known: Sequence[str]) -> None:
    """Refuse a `select.metric` that the task does not report."""
    if metric not in known:
        raise InputError(
            f"select.metric is {metric}, but the task reports {', '.join(known) or 'nothing'}."
            + did_you_mean(metric, known)
        )


def evaluate(
    task: SupervisedHooks, model: nn.Module, split: str, trained_on: fingerprint.Fingerprint
) -> dict[str, float]:
    """Load the task's data and score a trained model on it, as evaluate.py does."""
    info, task.info = task.info, {}  # the checkpoint's, while `load_data` fills in today's
    datasets = Datasets(task)
    fingerprint.recognise(datasets, trained_on)
    task.info = info
    workers = task.config.loader.num_workers
    if workers == "auto":  # one pass does not repay a measurement
        spare = budget.cpu_cores() // ranks.world_size() - 1
        is_useful = spare > 0 and split not in datasets.in_memory
        workers = min(4, spare) if is_useful and not why_no_workers(datasets, split) else 0
    with Loader(datasets, workers, device_of(model)) as loader:
        metrics = Evaluator(task, model).score(loader, split)
    if not metrics:
        raise InputError(f"The {task.config.task} task has no {split} set. Try --split val.")
    return {name: value for name, value in metrics.items() if name.startswith(f"{split}/")}
