"""What goes into a run's checkpoints, and how the run continues from last.pt."""

import contextlib
import copy
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from engine.errors import listed
from engine.hardware import budget
from engine.storage import files
from engine.storage.curves import read_rows
from engine.task import nested
from engine.task.base import defines
from engine.training.branching import Branch
from engine.training.checkpoints import checkpoint, frozen, writer
from engine.training.checkpoints.attributes import Attributes, restore_task
from engine.training.data import fingerprint
from engine.training.data.feeds import Feed
from engine.training.data.fingerprint import Fingerprint
from engine.training.devices import ranks
from engine.training.losses import Diverged
from engine.training.model import in_eval, restore_modes, whole_weights
from engine.training.optim.ema import MovingAverage
from engine.training.run import progress_in
from engine.training.step import Stepper

log = logging.getLogger(__name__)

LARGE = 8 * budget.MB  # of weights. Fewer are written at once, which takes no time worth saving.


class Saver:
    """Writes the checkpoints. All ranks call its methods together, and rank 0 writes.

    For a large model, training waits only until the state has been copied.
    """

    def __init__(
        self,
        stepper: Stepper,
        feed: Feed,
        ema: MovingAverage,
        data: Fingerprint,
        checksums: dict[str, int],
    ) -> None:
        self.stepper, self.feed, self.ema, self.fingerprint = stepper, feed, ema, data
        self.task, self.model, self.run = stepper.task, stepper.model, stepper.run
        self.progress, self.saved_at = self.run.progress, time.monotonic()
        self.attributes = Attributes(
            self.task, self.model, feed.datasets.parts, feed.changed_at_start
        )
        self.requires_grad_as_built, self.checksums_as_built = self._requires_grad(), checksums
        saved = [p for p in self.model.parameters() if p.requires_grad or not checksums]
        self.is_large = _bytes(saved) > LARGE
        self.awaited: dict[str, Any] = {"checksums": {}}  # of attributes, after a resume
        self.writer: writer.Writer | None = None
        # A replay needs no files, unless a hook may read them.
        is_needed = self.run.curves.is_writer or defines(self.task, "after_validation")
        self.is_silent = not ranks.gather(is_needed)[0]
        self.has_state = defines(self.task, "state_dict")
        place = f"tasks/{self.task.config.task}: state_dict()"
        checkpoint.portable(self.task.state_dict(), place, is_state=True)

    def is_due(self) -> bool:
        """Tell whether last.pt is to be written within the epoch."""
        if self.writer and not self.writer.is_alive():
            self.wait()
        train = self.task.config.train
        if train.checkpoint_every_steps and self.progress.step % train.checkpoint_every_steps == 0:
            return True
        return time.monotonic() - self.saved_at > (train.checkpoint_every_seconds or math.inf)

    def wait(self) -> None:
        """Return once the files are in their places, or raise what has kept them from it."""
        if self.writer:
            self.writer.join()
            error, self.writer = self.writer.error, None
            if error:
                raise error

    def save(
        self, names: Sequence[str] = (), metrics: Mapping[str, float] = {}, best: Path | None = None
    ) -> None:
        """Write last.pt, unless training has diverged, and with it the files of these names.

        They are best.pt and epoch-N.pt for the model with its `metrics`, and state-N.pt. `best` is
        a file that is to become best.pt.
        """
        self.stepper.losses.read()
        if not self.stepper.parallel.has_finite_weights():
            raise Diverged(f"The weights are not finite after step {self.progress.step}.")
        if self.is_silent:
            return
        self.wait()  # So there is only one copy at a time.
        self._note_choices()
        model = self._model_state()
        last = model | self._training_state()
        size, is_over = _bytes(last), self.progress.epoch == self.task.config.train.epochs
        in_background = (
            self.is_large and not is_over and budget.free_memory_mb() * budget.MB > 2 * size
        )
        to_cpu = checkpoint.ToCpu(in_background, keeping=ranks.rank() == 0)
        last, scored = self._portable(last, to_cpu), None
        has_models = any(not name.startswith("state-") for name in names)
        if has_models and self.ema.decay:  # The model's files have it as it is validated.
            with self.ema.applied():
                anew = checkpoint.ToCpu(copying=True, keeping=to_cpu.keeping)
                scored = self._scored(self._model_state(), metrics, anew)
        elif has_models and self.is_large and size < 1.05 * _bytes(model):
            # Nearly all is frozen, so one file serves as both.
            scored = last = last | {"metrics": dict(metrics)}
        elif has_models:
            scored = self._scored(model, metrics, to_cpu)
        # last.pt goes after the kept files and before best.pt, which a resume can make again.
        states: dict[str, Any] = {k: last if k.startswith("state-") else scored for k in names}
        best_content = states.pop("best.pt", best)
        states |= {"last.pt": last} | ({} if best_content is None else {"best.pt": best_content})
        if ranks.rank() == 0:
            self.run.curves.sync()
            by_path = {self.run.dir / name: state for name, state in states.items()}
            if in_background:
                self.writer = writer.Writer(by_path)
                self.writer.start()
            else:
                writer.write(by_path, linking=self.is_large)
        self.saved_at = time.monotonic()

    def _portable(self, state: dict[str, Any], to_cpu: checkpoint.ToCpu) -> dict[str, Any]:
        return {
            k: checkpoint.portable(v, f"The run's {k}", to_cpu=to_cpu) for k, v in state.items()
        }

    def _model_state(self) -> dict[str, Any]:
        """Return what all of a run's checkpoints hold."""
        weights = self.stepper.parallel.state_dict()
        left_out = frozen.left_out(self.model, self.checksums_as_built)
        for name in left_out:
            del weights[name]
        state = {"model": weights, "info": self.task.info, "data": self.fingerprint}
        state |= {"frozen": left_out} if left_out else {}
        state |= {"task": self.task.state_dict()} if self.has_state else {}
        return state | {k: getattr(self.progress, k) for k in ("epoch", "step", "total_steps")}

    def _scored(
        self, model: dict[str, Any], metrics: Mapping[str, float], to_cpu: checkpoint.ToCpu
    ) -> dict[str, Any]:
        """Return the content of best.pt or epoch-N.pt."""
        further = {"attributes": self.attributes.state_dict(), "metrics": dict(metrics)}
        return self._portable(model | further, to_cpu)

    def _training_state(self) -> dict[str, Any]:
        """Return the rest of last.pt, which a resume needs."""
        state = self.feed.state_dict() | self.stepper.state_dict() | asdict(self.progress)
        own = self.attributes.state_dict(self.feed.datasets.changed_by_hooks)
        first, *others = ranks.gather(checkpoint.portable(own, "last.pt: attributes"))
        state |= {"attributes": first, "attributes_of_other_ranks": others}
        thawed_or_frozen = self._requires_grad().items() - self.requires_grad_as_built.items()
        state |= {"requires_grad": dict(thawed_or_frozen), "in_eval": in_eval(self.model)}
        state |= {"ema": self.ema.average} if self.ema.decay else {}
        state["is_best_model"] = self._is_as_scored_best() and not self.ema.decay
        return state | {"curve_rows": self.run.curves.rows}

    def _is_as_scored_best(self) -> bool:
        """Tell whether nothing has changed since the best epoch's validation."""
        best, progress = self.progress.best, self.progress
        has_hook_run = defines(self.task, "after_validation") and progress.pending_metrics is None
        is_best = (best.get("step"), best.get("epoch")) == (progress.step, progress.epoch)
        return is_best and not has_hook_run

    @contextlib.contextmanager
    def best_model(self) -> Iterator[None]:
        """Load best.pt, and give the task the state that it was scored with during the block."""
        ranks.barrier()  # Rank 0 has finished writing.
        if self.is_large and self._is_as_scored_best() and not self.ema.decay:  # It is at hand.
            self.task.run = replace(self.run, progress=progress_in(asdict(self.progress)))
            yield
            return
        best = checkpoint.load_best(self.run.dir, mapped=True)
        last = {"attributes": self.attributes.state_dict(), "task": self.task.state_dict()}
        last = copy.deepcopy(last)
        self.stepper.parallel.load_state_dict(whole_weights(self.task, best, self.model))
        del best["model"]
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
        """Record in run.json the workers, the micro-batch, the steps and what best.pt is."""
        best_is = "the best" if self.feed.datasets.has_validation else "the last"
        micro_batch = self.stepper.micro_batch_size()
        choices = {"micro_batch": micro_batch, "total_steps": self.progress.total_steps}
        self.run.note_resolved(**self.feed.choices(), **choices, best_pt=best_is)

    def resume(self, saved: dict[str, Any]) -> None:
        """Go on from last.pt, if there is one, and from an attempt that ran out of memory."""
        if saved:
            self._load(saved)
            self._note_differences(saved)
            log.info(f"Continuing after step {self.progress.step}.")
            self._repair_folder(saved["curve_rows"])
        self.stepper.micro_batches.follow_last_attempt(self.run.dir)
        self._note_choices()

    def branch(self, saved: dict[str, Any], branch: Branch) -> None:
        """Go on from a parent's state, and save it, so that the parent is needed no more."""
        branch.announce()
        self._load(saved)
        self.stepper.micro_batches.follow_last_attempt(self.run.dir)
        is_best = not branch.best_file and self.progress.best.get("step") == self.progress.step
        self.save(["best.pt"] * is_best, self.progress.best.get("metrics", {}), branch.best_file)
        self.wait()
        ranks.barrier()

    def _load(self, saved: dict[str, Any]) -> None:
        """Restore all but the weights and the place in the data, which the set-up has taken."""
        progress = self.progress
        vars(progress).update({k: saved[k] for k in asdict(progress) if k != "total_steps"})
        self.stepper.load_state_dict(saved)
        self.feed.load_state_dict(saved)
        self.ema.load(saved.get("ema", {}) if self.ema.decay else {})
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(saved["requires_grad"].get(name, parameter.requires_grad))
        if saved["in_eval"] is not None:
            restore_modes(self.model, set(saved["in_eval"]))

        by_rank = [saved["attributes"], *saved["attributes_of_other_ranks"]]
        attributes = by_rank[ranks.rank() if len(by_rank) == ranks.world_size() else 0]
        with self.feed.loader.during_hook():
            restore_task(self.task, self.attributes, saved | {"attributes": attributes})

        # An object that is made on first use, and then stays as it is, comes back by itself.
        unmade = self.attributes.unmade(attributes) if progress.step > 1 else {}
        self.awaited = {"checksums": unmade}
        others = {k: v for k, v in attributes["checksums"].items() if k not in unmade}
        self._note_lost({"checksums": others})

    def after_first_step(self) -> None:
        """Check that the step has made again what the checkpoint could not hold."""
        self._note_lost(self.awaited)

    def _note_lost(self, attributes: dict[str, Any]) -> None:
        if lost := max(ranks.gather(self.attributes.lost(attributes))):
            self.run.note_inexact(f"{listed(lost)} had changed, and no state_dict() has kept that")

    def _note_differences(self, saved: dict[str, Any]) -> None:
        progress, run = self.progress, self.run
        if self.stepper.micro_batch_size() != saved["micro_batch"]:
            run.note_inexact("The micro-batch has changed")
        if fingerprint.has_other_times(self.fingerprint, saved["data"]):
            run.note_inexact("The data's files have the same sizes, but all have other times")
        if progress.uses_total_steps and progress.total_steps != saved["total_steps"]:
            run.note_inexact("The task went by total_steps, which has changed")

    def _repair_folder(self, curve_rows: int) -> None:
        """Make a best.pt that is lost or cut off again, and drop the curves past last.pt."""
        self.run.curves.rewind(read_rows(self.run.dir)[:curve_rows], self.progress.step)
        if self.is_silent or not self.progress.best:
            return
        if ranks.gather(ranks.rank() or self._has_best())[0]:
            return
        if self._is_as_scored_best():
            self.save(["best.pt"], self.progress.best["metrics"])
        elif ranks.rank() == 0:
            self._repair_best()

    def _has_best(self) -> bool:
        path, epoch = self.run.dir / "best.pt", self.progress.best["epoch"]
        with contextlib.suppress(checkpoint.Damaged):
            return path.exists() and checkpoint.load(path, mapped=True)["epoch"] == epoch
        return False

    def _repair_best(self) -> None:
        path, epoch = self.run.dir / "best.pt", self.progress.best["epoch"]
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


def _bytes(state: Any) -> int:
    return sum(each.numel() * each.element_size() for each in set(nested.tensors(state)))
