"""Evaluating: in full precision, with no graph, and each output moved to the CPU."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, Interrupted, did_you_mean
from engine.hardware import budget
from engine.process import stop
from engine.training import nested, ranks
from engine.training.batches import Batch, Reader, Ticket, evaluation_tickets
from engine.training.fingerprint import Fingerprint, fingerprint, refuse_other_data
from engine.training.loader import Loader
from engine.training.memory import Splitter
from engine.training.modes import inferring, start_training
from engine.training.seeding import reseed
from engine.training.task import defines
from engine.training.weighting import Weighting

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask

CPU = torch.device("cpu")


class Scorer:
    """A model's metrics over a whole split, whatever the batch size and the number of ranks."""

    def __init__(
        self,
        task: "SupervisedTask",
        model: nn.Module,
        kept_in_eval: Collection[nn.Module] | None = None,
        weighting: Weighting | None = None,
    ) -> None:
        self.task, self.model, self.kept_in_eval = task, model, kept_in_eval
        self.device, self.weighting = device_of(model), weighting or Weighting(task)
        self.splitter = Splitter("at a time in evaluation", splittable=task.splittable)

    def score(self, loader: Loader, split: str) -> dict[str, float]:
        """Empty if there is no such split."""
        if defines(self.task, "score"):
            return self._ask_task(split)
        if split not in loader.reader.splits:
            return {}
        shares = evaluation_tickets(self.task, loader.reader.size(split), split)
        own, sums = shares[ranks.rank()], Sums(self.task.config.task)
        ranks.share_buffers(self.model)
        with inferring(self.model, self.kept_in_eval):
            # All ranks must make the same number of all-reduce calls. Rank 0 has the most batches.
            for _, ticket, batch in itertools.zip_longest(shares[0], own, loader.load(own)):
                if signum := ranks.highest(stop.requested())[0]:
                    raise Interrupted(signum)
                if batch is not None:
                    self.weighting.warn_of_padding(batch)
                    self.measure(ticket, batch, sums)
            whole = Sums(self.task.config.task)
            for part in ranks.gather((sums.loss, sums.count, sums.values())):
                whole.add(*part)
        loss = whole.loss / whole.count if whole.count else math.nan
        metrics = {"loss": loss, **self.task.summarize(whole.values())}
        return {f"{split}/{name}": float(value) for name, value in metrics.items()}

    def _ask_task(self, split: str) -> dict[str, float]:
        """On the first rank. A signal need not wait for it, since it changes nothing."""
        metrics: Mapping[str, float] = {}
        if ranks.rank() == 0:
            reseed(self.task.config.seed, split, device=self.device.type)
            at_once = stop.deferred(deferring=False)
            evaluating = inferring(self.model, self.kept_in_eval)
            with evaluating, contextlib.suppress(Interrupted), at_once:
                stop.check()
                metrics = self.task.score(self.model, split)
        if signum := ranks.highest(stop.requested())[0]:
            raise Interrupted(signum)
        return ranks.gather({name: float(value) for name, value in metrics.items()})[0]

    def measure(self, ticket: Ticket, batch: Batch, sums: "Sums") -> None:
        """Add one batch to `sums`. The model must be in evaluation mode."""

        def forward(pieces: list[Batch]) -> list[Any]:
            # Each batch gets noise of its own, and the same in every validation. The first takes
            # the seed of a task's own `score`.
            first = [int(ticket.indices[0])] if ticket.indices[0] else []
            reseed(self.task.config.seed, ticket.split, *first, device=self.device.type)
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
    """What the batches of a split add up to: the loss, its count, and all that `measure` gave."""

    def __init__(self, task_name: str) -> None:
        self.task_name, self.loss, self.count = task_name, 0.0, 0.0
        self.chunks = defaultdict[str, list[Tensor]](list)

    def add(self, loss: float, count: float, measured: Mapping[str, Tensor]) -> None:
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
        return {name: torch.cat(chunks) for name, chunks in self.chunks.items()}


def require_metric(metric: str, known: Sequence[str]) -> None:
    if metric not in known:
        raise InputError(
            f"select.metric is {metric}, but the task reports {', '.join(known) or 'nothing'}."
            + did_you_mean(metric, known)
        )


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def rebuild(task: "SupervisedTask", weights: Mapping[str, Tensor], run_dir: Path) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        model = task.build_model()
    start_training(model)  # the mode that it was saved in, which matters to an adapter that merges
    load_weights(model, weights, run_dir)
    model.eval()
    return model


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], run_dir: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The model's code has changed since {run_dir} was trained. {error}"
        ) from None


def evaluate(
    task: "SupervisedTask", model: nn.Module, split: str, trained_on: Fingerprint
) -> dict[str, float]:
    info = task.info
    task.info = {}
    reader = Reader(task)
    refuse_other_data(fingerprint(reader), trained_on)
    task.info = info
    workers = task.config.loader.num_workers
    if workers == "auto":  # one pass does not repay a measurement
        spare = budget.cpu_cores() // ranks.count() - 1
        workers = 0 if split in reader.in_memory or not reader.can_fork else max(0, min(4, spare))
    with Loader(reader, workers, device_of(model)) as loader:
        metrics = Scorer(task, model).score(loader, split)
    if not metrics:
        raise InputError(f"The {task.config.task} task has no {split} set. Try --split val.")
    return {name: value for name, value in metrics.items() if name.startswith(f"{split}/")}
