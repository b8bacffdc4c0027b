"""Evaluating: with no graph, each sample once, and each result moved to the CPU."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from engine.errors import InputError, Interrupted, did_you_mean, listed
from engine.process import stop
from engine.task import nested
from engine.task.base import defines
from engine.task.supervised import Loss, SupervisedHooks
from engine.training import losses
from engine.training.checkpoints.attributes import Attributes, restore_task
from engine.training.data import fingerprint, seeding, stream_probes, workers
from engine.training.data.batch import Batch, evaluation_order
from engine.training.data.datasets import Datasets
from engine.training.data.loader import Loader
from engine.training.data.measures import CPU, LossSums, Sums, kept
from engine.training.data.micro_batches import InferenceBatches
from engine.training.devices import ranks
from engine.training.devices.parallel import Parallel
from engine.training.devices.precision import autocast_for, widened
from engine.training.model import device_of, inferring

log = logging.getLogger(__name__)


class Evaluator:
    """Computes a model's metrics over a whole split, whatever the batch size and the ranks."""

    def __init__(
        self,
        loader: Loader,
        model: nn.Module,
        weighting: losses.Weighting | None = None,
        kept_in_eval: set[nn.Module] | None = None,
        parallel: Parallel | None = None,
    ) -> None:
        self.loader, self.task, self.model = loader, loader.datasets.task, model
        self.device, self.kept_in_eval = device_of(model), kept_in_eval
        self.weighting = weighting or losses.Weighting(self.task)
        self.has_loss = defines(self.task, "loss")  # One with its own `train_step` need not.
        self.has_measure_batch = defines(self.task, "measure_batch")
        self.micro_batches = InferenceBatches(self.task, model, loader.gpu_cache, loader.datasets)
        self.sharded = parallel if parallel and parallel.is_sharded else None
        self.micro_batches.retries = not self.sharded  # The other ranks would not.
        self.precision = self.task.config.hardware.eval_precision
        self.autocast = autocast_for(self.precision, self.device)

    def score(self, split: str, scored_early: Mapping[str, float] = {}) -> dict[str, float]:
        """Return the metrics of "val" or "test": those of its data set, and those of `score`."""
        metrics = self._score_data_set(split) if split in self.loader.datasets.splits else {}
        if scored_early or not defines(self.task, "score"):
            return metrics | dict(scored_early)
        with self.loader.during_hook():
            return metrics | self._ask_task(split)

    def _score_data_set(self, split: str) -> dict[str, float]:
        batches, sums = _own_batches(self.loader, split), Sums(self.task.config.task)
        ranks.broadcast(self.model.buffers())
        with inferring(self.model, self.kept_in_eval):
            while True:  # All ranks must make the same number of all-reduce calls.
                first, batch = next(batches, (0, None))
                votes = stop.requested(), batch is not None, not self.has_loss
                signum, any_has_more, any_lacks_loss = ranks.all_reduce_max(*votes)
                self.has_loss = not any_lacks_loss
                if signum:
                    raise Interrupted(signum)
                if not any_has_more:
                    break
                for turn in self._turns(first, batch):
                    self.weighting.warn_of_uncounted_padding(turn[1])
                    counted = sums if turn[1] is batch else Sums(self.task.config.task)
                    with ranks.alone():
                        self._call(self.measure, split, *turn, counted)
            whole = sums.of_all_ranks()
        if not whole.losses:
            raise InputError(f"The {split} stream gave no samples. Its __iter__ must start over.")
        return {f"{split}/{name}": float(value) for name, value in self.summarize(whole).items()}

    def _turns(self, first: int, batch: Batch | None) -> list[tuple[int, Batch]]:
        """Return the batches that this rank computes now. Only its own one counts.

        A sharded model takes the same calls from all ranks. So a rank without a batch borrows one,
        and as `measure_batch` may generate for any number of steps, all ranks compute each batch.
        """
        own = [] if batch is None else [(first, batch)]
        if not self.sharded or not ranks.all_reduce_max(self.has_measure_batch or not own)[0]:
            return own
        by_rank = ranks.gather(nested.to_device(own, CPU))
        by_rank[ranks.rank()] = own
        everyones = [turn for turns in by_rank for turn in turns]
        return everyones if self.has_measure_batch else own or everyones[:1]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.sharded.call(function, *arguments) if self.sharded else function(*arguments)

    def summarize(self, sums: Sums) -> dict[str, float]:
        """Return the mean losses, and the task's own metrics."""
        metrics = dict(self.task.summarize(sums.values()))
        losses = {name: sums.losses[name] for name in self.loss_names(sums, metrics)}
        return {k: total / n if n else math.nan for k, (total, n) in losses.items()} | metrics

    def loss_names(self, sums: Sums, metrics: Iterable[str]) -> list[str]:
        """Return "loss" and the names of its parts, which must differ from those of the metrics."""
        if both := (sums.losses.keys() - {"loss"}) & set(metrics):
            raise InputError(f"{min(both)} is both a metric and a part of the loss. Rename one.")
        return list(sums.losses) if self.has_loss else []

    def _ask_task(self, split: str) -> dict[str, float]:
        """Call the task's own `score`: on rank 0, where a signal may cut it off, or else on all."""
        metrics: Mapping[str, float] = {}
        if self.sharded:
            ranks.broadcast(self.model.buffers())
        if ranks.rank() == 0 or self.sharded:
            seeding.reseed(self.task.config.seed, split, device=self.device.type)
            at_once = stop.deferred(deferring=bool(self.sharded))
            evaluating = inferring(self.model, self.kept_in_eval)
            with ranks.alone(), evaluating, contextlib.suppress(Interrupted), at_once:
                if not self.sharded:
                    stop.check()
                with self.autocast():
                    metrics = self._call(self.task.score, self.model, split)
        if signum := ranks.all_reduce_max(stop.requested())[0]:
            raise Interrupted(signum)
        return ranks.gather({name: float(value) for name, value in metrics.items()})[0]

    def measure(self, split: str, first: int, batch: Batch, sums: Sums) -> None:
        """Add the batch that begins at sample `first`. The model must be in evaluation mode."""

        def forward(micro_batches: Sequence[Batch]) -> list[Any]:
            # Each batch gets noise of its own, and the same in every validation. The first takes
            # the seed of a task's own `score`.
            position = (split, first) if first else (split,)
            seeding.reseed(self.task.config.seed, *position, device=self.device.type)
            return [self._measure_micro_batch(each) for each in micro_batches]

        for part in self.micro_batches.run(forward, batch):
            sums.add(first, *part)

    def _measure_micro_batch(self, batch: Batch) -> tuple[LossSums, dict[str, Any]]:
        task, count = self.task, self.weighting.count(batch)
        widen = widened if self.precision != "fp32" else lambda data: data
        if self.has_measure_batch:
            with self.autocast():
                loss = self._loss_if_any(batch)
                measured = task.measure_batch(self.model, *batch.on(self.device))
        else:
            inputs, targets = batch.on(self.device)
            with self.autocast():
                outputs = task.forward(self.model, inputs)
                loss = task.loss(outputs, targets) if self.has_loss else torch.zeros(())
            measured = task.measure(widen(outputs), targets)
        means = self.weighting.means(widen(loss), count)
        sums = {k: (mean.item() * count if count else 0.0, count) for k, mean in means.items()}
        return sums, widen(kept(measured, task.config.task))

    def _loss_if_any(self, batch: Batch) -> Loss:
        """Return the loss beside `measure_batch`. A detector has none in evaluation mode."""
        if self.has_loss:
            inputs, targets = batch.on(self.device)
            outputs = self.task.forward(self.model, inputs)
            try:
                return self.task.loss(outputs, targets)
            except (AttributeError, LookupError, TypeError) as error:
                if self.task.config.select.metric == "val/loss":
                    raise
                log.info(f"There is no val/loss: in evaluation mode, loss() gives {error!r}.")
                self.has_loss = False
        return torch.zeros(())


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


def require_metric(metric: str, known: Sequence[str]) -> None:
    """Refuse a `select.metric` that the task does not report."""
    if metric not in known:
        raise InputError(
            f"select.metric is {metric}, but the task reports {', '.join(known) or 'nothing'}."
            + did_you_mean(metric, known)
        )


def evaluate(
    task: SupervisedHooks,
    model: nn.Module,
    split: str,
    saved: Mapping[str, Any],
    may_be_other_data: bool,
) -> dict[str, float]:
    """Load the task's data and score the model of a `saved` checkpoint, as evaluate.py does."""
    info, task.info = task.info, {}  # the checkpoint's, while `load_data` fills in today's
    datasets = Datasets(task)
    now = fingerprint.recognise(datasets, {} if may_be_other_data else saved["data"])
    if may_be_other_data and fingerprint.differing(now, saved["data"]):
        fingerprint.refuse_other_names(task.info, info)
        fingerprint.warn_of_other_data(split)
    task.info, attributes = info, Attributes(task, model)
    restore_task(task, attributes, saved)  # `load_data` may have set it back.
    lost = attributes.lost(saved["attributes"])
    with Loader(datasets, workers.for_evaluation(datasets, split), device_of(model)) as loader:
        metrics = Evaluator(loader, model).score(split)
    if lost := [name for name in attributes.lost(saved["attributes"]) if name in lost]:
        log.warning(f"{listed(lost)} had changed in training, and no state_dict() has kept that.")
    if not metrics:
        hint = " Try --split val." if datasets.has_validation else ""
        raise InputError(f"The {task.config.task} task has no {split} set.{hint}")
    return {name: value for name, value in metrics.items() if name.startswith(f"{split}/")}
