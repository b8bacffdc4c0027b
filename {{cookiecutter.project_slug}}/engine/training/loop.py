"""The training loop of every `SupervisedTask`: epochs, validation, logging and checkpoints.

The task's hooks are in task/supervised.py, and one step is in step.py. With several ranks, each
runs this same loop on its part of every batch, and only rank 0 writes files.
"""

import logging
import shlex

import torch

from engine.errors import Interrupted, Paused, RetryWithLessMemory, RunError
from engine.process import stop
from engine.storage.curves import curve_of, read_rows
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import checks
from engine.training.branching import Branch
from engine.training.checkpoints import checkpoint, init_from, migrations
from engine.training.data import fingerprint
from engine.training.data.batch import Batch
from engine.training.data.datasets import Datasets
from engine.training.data.feeds import IndexedFeed, SourceFeed
from engine.training.data.seeding import reseed
from engine.training.data.stream_feed import StreamFeed
from engine.training.devices import ranks
from engine.training.evaluation import Evaluator, require_metric
from engine.training.losses import Diverged
from engine.training.model import inferring, new_model
from engine.training.optim.ema import MovingAverage
from engine.training.progress_bar import ProgressBar
from engine.training.run import TrainingRun
from engine.training.saving import Saver
from engine.training.step import Stepper

log = logging.getLogger(__name__)


class Trainer:
    """Trains a task's model, from the start or from where the run's last.pt left off."""

    def __init__(
        self, task: SupervisedHooks, run: TrainingRun, stepper_type: type[Stepper] = Stepper
    ) -> None:
        """doctor.py gives a `stepper_type` that also looks into the steps."""
        self.task, self.run, self.config, self.progress = task, run, task.config, run.progress
        task.run, self.saved = run, checkpoint.load_last(run.dir)
        checks.check_hooks(task, run.placement.strategy)
        self.has_after_step = defines(task, "after_step")
        is_branching = self.config.train.branch_from and not self.saved
        self.branch = Branch(self.config, run) if is_branching else None
        if not self.saved:
            run.curves.clear()  # An earlier attempt may have logged rows before it was killed.
        # What the task logs as it sets up is there already, or in the parent's curves.
        with run.curves.muted(bool(self.saved or self.branch)):
            self._load_data()
            self._set_up(stepper_type)

    def _load_data(self) -> None:
        """Load and recognise the data, and find the saved state's place in it."""
        self.datasets = datasets = Datasets(self.task)
        self.fingerprint = fingerprint.recognise(datasets, {})
        if self.run.on_data:
            self.run.on_data(self.fingerprint)
        if self.branch:
            self.saved = self.branch.state_for(datasets, self.fingerprint)
        elif self.saved:
            fingerprint.refuse_other_data(self.fingerprint, self.saved["data"])
            batches, accumulate = datasets.batches_in_a_pass(), self.config.train.accumulate
            self.saved = migrations.of_last(self.saved, self.run.dir, batches, accumulate)
        if self.saved:
            self.task.info = self.saved["info"]

    def _set_up(self, stepper_type: type[Stepper]) -> None:
        """Build the model and all that goes around it."""
        task, run, datasets, saved = self.task, self.run, self.datasets, self.saved
        checks.check_task(datasets)
        if not saved and self.config.train.init_from:
            run.pin_init_from(init_from.checksum(self.config.train.init_from))
        trained_in = self.branch.source if self.branch else run.dir
        self.model, kept_in_eval, self.checksums = new_model(datasets, saved, trained_in)

        kind = StreamFeed if "train" in datasets.streams else IndexedFeed
        self.feed = feed = (SourceFeed if datasets.source else kind)(datasets, run, saved)
        steps = feed.steps_per_epoch
        if self.branch:
            saved["step_offset"] = self.branch.step_offset(saved, steps)
        offset = self.progress.step_offset = saved.get("step_offset", 0)
        self.progress.total_steps = steps and steps * self.config.train.epochs + offset
        # Most trials that can pause never go on, and their sweep has checked the task already.
        if (self.branch or not saved) and not (run.rungs and ranks.world_size() == 1):
            checks.check_new_model(datasets, self.model, run)

        self.stepper = stepper_type(task, self.model, run, steps, feed.gpu_cache, datasets)
        if self.stepper.schedule.has_plateau():
            checks.require_validation(datasets, "ReduceLROnPlateau")
        self.ema = MovingAverage(self.model, self.config.train)
        self.evaluator = Evaluator(
            feed.loader, self.model, self.stepper.weighting, kept_in_eval, self.stepper.parallel
        )

    def start(self) -> None:
        """Get ready for the next step."""
        log.info(f"Data: {self.datasets}.")
        self.feed.start(self.model)
        self.stepper.groups.log_sizes()
        for table in self.feed.gpu_cache.tables.values():  # Its batches will be out of sight.
            self.stepper.weighting.warn_of_uncounted_padding(Batch.whole(*table.tensors))
        self.saver = Saver(self.stepper, self.feed, self.ema, self.fingerprint, self.checksums)
        if self.branch:
            self.saver.branch(self.saved, self.branch)
        else:
            self.saver.resume(self.saved)
        self.saved = {}  # This lets go of the file.
        if self.branch:
            self.branch.release()
        progress = self.progress
        self.bar = ProgressBar(progress.step, progress.total_steps, self.config.train.epochs)

    def fit(self) -> dict[str, float]:
        """Train every remaining epoch, and return the best model's metrics."""
        self.start()
        with self.feed.loader, checks.refusing_broadcasts():
            # Inside `deferred`, a signal only sets a flag, which is looked at between steps.
            with stop.deferred(), self.bar:
                try:
                    if self.config.train.epochs:
                        self.train()
                    else:
                        self._score_as_built()
                except Paused:
                    raise
                except Interrupted:
                    self.saver.save()
                    self._wait_for_files()
                    raise
                except Diverged as error:
                    command = shlex.join(["python", "doctor.py", str(self.run.path)])
                    raise Diverged(f"{error} {Diverged.ADVICE.format(command)}") from None
                except RetryWithLessMemory:
                    self.saver.attributes.reset()  # Those of a class outlive this attempt.
                    raise
                finally:
                    self.saver.wait()
            return self._test()

    def train(self) -> None:
        """Train and validate until the last epoch, an early stop or a pause."""
        train, progress = self.config.train, self.progress
        self._after_validation()  # The last attempt may have been killed before it.
        while progress.epoch < train.epochs:
            if train.patience and progress.validations_since_best >= train.patience:
                log.info(f"Stopped early: no new best in {train.patience} validations.")
                break
            if self._is_to_pause():
                self._wait_for_files()
                raise Paused(0)
            self._train_epoch()
            self._end_epoch()

    def _is_to_pause(self) -> bool:
        """Tell whether a sweep's trial is at a rung, and not good enough to go straight on."""
        select, every = self.config.select, self.config.train.eval_every_epochs
        validations = self.progress.epoch // every - self.progress.first_epoch // every
        if validations not in self.run.rungs:
            return False
        bar = self.run.rungs[validations]
        scores = curve_of(read_rows(self.run.dir), select.metric).values()
        goes_on = bar is not None and any(select.improves(score, bar) for score in scores)
        return not ranks.gather(goes_on)[0]  # Only rank 0 is sure to see its last row.

    def _wait_for_files(self) -> None:
        """Have all ranks wait for rank 0's checkpoints. If one exited, rank 0 would be killed."""
        self.saver.wait()
        ranks.barrier()

    def _train_epoch(self) -> None:
        """Take the epoch's remaining steps. Each has `train.accumulate` batches, usually one."""
        progress = self.progress
        self.ema.add_thawed()
        for batches, is_last in self.feed.steps(progress.epoch, progress.step):
            is_logged = (progress.step + 1) % self.config.train.log_every_steps == 0
            # The gradient's norm is computed only for a step that is logged, or that may be.
            self.take_step(batches, is_logged or is_last or not self.feed.knows_its_end)
            if not self.feed.steps_taken:
                self.saver.after_first_step()
            if is_last or not self.feed.steps_taken:
                checks.refuse_weights_outside(self.task, self.model)

            self.bar.advance(progress.step, progress.epoch)
            if is_logged and not is_last:
                self._log(self._training_row())  # `_end_epoch` logs an epoch's last step.
            # If any rank has had a signal, or finds a checkpoint due, all of them act on it.
            signum, is_due = ranks.all_reduce_max(stop.requested(), self.saver.is_due())
            if signum:
                raise Interrupted(signum)
            if is_due:
                self.saver.save()

    def take_step(self, batches: list[Batch], logs_norm: bool = False) -> None:
        """Learn from one step's batches, and let the task and the average follow."""
        with self.feed.loader.during_step():
            self.stepper.step(batches, logs_norm)
            self.progress.step += 1
            if self.has_after_step:
                self._same_on_all_ranks("after_step")
                with torch.no_grad():
                    self.stepper.parallel.call_hook(self.task.after_step, self.model)
        self.ema.update(self.progress.step)

    def _end_epoch(self) -> None:
        """Validate if it is time, log the epoch, and save."""
        train, progress = self.config.train, self.progress
        self.stepper.losses.read()  # This ends the run if a loss was not finite.
        self.stepper.set_training(False)
        number = progress.epoch + 1
        is_time = number % train.eval_every_epochs == 0 or number == train.epochs
        scores = self._validate() if is_time and self.datasets.has_validation else {}
        tested = _take_test_scores(scores)
        recent = self._training_row()
        metrics = self.stepper.losses.take_epoch() | scores
        row = metrics | recent | self.feed.timings
        if not self.datasets.has_validation or (is_time and self._is_new_best(scores)):
            progress.best = {"epoch": number, "step": progress.step, "metrics": metrics}
            progress.best_test = tested
        self.stepper.schedule.epoch_ended(number, scores.get(self.config.select.metric))
        self._log(row)
        self.bar.report(progress.step, progress.epoch, row)

        progress.epoch = number
        if is_time and defines(self.task, "after_validation"):
            progress.pending_metrics = metrics
        files = ["best.pt"] if progress.best.get("epoch") == number else []
        if train.keep_every_epochs and number % train.keep_every_epochs == 0:
            files.append(f"epoch-{number}.pt")
        if train.keep_state_every_epochs and number % train.keep_state_every_epochs == 0:
            files.append(f"state-{number}.pt")
        self.saver.save(files, metrics)
        self._after_validation()

    def _validate(self) -> dict[str, float]:
        """Score the model. A signal raises here, so that a resume validates again."""
        # The first validation is where a new task's bugs show, and they must not cost the epoch.
        # A large model is saved only if one does, where there are no other ranks to agree with.
        is_first = not self.progress.best and not self.progress.validations_since_best
        saves_on_failure = self.saver.is_large and ranks.world_size() == 1
        if is_first and not saves_on_failure:
            self.saver.save()
        try:
            with self.ema.applied():
                return self.evaluator.score("val")
        except Exception:
            if saves_on_failure:
                self.saver.save()
            raise

    def _score_as_built(self) -> None:
        """Make the untrained model the best, for `train.epochs: 0`."""
        scores = self.evaluator.score("val")
        self.progress.best_test = _take_test_scores(scores)
        self.progress.best = {"epoch": 0, "step": 0, "metrics": scores}
        if self.datasets.has_validation:
            require_metric(self.config.select.metric, list(scores))
            self.run.curves.append({"step": 0, "epoch": 0} | scores)
        self.saver.save(["best.pt"], scores)

    def _is_new_best(self, scores: dict[str, float]) -> bool:
        """Compare the scores with the best, and count for early stopping and plateaus."""
        select, progress = self.config.select, self.progress
        require_metric(select.metric, list(scores))
        score = scores[select.metric]
        is_better = select.improves(score, progress.best.get("metrics", {}).get(select.metric))
        is_record = is_better and select.improves(score, progress.parents_score)
        progress.validations_since_best = 0 if is_record else progress.validations_since_best + 1
        self.stepper.schedule.validated(score, progress.validations_since_best)
        return is_better

    def _after_validation(self) -> None:
        """Call the hook once best.pt has the weights that were scored, and save what it changes."""
        if self.progress.pending_metrics is None:
            return
        self._wait_for_files()
        self._same_on_all_ranks("after_validation")
        with self.feed.loader.during_hook(), inferring(self.model, self.evaluator.kept_in_eval):
            metrics = dict(self.progress.pending_metrics)
            self.stepper.parallel.call_hook(self.task.after_validation, self.model, metrics)
        self.progress.pending_metrics = None
        self.saver.save()

    def _same_on_all_ranks(self, hook: str) -> None:
        """Give a hook the same buffers and random draws on every rank, so that they stay equal."""
        ranks.broadcast(self.model.buffers())
        reseed(self.config.seed, hook, self.progress.step, device=self.stepper.device.type)

    def _test(self) -> dict[str, float]:
        """Return the best epoch's metrics, with those of its weights on the test split."""
        progress = self.progress
        if not progress.best:
            metric = self.config.select.metric
            raise RunError(f"{metric} was never finite, so no model is the best.")
        self.model.zero_grad()  # This frees their memory.
        if ranks.world_size() == 1 and not (self.run.dir / checks.SUMMARY).exists():
            checks.check_new_model(self.datasets, self.model, self.run)  # A trial has put it off.
        with self.saver.best_model():
            if self.datasets.has_validation:
                epoch = progress.best["epoch"]
                whose = ", from before the branch" if 0 < epoch <= progress.first_epoch else ""
                log.info(f"The best model is that of epoch {epoch}{whose}.")
            else:
                log.info("There is no validation set, so best.pt is the last model.")
            metrics: dict[str, float] = progress.best["metrics"]
            return metrics | self.evaluator.score("test", progress.best_test)

    def _training_row(self) -> dict[str, float]:
        return self.stepper.losses.take_recent() | self.stepper.curves()

    def _log(self, row: dict[str, float]) -> None:
        self.run.curves.append({"step": self.progress.step, "epoch": self.progress.epoch + 1} | row)


def _take_test_scores(scores: dict[str, float]) -> dict[str, float]:
    """Remove and return those that a task's own `score` gave early, so that they stay unseen."""
    return {name: scores.pop(name) for name in list(scores) if name.startswith("test/")}
