"""The training loop of every `SupervisedTask`: epochs, validation, logging and checkpoints.

The task's hooks are in task/supervised.py, and one optimizer step is in step.py. With several
ranks, each runs this same loop on its part of every batch, and only rank 0 writes files.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from engine.errors import Interrupted, RunError
from engine.process import stop
from engine.storage.curves import Curves
from engine.task.base import Run
from engine.task.supervised import SupervisedHooks
from engine.training import assembly, checkpoint, evaluation, losses, progress, schedule
from engine.training.data.feeds import feed_for
from engine.training.devices import choosing, ranks
from engine.training.step import Stepper

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingRun(Run):
    """The `Run` that the runner gives every task. Its further fields are for this loop alone."""

    placement: choosing.Placement
    curves: Curves
    note_resolved: Callable[[dict[str, Any], bool], None]  # puts what `auto` became in run.json

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Add a point to the curves."""
        self.curves.append({"step": int(step)} | {k: float(v) for k, v in metrics.items()})


@dataclass
class Position:
    """This is how far a run has come. Its field names are keys of last.pt, so they must stay."""

    epoch: int = 0  # epochs that are finished, with their validation
    step: int = 0  # optimizer steps that are finished
    best: dict[str, Any] = field(default_factory=dict)  # best.pt's epoch, step and metrics
    validations_since_best: int = 0
    best_test: dict[str, float] = field(default_factory=dict)  # if its validation gave them too


class Trainer:
    """Trains a task's model, from the start or from where the run's last.pt left off."""

    def __init__(self, task: SupervisedHooks, run: TrainingRun) -> None:
        self.task, self.run, self.config = task, run, task.config
        saved = checkpoint.load_last(run.dir)
        parts = assembly.assemble(task, torch.device(run.device), saved or {}, run.dir)
        self.fingerprint, self.evaluator = parts.fingerprint, parts.evaluator
        self.model = parts.model
        self.stepper = Stepper(task, self.model, run.placement.strategy, self.evaluator.weighting)
        self.feed = feed_for(parts.datasets, self.model, run.placement)
        self.schedule = schedule.RateSchedule(self.config, self.feed.steps_per_epoch)
        self.at, self.losses, self.saved_at = Position(), losses.LossMeter(), time.monotonic()
        self.resumed_with = saved and {"micro_batch": saved["micro_batch"]}
        if saved:
            self._load_state_dict(saved)
        log.info(f"Data: {parts.datasets}.")

    def fit(self) -> dict[str, float]:
        """Train every remaining epoch, and return the best model's metrics."""
        train, at = self.config.train, self.at
        self.run.curves.rewind(keep=self._is_before_checkpoint)
        self.stepper.prepare(self.feed.example)
        self._note_resolved()
        with self.feed.loader:
            # Inside `deferred`, a signal only sets a flag, which is looked at between steps.
            total_steps = train.epochs * self.feed.steps_per_epoch
            with (
                stop.deferred(),
                progress.Progress(at.step, total_steps, train.epochs) as self.progress,
            ):
                while at.epoch < train.epochs:
                    if train.patience and at.validations_since_best >= train.patience:
                        log.info(f"Stopped early: no new best in {train.patience} validations.")
                        break
                    try:
                        self._train_epoch()
                        self._end_epoch()
                    except Interrupted:
                        self._save_last()
                        ranks.barrier()  # if another rank exited now, rank 0 would be killed
                        raise
            return self._test()

    def _train_epoch(self) -> None:
        """Take the epoch's remaining steps. Each has `train.accumulate` batches, usually one."""
        train, at = self.config.train, self.at
        for batches in self.feed.steps(at.epoch, at.step):
            loss, count = self.stepper.step(batches, at.step, self.schedule.rate(at.step))
            at.step += 1
            self.losses.add(at.step, loss, count)

            self.progress.advance(at.step, at.epoch)
            if at.step % train.log_every_steps == 0 and at.step % self.feed.steps_per_epoch:
                self._log(self._training_row())  # an epoch's last step is logged by `_end_epoch`
            # If any rank has had a signal, or finds a checkpoint due, all of them act on it.
            signum, is_due = ranks.all_reduce_max(stop.requested(), self._is_checkpoint_due())
            if signum:
                raise Interrupted(signum)
            if is_due:
                self._save_last()

    def _end_epoch(self) -> None:
        """Validate if it is time, log the epoch, and save."""
        train, at = self.config.train, self.at
        self.losses.read()  # ends the run here if a loss was not finite
        validating = (at.epoch + 1) % train.eval_every_epochs == 0 or at.epoch + 1 == train.epochs
        if validating and not at.best and not at.validations_since_best:
            self._save_last()  # the first validation is where a new task's bugs show
        # A signal during validation raises here, so that a resume validates again.
        scores = self.evaluator.score(self.feed.loader, "val") if validating else {}
        tested = {name: scores.pop(name) for name in list(scores) if name.startswith("test/")}
        metrics = {"train/loss": self.losses.take_mean("epoch")} | scores
        row = metrics | self._training_row() | self.feed.timings
        if validating:
            select, best = self.config.select, at.best.get("metrics", {})
            evaluation.require_metric(select.metric, list(scores))
            at.validations_since_best += 1
            if select.improves(scores[select.metric], best.get(select.metric)):
                at.best = {"epoch": at.epoch + 1, "step": at.step, "metrics": metrics}
                at.validations_since_best, at.best_test = 0, tested
            self.schedule.validated(at.validations_since_best)
        self._log(row)
        self.progress.report(at.step, at.epoch, row)
        at.epoch += 1
        self._save_last()  # first: if we die in between, a resume can make best.pt from it
        self._save_if_best()

    def _test(self) -> dict[str, float]:
        """Return the best epoch's metrics, with those of its weights on the test split."""
        if not self.at.best:
            metric = self.config.select.metric
            raise RunError(f"{metric} was never finite, so no model is the best.")
        metrics: dict[str, float] = self.at.best["metrics"]
        log.info(f"The best model is that of epoch {self.at.best['epoch']}.")
        if self.at.best_test:
            return metrics | self.at.best_test
        self.stepper.optimizer.zero_grad()  # frees their memory
        ranks.barrier()  # rank 0 has finished writing
        self.model.load_state_dict(checkpoint.load(self.run.dir / "best.pt")["model"])
        return metrics | self.evaluator.score(self.feed.loader, "test")

    # Logging

    def _training_row(self) -> dict[str, float]:
        row = {"train/recent_loss": self.losses.take_mean("recent")}
        row["train/lr"] = self.schedule.rate(self.at.step - 1)
        return row | ({"train/l2": self.stepper.l2_penalty()} if self.config.optim.l2 else {})

    def _log(self, row: dict[str, float]) -> None:
        self.run.curves.append({"step": self.at.step, "epoch": self.at.epoch + 1} | row)

    def _is_before_checkpoint(self, row: dict[str, Any]) -> bool:
        """Tell whether last.pt covers a row. An epoch's row (train/loss) needs a whole epoch."""
        unit = "epoch" if "train/loss" in row else "step"
        return bool(row[unit] <= getattr(self.at, unit))

    def _note_resolved(self) -> None:
        """Record the workers and the piece size. A resume with another piece size is not exact."""
        micro_batch = {"micro_batch": self.stepper.splitter.limit}
        is_exact = self.resumed_with in (None, micro_batch)
        self.run.note_resolved({"num_workers": self.feed.loader.workers} | micro_batch, is_exact)

    # Checkpoints

    def _is_checkpoint_due(self) -> bool:
        train = self.config.train
        if train.checkpoint_every_steps and self.at.step % train.checkpoint_every_steps == 0:
            return True
        return time.monotonic() - self.saved_at > (train.checkpoint_every_seconds or math.inf)

    def _save_last(self) -> None:
        self.losses.read()
        if not all(p.isfinite().all() for p in self.model.parameters() if p.requires_grad):
            raise losses.diverged(f"The weights are not finite after step {self.at.step}")
        self._note_resolved()
        if ranks.rank() == 0:
            self.run.curves.sync()
            state = self.stepper.state_dict() | self.feed.state_dict() | asdict(self.at)
            state["schedule"] = {"reductions": self.schedule.reductions}
            state["losses"] = self.losses.sums
            checkpoint.save(self.run.dir / "last.pt", self._model_state() | state)
        self.saved_at = time.monotonic()

    def _save_if_best(self) -> None:
        if ranks.rank() == 0 and self.at.best.get("step") == self.at.step:
            checkpoint.save(self.run.dir / "best.pt", self._model_state() | self.at.best)

    def _model_state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "info": self.task.info, "data": self.fingerprint}

    def _load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restore all but the weights, which `assemble` has loaded."""
        self.stepper.load_state_dict(saved)
        self.feed.load_state_dict(saved)
        self.schedule.reductions = saved["schedule"]["reductions"]
        self.losses.sums = saved["losses"]
        self.at = Position(**{name: saved[name] for name in asdict(self.at) if name in saved})
        log.info(f"Continuing after step {self.at.step}.")
        if self.at.best.get("step") == self.at.step:
            self._save_if_best()
        elif self.at.best and ranks.rank() == 0:
            checkpoint.load(self.run.dir / "best.pt")  # if it is damaged, say so before training
