"""What goes into a run's checkpoints, and how the run continues from last.pt."""

import logging
import math
import time
from dataclasses import asdict
from typing import Any

from engine.errors import listed
from engine.storage import files
from engine.storage.curves import read_rows
from engine.task.base import defines
from engine.training.checkpoints import checkpoint
from engine.training.checkpoints.attributes import Attributes
from engine.training.data.feeds import Feed
from engine.training.data.fingerprint import Fingerprint
from engine.training.devices import ranks
from engine.training.losses import diverged, is_finite
from engine.training.model import in_eval, restore_modes
from engine.training.optim.ema import MovingAverage
from engine.training.step import Stepper

log = logging.getLogger(__name__)


class Saver:
    """Writes the checkpoints. All ranks call its methods together, and rank 0 writes."""

    def __init__(
        self, stepper: Stepper, feed: Feed, ema: MovingAverage, fingerprint: Fingerprint
    ) -> None:
        self.stepper, self.feed, self.ema, self.fingerprint = stepper, feed, ema, fingerprint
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
            state |= {"task": self.task.state_dict()} if self.has_state else {}
            checkpoint.save(self.run.dir / "last.pt", state)
        self.saved_at = time.monotonic()

    def save_if_best(self) -> None:
        """Write best.pt if the model is that of the best epoch."""
        best, progress = self.progress.best, self.progress
        if (best.get("step"), best.get("epoch")) == (progress.step, progress.epoch):
            self.save_model("best.pt", best["metrics"])

    def save_model(self, name: str, metrics: dict[str, float]) -> None:
        """Write the model as it is validated, which with `train.ema` is the average."""
        with self.ema.applied():
            state = self._model_state() | {"metrics": metrics}
            state |= {key: getattr(self.progress, key) for key in ("epoch", "step", "total_steps")}
            if ranks.rank() == 0:
                checkpoint.save(self.run.dir / name, state)

    def _model_state(self) -> dict[str, Any]:
        weights = self.stepper.parallel.state_dict()
        return {"model": weights, "info": self.task.info, "data": self.fingerprint}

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
            self.attributes.load_state_dict(attributes)
            if self.has_state and "task" in saved:
                self.task.load_state_dict(saved["task"])

        if lost := max(ranks.gather(self.attributes.lost(attributes))):
            run.note_inexact(f"{listed(lost)} had changed, and no state_dict() has kept that")
        if self.stepper.micro_batch_size() != saved["micro_batch"]:
            run.note_inexact("The micro-batch has changed")
        if progress.uses_total_steps and progress.total_steps != saved["total_steps"]:
            run.note_inexact("The task went by total_steps, which has changed")

    def _repair_folder(self, curve_rows: int) -> None:
        """Finish a best.pt that a kill has cut off, and drop the curves that are past last.pt."""
        progress = self.progress
        has_hook_run = defines(self.task, "after_validation") and progress.pending_metrics is None
        if progress.best.get("step") == progress.step and not has_hook_run:
            self.save_if_best()
        elif progress.best and ranks.rank() == 0 and self.feed.datasets.has_validation:
            self._set_aside_damaged_best()
        self.run.curves.rewind(read_rows(self.run.dir)[:curve_rows], progress.step)

    def _set_aside_damaged_best(self) -> None:
        """Training needs only last.pt, and a later epoch may well be the best."""
        best = self.run.dir / "best.pt"
        try:
            if best.exists():
                checkpoint.load(best)
                return
        except checkpoint.Damaged:
            with files.writing(best):
                best.replace(best.with_suffix(".pt.damaged"))
        log.warning(
            f"best.pt is damaged or missing, so epoch {self.progress.best['epoch']}'s model is "
            "lost. Unless a later one is better, the last model will take its place."
        )
