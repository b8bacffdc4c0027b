"""Evaluating: in full precision, with no graph, and each output moved to the CPU."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, Interrupted, did_you_mean, listed
from engine.process import stop
from engine.task import nested
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import losses
from engine.training.checkpoints.attributes import Attributes, restore_task
from engine.training.data import fingerprint, seeding, stream_probes, workers
from engine.training.data.batch import Batch, evaluation_order
from engine.training.data.datasets import Datasets
from engine.training.data.loader import Loader
from engine.training.data.micro_batches import InferenceBatches
from engine.training.devices import ranks
from engine.training.model import device_of, inferring

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
LossSums = dict[str, tuple[float, float]]  # for each name, the sum of mean * count, and of count


class Evaluator:
    """Computes a model's metrics over a whole split, whatever the batch size and the ranks."""

    def __init__(
        self,
        loader: Loader,
        model: nn.Module,
        weighting: losses.Weighting | None = None,
        kept_in_eval: set[nn.Module] | None = None,
    ) -> None:
        self.loader, self.task, self.model = loader, loader.datasets.task, model
        self.device, self.kept_in_eval = device_of(model), kept_in_eval
        self.weighting = weighting or losses.Weighting(self.task)
        self.has_loss = defines(self.task, "loss")  # One with its own `train_step` need not.
        self.micro_batches = InferenceBatches(self.task, model, loader.gpu_cache)

    def score(self, split: str) -> dict[str, float]:
        """Return the metrics of "val" or "test", or none if there is no such split."""
        if defines(self.task, "score"):
            with self.loader.during_hook():
                return self._ask_task(split)
        if split not in self.loader.datasets.splits:
            return {}
        batches, sums = _own_batches(self.loader, split), Sums(self.task.config.task)
        ranks.broadcast(self.model.buffers())
        with inferring(self.model, self.kept_in_eval):
            while True:  # all ranks must make the same number of all-reduce calls
                first, batch = next(batches, (0, None))
                signum, any_has_more = ranks.all_reduce_max(stop.requested(), batch is not None)
                if signum:
                    raise Interrupted(signum)
                if not any_has_more:
                    break
                if batch is not None:
                    self.weighting.warn_of_uncounted_padding(batch)
                    self.measure(split, first, batch, sums)
            whole = Sums(self.task.config.task)
            for part in ranks.gather((sums.losses, sums.values())):
                whole.add(*part)
        if not whole.losses:
            raise InputError(f"The {split} stream gave no samples. Its __iter__ must start over.")
        return {f"{split}/{name}": float(value) for name, value in self.summarize(whole).items()}

    def summarize(self, sums: "Sums") -> dict[str, float]:
        """Return the mean losses, and the task's own metrics."""
        metrics = dict(self.task.summarize(sums.values()))
        losses = {name: sums.losses[name] for name in self.loss_names(sums, metrics)}
        return {k: total / n if n else math.nan for k, (total, n) in losses.items()} | metrics

    def loss_names(self, sums: "Sums", metrics: Iterable[str]) -> list[str]:
        """Return "loss" and the names of its parts, which must differ from those of the metrics."""
        if both := (sums.losses.keys() - {"loss"}) & set(metrics):
            raise InputError(f"{min(both)} is both a metric and a part of the loss. Rename one.")
        return list(sums.losses) if self.has_loss else []

    def _ask_task(self, split: str) -> dict[str, float]:
        """Call the task's own `score` on rank 0. It changes nothing, so a signal may cut it off."""
        metrics: Mapping[str, float] = {}
        if ranks.rank() == 0:
            seeding.reseed(self.task.config.seed, split, device=self.device.type)
            at_once = stop.deferred(deferring=False)
            evaluating = inferring(self.model, self.kept_in_eval)
            with evaluating, contextlib.suppress(Interrupted), at_once:
                stop.check()
                metrics = self.task.score(self.model, split)
        if signum := ranks.all_reduce_max(stop.requested())[0]:
            raise Interrupted(signum)
        return ranks.gather({name: float(value) for name, value in metrics.items()})[0]

    def measure(self, split: str, first: int, batch: Batch, sums: "Sums") -> None:
        """Add the batch that begins at sample `first`. The model must be in evaluation mode."""

        def forward(micro_batches: Sequence[Batch]) -> list[Any]:
            # Each batch gets noise of its own, and the same in every validation. The first takes
            # the seed of a task's own `score`.
            position = (split, first) if first else (split,)
            seeding.reseed(self.task.config.seed, *position, device=self.device.type)
            return [self._measure_micro_batch(each) for each in micro_batches]

        for part in self.micro_batches.run(forward, batch):
            sums.add(*part)

    def _measure_micro_batch(self, batch: Batch) -> tuple[LossSums, dict[str, Tensor]]:
        count = self.weighting.count(batch)
        inputs, targets = batch.on(self.device)
        outputs = self.task.forward(self.model, inputs)
        loss = self.task.loss(outputs, targets) if self.has_loss else torch.zeros(())
        means = self.weighting.means(loss, count)
        measured = dict(self.task.measure(outputs, targets))
        for name, each in measured.items():
            if not isinstance(each, Tensor) or not each.dim():
                raise InputError(
                    f"tasks/{self.task.config.task}: measure() must give a tensor with a value "
                    f"for each sample, and {name} is not one. Leave the mean to summarize()."
                )
        sums = {
            name: (mean.item() * count if count else 0.0, count) for name, mean in means.items()
        }
        return sums, nested.to_device(measured, CPU)


def _own_batches(loader: Loader, split: str) -> Iterator[tuple[int, Batch | None]]:
    """Yield this rank's batches of a split, each with the number of its first sample."""
    datasets = loader.datasets
    if split in datasets.streams:  # read here, so that no metric depends on the workers
        reader = datasets.reader(split, stream_probes.divides_among_ranks(datasets, split))
        for batch, (_, place) in loader.stream(reader, workers=0):
            yield place.used - (batch.size if batch else 0), batch
    else:
        size, config = datasets.size(split), datasets.task.config
        own = evaluation_order(config, size, split, loader.cuts_eval_batches)
        yield from zip((int(indices.rows[0]) for indices in own), loader.load(own), strict=True)


class Sums:
    """Adds up a split's batches: the losses, their counts, and all that `measure` gave."""

    def __init__(self, task_name: str) -> None:
        self.task_name, self.losses = task_name, LossSums()
        self.chunks = defaultdict[str, list[Tensor]](list)

    def add(self, losses: LossSums, measured: Mapping[str, Tensor]) -> None:
        """Add a micro-batch, or another rank's sums."""
        for name, (total, count) in losses.items():
            before, counted = self.losses.get(name, (0.0, 0.0))
            self.losses[name] = (before + total, counted + count)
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
    task: SupervisedHooks, model: nn.Module, split: str, saved: Mapping[str, Any]
) -> dict[str, float]:
    """Load the task's data and score the model of a `saved` checkpoint, as evaluate.py does."""
    info, task.info = task.info, {}  # the checkpoint's, while `load_data` fills in today's
    datasets = Datasets(task)
    fingerprint.recognise(datasets, saved["data"])
    task.info, attributes = info, Attributes(task, model)
    restore_task(task, attributes, saved)  # `load_data` may have set it back.
    if lost := attributes.lost(saved["attributes"]):
        log.warning(f"{listed(lost)} had changed in training, and no state_dict() has kept that.")
    with Loader(datasets, workers.for_evaluation(datasets, split), device_of(model)) as loader:
        metrics = Evaluator(loader, model).score(split)
    if not metrics:
        hint = " Try --split val." if datasets.has_validation else ""
        raise InputError(f"The {task.config.task} task has no {split} set.{hint}")
    return {name: value for name, value in metrics.items() if name.startswith(f"{split}/")}
