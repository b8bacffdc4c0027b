"""The training loop of every `SupervisedTask`: epochs, validation, logging and checkpoints.

The task's hooks are in task/supervised.py, and one step is in step.py. With several ranks, each
runs this same loop on its part of every batch, and only rank 0 writes files.
"""

import logging
import math
from dataclasses import replace

import torch

from engine.errors import Interrupted, Paused, RunError
from engine.process import stop
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import checkpoint, modes
from engine.training.assembly import assemble
from engine.training.data.seeding import reseed
from engine.training.devices import ranks
from engine.training.ema import MovingAverage
from engine.training.evaluation import require_metric
from engine.training.progress import Progress
from engine.training.run import TrainingRun, attach, position_in
from engine.training.saving import Saver

log = logging.getLogger(__name__)


class Trainer:
    """Trains a task's model, from the start or from where the run's last.pt left off."""

    def __init__(self, task: SupervisedHooks, run: TrainingRun) -> None:
        self.task, self.run, self.config, self.at = task, run, task.config, run.at
        saved = checkpoint.load_last(run.dir)
        if not saved:
            run.curves.rewind([], step=-1)  # of an attempt that reached no checkpoint
        with run.curves.muted(bool(saved)):  # what the task logs as it sets up is there already
            parts = assemble(task, run, saved or {})
        self.feed, _, self.model, self.stepper, self.evaluator = parts
        log.info(f"Data: {self.feed.datasets}.")
        self.feed.start(self.model)
        self.stepper.groups.log_sizes()
        self.ema = MovingAverage(self.model, self.config.train.ema, self.at.total_steps)
        self.saver = Saver(task, run, parts, self.ema)
        if saved:
            self.saver.resume(saved)
        with run.curves.muted():
            self.stepper.prepare(self.feed.example)
        self.saver.note_choices()

    def fit(self) -> dict[str, float]:
        """Train every remaining epoch, and return the best model's metrics."""
        train, at = self.config.train, self.at
        self.progress = Progress(at.step, at.total_steps, train.epochs)
        with self.feed.loader:
            # Inside `deferred`, a signal only sets a flag, which is looked at between steps.
            with stop.deferred(), self.progress:
                self._after_validation()  # if the last attempt was killed before it
                while at.epoch < train.epochs:
                    if train.patience and at.validations_since_best >= train.patience:
                        log.info(f"Stopped early: no new best in {train.patience} validations.")
                        break
                    if at.epoch >= (self.run.pause_after or math.inf) * train.eval_every_epochs:
                        ranks.barrier()  # rank 0 has saved
                        raise Paused(0)
                    try:
                        self._train_epoch()
                        self._end_epoch()
                    except Interrupted:
                        self.saver.save_last()
                        ranks.barrier()  # if another rank exited now, rank 0 would be killed
                        raise
            return self._test()

    def _train_epoch(self) -> None:
        """Take the epoch's remaining steps. Each has `train.accumulate` batches, usually one."""
        at, has_after_step = self.at, defines(self.task, "after_step")
        for batches, is_last in self.feed.steps(at.epoch, at.step):
            self.stepper.step(batches)
            at.step += 1
            if has_after_step:
                self._same_on_all_ranks("after_step")
                with torch.no_grad():
                    self.task.after_step(self.model)
            self.ema.update()

            self.progress.advance(at.step, at.epoch)
            if at.step % self.config.train.log_every_steps == 0 and not is_last:
                self._log(self._training_row())  # an epoch's last step is logged by `_end_epoch`
            # If any rank has had a signal, or finds a checkpoint due, all of them act on it.
            signum, is_due = ranks.all_reduce_max(stop.requested(), self.saver.is_due())
            if signum:
                raise Interrupted(signum)
            if is_due:
                self.saver.save_last()

    def _end_epoch(self) -> None:
        """Validate if it is time, log the epoch, and save."""
        train, at = self.config.train, self.at
        self.stepper.losses.read()  # ends the run here if a loss was not finite
        is_time = (at.epoch + 1) % train.eval_every_epochs == 0 or at.epoch + 1 == train.epochs
        scores = self._validate() if is_time and self.feed.datasets.has_validation else {}
        tested = _take_test_scores(scores)
        metrics = self.stepper.losses.take_epoch() | scores
        row = metrics | self._training_row() | self.feed.timings
        if not self.feed.datasets.has_validation or (is_time and self._is_new_best(scores)):
            at.best = {"epoch": at.epoch + 1, "step": at.step, "metrics": metrics}
            at.best_test = tested
        self._log(row)
        self.progress.report(at.step, at.epoch, row)

        at.epoch += 1
        at.pending_metrics = metrics if is_time and defines(self.task, "after_validation") else None
        if train.keep_every_epochs and at.epoch % train.keep_every_epochs == 0:
            self.saver.save_model(f"epoch-{at.epoch}.pt", metrics)
        self.saver.save_last()  # first: if we die in between, a resume can make best.pt from it
        self.saver.save_if_best()
        self._after_validation()

    def _validate(self) -> dict[str, float]:
        """Score the model. A signal raises here, so that a resume validates again."""
        if not self.at.best and not self.at.validations_since_best:
            self.saver.save_last()  # the first validation is where a new task's bugs show
        with self.ema.applied():
            return self.evaluator.score(self.feed.loader, "val")

    def _is_new_best(self, scores: dict[str, float]) -> bool:
        """Compare the scores with the best, and count for early stopping and plateaus."""
        select, at = self.config.select, self.at
        require_metric(select.metric, list(scores))
        score = scores[select.metric]
        is_better = select.improves(score, at.best.get("metrics", {}).get(select.metric))
        at.validations_since_best = 0 if is_better else at.validations_since_best + 1
        self.stepper.schedule.validated(score, at.validations_since_best)
        return is_better

    def _after_validation(self) -> None:
        """Call the hook once best.pt has the weights that were scored, and save what it changes."""
        if self.at.pending_metrics is not None:
            self.feed.resident.drop()  # the hook may change the data
            self._same_on_all_ranks("after_validation")
            with modes.inferring(self.model, self.evaluator.kept_in_eval):
                self.task.after_validation(self.model, dict(self.at.pending_metrics))
            self.at.pending_metrics = None
            self.saver.save_last()

    def _same_on_all_ranks(self, hook: str) -> None:
        """Give a hook the same buffers and random draws on every rank, so that they stay equal."""
        ranks.share(self.model.buffers())
        reseed(self.config.seed, hook, self.at.step, device=self.stepper.device.type)

    def _test(self) -> dict[str, float]:
        """Return the best epoch's metrics, with those of its weights on the test split."""
        if not self.at.best:
            metric = self.config.select.metric
            raise RunError(f"{metric} was never finite, so no model is the best.")
        if not ranks.gather((self.run.dir / "best.pt").exists())[0]:
            self._replace_lost_best()
        metrics: dict[str, float] = self.at.best["metrics"]
        if self.feed.datasets.has_validation:
            log.info(f"The best model is that of epoch {self.at.best['epoch']}.")
        else:
            log.info("There is no validation set, so best.pt is the last model.")
        if self.at.best_test:
            return metrics | self.at.best_test
        self.model.zero_grad()  # frees their memory
        ranks.barrier()  # rank 0 has finished writing
        self.model.load_state_dict((best := checkpoint.load(self.run.dir / "best.pt"))["model"])
        attach(self.task, replace(self.run, at=position_in(best)))  # as evaluate.py will have it
        return metrics | self.evaluator.score(self.feed.loader, "test")

    def _replace_lost_best(self) -> None:
        at, scores = self.at, self._validate() if self.feed.datasets.has_validation else {}
        self.run.note_inexact("The last model takes the place of the lost best.pt")
        at.best_test = _take_test_scores(scores)
        at.best = {"epoch": at.epoch, "step": at.step, "metrics": scores}
        self.saver.save_last()
        self.saver.save_if_best()

    def _training_row(self) -> dict[str, float]:
        recent = self.stepper.losses.take_mean("recent")
        return ({} if math.isnan(recent) else {"train/recent_loss": recent}) | self.stepper.curves()

    def _log(self, row: dict[str, float]) -> None:
        self.run.curves.append({"step": self.at.step, "epoch": self.at.epoch + 1} | row)


def _take_test_scores(scores: dict[str, float]) -> dict[str, float]:
    """Remove and return those that a task's own `score` gave early, so that they stay unseen."""
    return {name: scores.pop(name) for name in list(scores) if name.startswith("test/")}
