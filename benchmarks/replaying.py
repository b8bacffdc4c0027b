"""A sweep with one slot over stored curves, through the product's own sampler and scheduler."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from scratch import harness

sys.path.insert(0, str(harness.TEMPLATE))

from engine.config.sections import Select
from engine.storage.folders import RunFolder
from engine.sweep.records.trials import Curve, Point, Trial
from engine.sweep.search.plan import Plan
from engine.sweep.search.samplers import Sampler
from engine.sweep.search.schedulers import scheduler_for


@dataclass
class Replayed(Trial):
    """A trial whose curve is stored, and is shown as far as the trial has been trained."""

    scores: Sequence[float] = ()
    epochs: int = 0

    def curve(self, metric: str) -> Curve:
        return dict(enumerate(self.scores[: self.epochs], 1))

    outline = curve

    def save(self) -> None:
        """It has no folder."""


def epochs(
    plan: Plan, select: Select, scores_of: Callable[[Point], Sequence[float]]
) -> Iterator[Replayed]:
    """Play the driver's part, and yield the trial that has just trained one more epoch."""
    sampler = Sampler(plan, {}, select)
    scheduler = scheduler_for(plan.settings, sampler, select, validates_every=1)
    trials: list[Replayed] = []
    while True:
        is_last_call = len(trials) == plan.points
        if (number := scheduler.promotion(is_last_call)) is None:
            if is_last_call:
                return
            point = sampler.point(number := len(trials))
            folder = RunFolder(Path("none"))
            trials.append(Replayed(number, folder, point, 0, scores=scores_of(point)))
        rungs = scheduler.starting(trial := trials[number])
        trial.status, best = "running", None
        while trial.status == "running":
            trial.epochs += 1
            for score in trial.scores[: trial.epochs]:
                best = score if select.improves(score, best) else best
            bar = rungs.get(trial.epochs)
            goes_on = best is not None and bar is not None and select.improves(best, bar)
            if trial.epochs == len(trial.scores):
                trial.status = "failed" if best is None else "completed"
            elif trial.epochs in rungs and not goes_on:
                trial.status = "paused"
            elif not rungs and scheduler.why_stop(trial):
                trial.status = "pruned"
            yield trial
        scheduler.observe(trial)
        if sampler.study:
            final = best if trial.status == "completed" else None
            sampler.study.tell(trial.point, final, trial.curve(select.metric))
