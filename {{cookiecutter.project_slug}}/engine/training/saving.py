"""What goes into a run's checkpoints, and how the run continues from last.pt."""

import logging
import math
import time
from dataclasses import asdict
from typing import Any

from engine.storage import files
from engine.storage.curves import read_rows
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training import checkpoint, modes
from engine.training.assembly import Parts
from engine.training.devices import ranks
from engine.training.ema import MovingAverage
from engine.training.losses import diverged, is_finite
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)


class Saver:
    """Writes the checkpoints. All ranks call its methods together, and rank 0 writes."""

    def __init__(
        self, task: SupervisedHooks, run: TrainingRun, parts: Parts, ema: MovingAverage
    ) -> None:
        self.task, self.run, self.at, self.ema = task, run, run.at, ema
        self.feed, self.fingerprint, self.model, self.stepper, _ = parts
        self.saved_at = time.monotonic()
        self.resumed_with: dict[str, Any] | None = None  # the piece size, until it changes
        self.has_state = defines(task, "state_dict")
        if self.has_state:
            checkpoint.portable(task.state_dict(), f"tasks/{task.config.task}: state_dict()", True)

    def is_due(self) -> bool:
        """Tell whether last.pt is to be written within the epoch."""
        train = self.task.config.train
        if train.checkpoint_every_steps and self.at.step % train.checkpoint_every_steps == 0:
            return True
        return time.monotonic() - self.saved_at > (train.checkpoint_every_seconds or math.inf)

    def save_last(self) -> None:
        """Write all that a resume needs, unless training has diverged."""
        self.stepper.losses.read()
        if not all(is_finite(p) for p in self.model.parameters() if p.requires_grad):
            raise diverged(f"The weights are not finite after step {self.at.step}")
        self.note_choices()
        state = self.feed.state_dict()  # a stream gathers it from all ranks
        if ranks.rank() == 0:
            self.run.curves.sync()
            state |= self._model_state() | self.stepper.state_dict() | asdict(self.at)
            state |= {"in_eval": modes.in_eval(self.model), "curve_rows": self.run.curves.rows}
            state |= {"ema": self.ema.average} if self.ema.decay else {}
            state |= {"task": self.task.state_dict()} if self.has_state else {}
            checkpoint.save(self.run.dir / "last.pt", state)
        self.saved_at = time.monotonic()

    def save_if_best(self) -> None:
        """Write best.pt if the model is that of the best epoch."""
        if (self.at.best.get("step"), self.at.best.get("epoch")) == (self.at.step, self.at.epoch):
            self.save_model("best.pt", self.at.best["metrics"])

    def save_model(self, name: str, metrics: dict[str, float]) -> None:
        """Write the model as it is validated, which with `train.ema` is the average."""
        if ranks.rank() == 0:
            state = {key: getattr(self.at, key) for key in ("epoch", "step", "total_steps")}
            with self.ema.applied():
                checkpoint.save(
                    self.run.dir / name, self._model_state() | state | {"metrics": metrics}
                )

    def _model_state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "info": self.task.info, "data": self.fingerprint}

    def note_choices(self) -> None:
        """Record the workers and the piece size. A resume with another piece size is not exact."""
        pieces = {"micro_batch": self.stepper.splitter.limit}
        best_is = "the best" if self.feed.datasets.has_validation else "the last"
        self.run.note_resolved(**self.feed.choices(), **pieces, best_pt=best_is)
        if self.resumed_with not in (None, pieces):
            self.run.note_inexact("The micro-batch has changed")
            self.resumed_with = None

    def resume(self, saved: dict[str, Any]) -> None:
        """Restore all but the weights, which `assemble` has loaded, and the feed's position."""
        at, total_steps = self.at, self.at.total_steps
        vars(at).update({name: saved[name] for name in asdict(at) if name in saved})
        was_shorter, at.total_steps = at.total_steps != total_steps, total_steps
        self.stepper.load_state_dict(saved)
        self.feed.load_state_dict(saved)
        self.ema.load(saved.get("ema", {}))
        if "in_eval" in saved:
            modes.restore(self.model, set(saved["in_eval"]))
        if self.has_state and "task" in saved:
            self.task.load_state_dict(saved["task"])
        self.resumed_with = {"micro_batch": saved["micro_batch"]}
        log.info(f"Continuing after step {at.step}.")

        is_as_scored = at.pending_metrics is not None or not defines(self.task, "after_validation")
        if at.best.get("step") == at.step and is_as_scored:
            self.save_if_best()
        elif at.best and ranks.rank() == 0 and self.feed.datasets.has_validation:
            self._set_aside_damaged_best()
        if was_shorter and at.uses_total_steps:
            self.run.note_inexact("The task went by total_steps, which has changed")
        rows = read_rows(self.run.dir)[: saved.get("curve_rows")]
        if "curve_rows" not in saved:  # an epoch's row (train/loss) needs the whole epoch
            rows = [r for r in rows if r[k := "epoch" if "train/loss" in r else "step"] <= saved[k]]
        self.run.curves.rewind(rows, at.step)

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
            f"best.pt is damaged or missing, so epoch {self.at.best['epoch']}'s model is lost. "
            "Unless a later one is better, the last model will take its place."
        )
