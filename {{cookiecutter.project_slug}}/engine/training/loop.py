"""The training loop of every `SupervisedTask`."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from engine.errors import Interrupted, RunError
from engine.process import stop
from engine.run.folder import RunFolder
from engine.training import checkpoint, inference, ranks
from engine.training.batches import Batch, Reader, training_tickets
from engine.training.fingerprint import fingerprint, refuse_other_data
from engine.training.loader import Loader
from engine.training.losses import LossMeter, diverged
from engine.training.model import check_new_model, new_model
from engine.training.progress import Progress
from engine.training.schedule import RateSchedule
from engine.training.step import Stepper
from engine.training.task import Run
from engine.training.tuning import StepTime, WorkerTuner

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask

log = logging.getLogger(__name__)


@dataclass
class Position:
    """How far a run has come. The data order and all random state follow from it and the seed."""

    epoch: int = 0  # epochs that are finished, with their validation
    step: int = 0  # optimizer steps that are finished
    best: dict[str, Any] = field(default_factory=dict)  # best.pt's epoch, step and metrics
    validations_since_best: int = 0
    best_test: dict[str, float] = field(default_factory=dict)  # if its validation gave them too

    def has_passed(self, row: dict[str, Any]) -> bool:
        """Whether a logged row is behind us. An epoch's last row comes after its validation."""
        return bool(row["epoch"] <= self.epoch if "train/loss" in row else row["step"] <= self.step)


class Trainer:
    def __init__(self, task: "SupervisedTask", run: Run) -> None:
        self.task, self.run, self.config = task, run, task.config
        self.device = torch.device(run.device)
        self.reader = Reader(task)
        self.data = fingerprint(self.reader)
        saved = checkpoint.load_last(run.dir)
        if saved:
            refuse_other_data(self.data, saved["data"])
            task.info = saved["info"]
        self.model, kept_in_eval = new_model(self.reader, run.dir, saved)
        if not saved:
            check_new_model(self.reader, self.model, self.device, run.dir)
        self.stepper = Stepper(task, self.model, self.device, run._placement.strategy)
        self.scorer = inference.Scorer(task, self.model, kept_in_eval, self.stepper.weighting)
        if self.reader.source:
            self.reader.source.start(self.model)
            with contextlib.suppress(AttributeError):  # its state may begin with the first batch
                name = f"tasks/{self.config.task}: the BatchSource's state_dict()"
                checkpoint.check_storable(self.reader.source.state_dict(), name)
        batches = self.reader.batches_per_epoch()
        self.steps_per_epoch = math.ceil(batches / self.config.train.accumulate)
        self.schedule = RateSchedule(self.config, self.steps_per_epoch)
        self.at = Position()
        self.losses = LossMeter()
        self.saved_at = time.monotonic()
        self.resumed = saved is not None
        if saved:
            self.load_state_dict(saved)
        self.resolved: dict[str, Any] = {}
        self.micro_batch = saved["micro_batch"] if saved else None

    def fit(self) -> dict[str, float]:
        train, at = self.config.train, self.at
        log.info(f"Data: {self.reader}.")
        if self.run._metrics:
            self.run._metrics.rewind(keep=at.has_passed)
        if ranks.count() > 1:
            self.settle_ranks()
        self.stepper.wrap()
        with Loader(self.reader, 0, self.device) as loader:
            self.tuner = WorkerTuner(loader, self.run._placement, self.steps_per_epoch)
            self.record(num_workers=loader.workers)
            total_steps = train.epochs * self.steps_per_epoch
            with stop.deferred(), Progress(at.step, total_steps) as progress:
                while at.epoch < train.epochs:
                    if train.patience and at.validations_since_best >= train.patience:
                        log.info(f"Stopped early: no new best in {train.patience} validations.")
                        break
                    try:
                        timings = self.train_epoch(loader, progress)
                        self.end_epoch(loader, progress, timings)
                    except Interrupted:
                        self.save_last()
                        ranks.barrier()  # a rank that left now would have rank 0 cut short
                        raise
            return self.test(loader)

    def train_epoch(self, loader: Loader, progress: Progress) -> dict[str, float]:
        train, at = self.config.train, self.at
        source = self.rest_of_epoch(loader)
        label, last_step = self.label(), (at.epoch + 1) * self.steps_per_epoch
        started, waited = time.perf_counter(), 0.0
        while at.step < last_step:
            asked = time.perf_counter()
            batches = list(itertools.islice(source, train.accumulate))
            loaded = time.perf_counter()
            waited += loaded - asked

            loss, count = self.stepper.step(batches, at.step, self.schedule.rate(at.step))
            at.step += 1
            self.losses.add(at.step, loss, count)
            if self.tuner.is_measuring:
                loss.item()  # waits for the device
                self.tuner.add(StepTime(loaded - asked, time.perf_counter() - loaded))
                self.record(num_workers=loader.workers)

            progress.advance(at.step, label)
            if at.step % train.log_every_steps == 0 and at.step < last_step:
                self.log_row(self.training_row())
            signum, due = ranks.highest(stop.requested(), self.checkpoint_is_due())
            if signum:
                raise Interrupted(signum)
            if due:
                self.save_last()
        seconds = time.perf_counter() - started
        return {"time/epoch_seconds": seconds, "time/data_wait_share": waited / (seconds or 1)}

    def rest_of_epoch(self, loader: Loader) -> Iterator[Batch]:
        reader, epoch = self.reader, self.at.epoch
        done = (self.at.step - epoch * self.steps_per_epoch) * self.config.train.accumulate
        if reader.source:
            numbers = range(epoch * len(reader.source) + done, (epoch + 1) * len(reader.source))
            return (reader.from_source(number, self.device) for number in numbers)
        return loader.load(training_tickets(self.config, reader.size("train"), epoch)[done:])

    def end_epoch(self, loader: Loader, progress: Progress, timings: dict[str, float]) -> None:
        train, select, at = self.config.train, self.config.select, self.at
        self.losses.read()
        validating = (at.epoch + 1) % train.eval_every_epochs == 0 or at.epoch + 1 == train.epochs
        if validating and not at.best and not at.validations_since_best:
            self.save_last()  # the first validation is where a new task's bugs show
        # A signal during validation leaves from here, before anything has changed.
        scores = self.scorer.score(loader, "val") if validating else {}
        unseen = {name: scores.pop(name) for name in list(scores) if name.startswith("test/")}
        metrics = {"train/loss": self.losses.take_mean("epoch")} | scores
        row = metrics | self.training_row() | timings
        if validating:
            inference.require_metric(select.metric, list(scores))
            at.validations_since_best += 1
            if select.improves(
                scores[select.metric], at.best.get("metrics", {}).get(select.metric)
            ):
                at.best = {"epoch": at.epoch + 1, "step": at.step, "metrics": metrics}
                at.validations_since_best, at.best_test = 0, unseen
            self.schedule.validated(at.validations_since_best)
        self.log_row(row)
        progress.report(at.step, self.label(), row)
        at.epoch += 1
        self.save_last()  # first: if we die in between, a resume can make best.pt from it
        self.save_if_best()

    def test(self, loader: Loader) -> dict[str, float]:
        if not self.at.best:
            raise RunError(
                f"{self.config.select.metric} was never finite, so no model is the best."
            )
        metrics: dict[str, float] = self.at.best["metrics"]
        log.info(f"The best model is that of epoch {self.at.best['epoch']}.")
        if self.at.best_test:
            return metrics | self.at.best_test
        self.stepper.optimizer.zero_grad()
        ranks.barrier()  # rank 0 has finished writing
        self.model.load_state_dict(checkpoint.load(self.run.dir / "best.pt")["model"])
        return metrics | self.scorer.score(loader, "test")

    def settle_ranks(self) -> None:
        tickets = training_tickets(self.config, self.reader.size("train"), self.at.epoch)
        if (busy := max(ticket.total for ticket in tickets)) < ranks.count():
            log.warning(f"Only {busy} of {ranks.count()} ranks get work. See loader.batch_size.")
        largest = max(tickets, key=lambda ticket: len(ticket.indices))
        if self.task.splittable:
            self.stepper.settle_micro_batch(self.reader.without_trace(lambda: self.reader[largest]))

    # Logging

    def label(self) -> str:
        return f"epoch {self.at.epoch + 1}/{self.config.train.epochs}"

    def training_row(self) -> dict[str, float]:
        row = {
            "train/recent_loss": self.losses.take_mean("recent"),
            "train/lr": self.schedule.rate(self.at.step - 1),
        }
        return row | ({"train/l2": self.stepper.l2_penalty()} if self.config.optim.l2 else {})

    def log_row(self, row: dict[str, float]) -> None:
        if self.run._metrics:
            self.run._metrics.append({"step": self.at.step, "epoch": self.at.epoch + 1} | row)

    def record(self, **resolved: Any) -> None:
        """Tell run.json what an `auto` became."""
        before, self.micro_batch = self.micro_batch, self.stepper.splitter.limit
        resolved = self.resolved | resolved | {"micro_batch": self.micro_batch}
        if ranks.rank() == 0 and resolved != self.resolved:
            self.resolved, folder = resolved, RunFolder(self.run.dir)
            folder.update(resolved=folder.record()["resolved"] | resolved)
            if self.resumed and before != self.micro_batch:
                log.warning("The micro-batch has changed, so this resume is not exact.")
                folder.update(exact=False)

    # Checkpoints

    def checkpoint_is_due(self) -> bool:
        train = self.config.train
        if train.checkpoint_every_steps and self.at.step % train.checkpoint_every_steps == 0:
            return True
        return time.monotonic() - self.saved_at > (train.checkpoint_every_seconds or math.inf)

    def save_last(self) -> None:
        self.losses.read()
        if not all(p.isfinite().all() for p in self.stepper.parameters if p.requires_grad):
            raise diverged(f"The weights are not finite after step {self.at.step}")
        if self.micro_batch != self.stepper.splitter.limit:
            self.record()
        if self.run._metrics:
            self.run._metrics.sync()
            checkpoint.save(self.run.dir / "last.pt", self.state_dict())
        self.saved_at = time.monotonic()

    def save_if_best(self) -> None:
        if ranks.rank() == 0 and self.at.best.get("step") == self.at.step:
            checkpoint.save(self.run.dir / "best.pt", self.portable_model() | self.at.best)

    def portable_model(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "info": self.task.info, "data": self.data}

    def state_dict(self) -> dict[str, Any]:
        state = {"schedule": self.schedule.state_dict(), "losses": self.losses.state_dict()}
        if self.reader.source:
            state["source"] = self.reader.source.state_dict()
        return self.portable_model() | self.stepper.state_dict() | state | asdict(self.at)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.stepper.load_state_dict(saved)
        self.schedule.load_state_dict(saved["schedule"])
        self.losses.load_state_dict(saved["losses"])
        if self.reader.source:
            self.reader.source.load_state_dict(saved["source"])
        self.at = Position(**{name: saved[name] for name in asdict(self.at) if name in saved})
        log.info(f"Continuing after step {self.at.step}.")
        if self.at.best.get("step") == self.at.step:
            self.save_if_best()
        elif self.at.best and ranks.rank() == 0:
            checkpoint.load(self.run.dir / "best.pt")  # if it is damaged, say so before training
