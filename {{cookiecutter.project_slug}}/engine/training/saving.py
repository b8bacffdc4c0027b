"""What goes into a run's checkpoints, and how the run continues from last.pt."""

import contextlib
import copy
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from engine.errors import listed
from engine.storage import files
from engine.storage.curves import read_rows
from engine.task.base import defines
from engine.training.checkpoints import checkpoint
from engine.training.checkpoints.attributes import Attributes, restore_task
from engine.training.data import fingerprint
from engine.training.data.feeds import Feed
from engine.training.data.fingerprint import Fingerprint
from engine.training.devices import ranks
from engine.training.losses import diverged, is_finite
from engine.training.model import in_eval, restore_modes
from engine.training.optim.ema import MovingAverage
from engine.training.run import progress_in
from engine.training.step import Stepper

log = logging.getLogger(__name__)


class Saver:
    """Writes the checkpoints. All ranks call its methods together, and rank 0 writes."""

    def __init__(self, stepper: Stepper, feed: Feed, ema: MovingAverage, data: Fingerprint) -> None:
        self.stepper, self.feed, self.ema, self.fingerprint = stepper, feed, ema, data
        self.task, self.model, self.run = stepper.task, stepper.model, stepper.run
        self.progress, self.saved_at = self.run.progress, time.monotonic()
        self.attributes = Attributes(self.task, self.model, feed.datasets.parts)
        self.requires_grad_as_built = self._requires_grad()
        self.has_state = defines(self.task, "state_dict")
        place = f"tasks/{self.task.config.task}: state_dict()"
        checkpoint.portable(self.task.state_dict(), place, is_state=True)

    def is_due(self) -> bool:
        """Tell whether last.pt is to be written within the epoch."""
        train = self.task.config.train
        if train.checkpoint_every_steps and self.progress.step % train.checkpoint_every_steps == 0:
            return True
        return time.monotonic() - self.saved_at > (train.checkpoint_every_seconds or math.inf)

    def save_last(self) -> None:
        """Write all that a resume needs, unless training has diverged."""
        self.stepper.losses.read()
        if not all(is_finite(p) for p in self.model.parameters() if p.requires_grad):
            raise diverged(f"The weights are not finite after step {self.progress.step}")
        self._note_choices()
        state = self.feed.state_dict() | self._model_state() | self.stepper.state_dict()
        own = self.attributes.state_dict(self.feed.datasets.changed_by_hooks)
        first, *others = ranks.gather(checkpoint.portable(own, "last.pt: attributes"))
        if ranks.rank() == 0:
            self.run.curves.sync()
            state |= asdict(self.progress) | {"curve_rows": self.run.curves.rows}
            state |= {"attributes": first, "attributes_of_other_ranks": others}
            thawed_or_frozen = self._requires_grad().items() - self.requires_grad_as_built.items()
            state |= {"requires_grad": dict(thawed_or_frozen), "in_eval": in_eval(self.model)}
            state |= {"ema": self.ema.average} if self.ema.decay else {}
            state["is_best_model"] = self._is_as_scored_best() and not self.ema.decay
            checkpoint.save(self.run.dir / "last.pt", state)
        self.saved_at = time.monotonic()

    def _is_as_scored_best(self) -> bool:
        """Tell whether nothing has changed since the best epoch's validation."""
        best, progress = self.progress.best, self.progress
        has_hook_run = defines(self.task, "after_validation") and progress.pending_metrics is None
        is_best = (best.get("step"), best.get("epoch")) == (progress.step, progress.epoch)
        return is_best and not has_hook_run

    def save_if_best(self) -> None:
        """Write best.pt if the model is that of the best epoch."""
        best, progress = self.progress.best, self.progress
        if (best.get("step"), best.get("epoch")) == (progress.step, progress.epoch):
            self.save_model("best.pt", best["metrics"])

    def save_model(self, name: str, metrics: dict[str, float]) -> None:
        """Write the model and the task's state as they are validated, so with any average."""
        with self.ema.applied():
            state = self._model_state() | {"attributes": self.attributes.state_dict()}
            state |= {key: getattr(self.progress, key) for key in ("epoch", "step", "total_steps")}
            if ranks.rank() == 0:
                checkpoint.save(self.run.dir / name, state | {"metrics": metrics})

    def _model_state(self) -> dict[str, Any]:
        state = {"model": self.stepper.parallel.state_dict(), "info": self.task.info}
        state |= {"task": self.task.state_dict()} if self.has_state else {}
        return state | {"data": self.fingerprint}

    @contextlib.contextmanager
    def best_model(self) -> Iterator[None]:
        """Load best.pt, and give the task the state that it was scored with during the block."""
        ranks.barrier()  # Rank 0 has finished writing.
        best = checkpoint.load_best(self.run.dir)
        last = {"attributes": self.attributes.state_dict(), "task": self.task.state_dict()}
        last = copy.deepcopy(last)
        self.stepper.parallel.load_state_dict(best["model"])
        with self.feed.loader.during_hook():
            restore_task(self.task, self.attributes, best)
        self.task.run = replace(self.run, progress=progress_in(best))  # as in evaluate.py
        versions = self.attributes.versions()
        yield
        # The task's own `fit` may go on, and expects to find what the run and the test have left.
        tested = {k for k, now in self.attributes.versions().items() if now != versions.get(k)}
        if self.has_state:
            self.task.load_state_dict(last["task"])
        self.attributes.load_state_dict(last["attributes"], but=tested)

    def _requires_grad(self) -> dict[str, bool]:
        return {name: p.requires_grad for name, p in self.model.named_parameters()}

    def _note_choices(self) -> None:
        """Record in run.json the workers, the micro-batch and what best.pt is."""
        best_is = "the best" if self.feed.datasets.has_validation else "the last"
        micro_batch = self.stepper.micro_batch_size()
        self.run.note_resolved(**self.feed.choices(), micro_batch=micro_batch, best_pt=best_is)

    def resume(self, saved: dict[str, Any]) -> None:
        """Go on from last.pt, if there is one, and from an attempt that ran out of memory."""
        if saved:
            self._load(saved)
            log.info(f"Continuing after step {self.progress.step}.")
            self._repair_folder(saved["curve_rows"])
        self.stepper.micro_batches.follow_last_attempt(self.run.dir)
        self._note_choices()

    def _load(self, saved: dict[str, Any]) -> None:
        """Restore all but the weights and the place in the data, which the set-up has taken."""
        progress, run = self.progress, self.run
        vars(progress).update({k: saved[k] for k in asdict(progress) if k != "total_steps"})
        self.stepper.load_state_dict(saved)
        self.feed.load_state_dict(saved)
        self.ema.load(saved.get("ema", {}))
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(saved["requires_grad"].get(name, parameter.requires_grad))
        if saved["in_eval"] is not None:
            restore_modes(self.model, set(saved["in_eval"]))

        by_rank = [saved["attributes"], *saved["attributes_of_other_ranks"]]
        attributes = by_rank[ranks.rank() if len(by_rank) == ranks.world_size() else 0]
        with self.feed.loader.during_hook():
            restore_task(self.task, self.attributes, saved | {"attributes": attributes})

        if lost := max(ranks.gather(self.attributes.lost(attributes))):
            run.note_inexact(f"{listed(lost)} had changed, and no state_dict() has kept that")
        if self.stepper.micro_batch_size() != saved["micro_batch"]:
            run.note_inexact("The micro-batch has changed")
        if fingerprint.has_other_times(self.fingerprint, saved["data"]):
            run.note_inexact("The data's files have the same sizes, but all have other times")
        if progress.uses_total_steps and progress.total_steps != saved["total_steps"]:
            run.note_inexact("The task went by total_steps, which has changed")

    def _repair_folder(self, curve_rows: int) -> None:
        """Make a best.pt that is lost or cut off again, and drop the curves past last.pt."""
        if self._is_as_scored_best():
            self.save_if_best()
        elif self.progress.best and ranks.rank() == 0:
            self._repair_best()
        self.run.curves.rewind(read_rows(self.run.dir)[:curve_rows], self.progress.step)

    def _repair_best(self) -> None:
        path, epoch = self.run.dir / "best.pt", self.progress.best["epoch"]
        with contextlib.suppress(checkpoint.Damaged):
            if path.exists() and checkpoint.load(path)["epoch"] == epoch:
                return
        if path.exists():
            with files.writing(path):
                path.replace(path.with_suffix(".pt.damaged"))
        try:
            checkpoint.save(path, checkpoint.load_best(self.run.dir))
        except checkpoint.Damaged:  # Training needs only last.pt.
            log.warning(
                f"best.pt is damaged or missing, so epoch {epoch}'s model is lost. Unless a later "
                "one is better, the run will fail at its end."
            )
