"""The `Run` that a task is given, and how far its training has come."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.errors import InputError
from engine.storage import locks, media, status
from engine.storage.curves import Curves
from engine.storage.folders import RunFolder
from engine.task.base import Run
from engine.training.devices.choosing import Placement

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """Says how far a run has come. Its field names are keys of last.pt, so they must stay."""

    epoch: int = 0  # epochs that are finished, with their validation
    step: int = 0  # optimizer steps that are finished
    best: dict[str, Any] = field(default_factory=dict)  # best.pt's epoch, step and metrics
    validations_since_best: int = 0
    best_test: dict[str, float] = field(default_factory=dict)  # if its validation gave them too
    pending_metrics: dict[str, float] | None = None  # that `after_validation` has yet to get
    total_steps: int | None = None  # None for a stream of unknown length
    uses_total_steps: bool = False  # then the task would have trained otherwise in a longer run
    # The rest is for a branch.
    first_epoch: int = 0  # that was finished when it left its parent
    step_offset: int = 0  # the steps beyond those that its epochs would have taken at today's size
    parents_score: float | None = None  # the best before it left, where that model is gone


@dataclass(frozen=True)
class TrainingRun(Run):
    """The `Run` that the runner gives every task. Its further fields are for the engine alone."""

    path: Path
    device: str
    threads: int
    placement: Placement
    curves: Curves
    notes: RunFolder | None = None  # whose run.json takes the notes below; only rank 0 has it
    progress: Progress = field(default_factory=Progress)
    on_data: Callable[[Any], None] | None = None  # compares the data's fingerprint with a sweep's
    init_checksum: str | None = None  # of `train.init_from`, as a sweep has found it
    rungs: Mapping[int, float | None] = field(default_factory=dict)  # as in `RunRequest`

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a run that writes nothing, so that a task can be sent to another process."""
        silent = self.placement, Curves(self.path, is_writer=False), None, self.progress
        return TrainingRun, (self.path, self.device, self.threads, *silent)

    @property
    def dir(self) -> Path:
        """The run folder. It must still be ours, since the task may be about to write there."""
        locks.verify()
        return self.path

    @property
    def step(self) -> int:
        """The optimizer steps that are finished."""
        return self.progress.step

    @property
    def epoch(self) -> int:
        """The epochs that are finished."""
        return self.progress.epoch

    @property
    def total_steps(self) -> int:
        """The steps of the whole run."""
        if self.progress.total_steps is None:
            raise InputError(
                "run.total_steps is known only after build_model() and the first sample_order(). "
                "With a stream of unknown length, it also takes train.steps_per_epoch."
            )
        self.progress.uses_total_steps = True
        return self.progress.total_steps

    def log(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Add a point to the curves, by default at the current step."""
        row = {"step": self.step if step is None else int(step)}
        self.curves.append(row | {name: float(value) for name, value in metrics.items()})

    def log_image(self, name: str, image: Any) -> None:
        """Save an image at the current step, or in a general task at the last logged one."""
        self.curves.add_media(name, self.step or self.curves.last_step, ".png", media.to_png(image))

    def log_text(self, name: str, text: str) -> None:
        """Save a text, at the same step as an image."""
        content = str(text).encode(errors="backslashreplace")
        self.curves.add_media(name, self.step or self.curves.last_step, ".txt", content)

    def note_resolved(self, **resolved: Any) -> None:
        """Record in run.json what an `auto` has become."""
        if self.notes and (old := self.notes.record()["resolved"]) != old | resolved:
            self.notes.update(resolved=old | resolved)

    def pin_init_from(self, checksum: str | None) -> None:
        """Record which first weights the run has got. In a sweep they must be the sweep's."""
        if self.init_checksum not in (None, checksum):
            raise InputError(f"{status.DATA_CHANGED}. It differs in train.init_from's weights.")
        self.note_resolved(init_from_sha256=checksum)

    def note_parent(self, parent: dict[str, Any]) -> None:
        """Record in run.json where a branch has left its parent."""
        if self.notes:
            self.notes.update(parent=parent)

    def note_inexact(self, why: str) -> None:
        """Record that this resume will not end as an uninterrupted run does."""
        if self.notes:
            log.warning(f"{why}, so this resume is not exact.")
            self.notes.update(exact=False)


def silent_run(run_dir: Path, placement: Placement) -> TrainingRun:
    """Return a run that writes nothing, for a task that is only tried or evaluated."""
    curves = Curves(run_dir, is_writer=False)
    return TrainingRun(run_dir, placement.device, placement.threads, placement, curves)


def progress_in(saved: Mapping[str, Any]) -> Progress:
    """Return where a run stood while it validated the model of a checkpoint."""
    return Progress(max(0, saved["epoch"] - 1), saved["step"], total_steps=saved["total_steps"])
