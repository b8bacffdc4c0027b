"""`sweep.pruner`: how far each trial of a group gets. The driver asks, and does as it is told."""

import math

from engine.config.sections import Select, Sweep
from engine.sweep.records.trials import Trial
from engine.sweep.search.halving import Halving
from engine.sweep.search.samplers import Sampler


class Scheduler:
    """Lets every trial run to its end."""

    def __init__(self) -> None:
        self.spared: set[int] = set()  # trials that run to their end whatever their scores

    def observe(self, trial: Trial) -> None:
        """Take note of a trial that has ended, or that an earlier driver has left."""

    def starting(self, trial: Trial) -> dict[int, float | None]:
        """Return the rungs at which a trial may pause, as in `RunRequest`."""
        return {}

    def why_stop(self, trial: Trial) -> str:
        """Return the reason to prune a running trial, if there is one."""
        return ""

    def promotion(self, is_last_call: bool) -> int | None:
        """Return a trial to continue. At the last call, the group has no other work left."""
        return None

    def leader(self) -> int | None:
        """Return a trial to run to the end, for a group in which none has completed."""
        return None


class Median(Scheduler):
    def __init__(self, sampler: Sampler, metric: str) -> None:
        super().__init__()
        self.study, self.metric = sampler.study, metric

    def why_stop(self, trial: Trial) -> str:
        curve = trial.outline(self.metric)
        is_news, trial.judged = curve != trial.judged, curve
        if self.study and curve and is_news and self.study.should_prune(curve):
            return f"behind the median {self.metric} at {max(curve)}"
        return ""


class Asha(Scheduler):
    """Pauses trials at the rungs and promotes the best. Those that cannot pause it stops there."""

    def __init__(self, settings: Sweep, select: Select, validates_every: int | None) -> None:
        super().__init__()
        first = math.ceil(settings.first_rung / (validates_every or 1))
        self.halving = Halving(first, settings.reduction, select.mode)
        self.metric, self.can_pause = select.metric, bool(validates_every)
        self.is_in_doubt = self.can_pause  # until a trial shows that the shared loop trains it
        self.resting: set[int] = set()  # trials that have stopped at a rung, and could go on
        self.cut_off: set[int] = set()  # trials that were stopped between two rungs
        self.ends: set[int] = set()  # the lengths of completed curves

    def observe(self, trial: Trial) -> None:
        # A failed trial gives up its places. So does one that will start over.
        self._notice_own_loop(trial)
        is_cut_off = self.can_pause and trial.status in ("interrupted", "running")
        counts = is_cut_off or trial.status in ("completed", "paused", "pruned")
        curve = list(trial.curve(self.metric).values()) if counts else []
        self.halving.record(trial.number, curve)
        if is_cut_off:
            self.cut_off.add(trial.number)
        elif trial.status == "completed":
            self.ends.add(len(curve))
        elif counts and trial.has_checkpoints:
            self.resting.add(trial.number)
        if trial.status == "paused" and trial.pause_after != len(curve):  # It has passed rungs.
            trial.pause_after = len(curve)
            trial.save()

    def _notice_own_loop(self, trial: Trial) -> None:
        """Notice a task with a `fit` of its own, which logs past its rung and does not pause."""
        trial.outline(self.metric)
        if self.is_in_doubt and trial.pause_after and trial.points > trial.pause_after:
            self.is_in_doubt = False
            self.can_pause = "best_pt" in trial.folder.record().get("resolved", {})

    def starting(self, trial: Trial) -> dict[int, float | None]:
        number, bars = trial.number, {}
        if number not in self.spared and self.can_pause:
            is_unjudged = trial.pause_after and number not in self.resting  # It failed, or was cut.
            if is_unjudged:
                self.halving.record(number, list(trial.curve(self.metric).values()))
            bars = self.halving.bars(number)
            if is_unjudged and (rung := self.halving.rung_of(number)) >= (trial.pause_after or 0):
                bars[rung] = None  # It may stand right at that rung.
        trial.pause_after = min(bars, default=None)
        self.resting.discard(number)
        self.cut_off.discard(number)
        return bars

    def why_stop(self, trial: Trial) -> str:
        number, halving = trial.number, self.halving
        self._notice_own_loop(trial)
        if trial.points >= (rung := halving.next_rung(number)):
            halving.record(number, [*trial.curve(self.metric).values()][:rung])
            has_more_to_do = halving.rung_of(number) == rung and rung not in self.ends
            if has_more_to_do and not self.can_pause and halving.is_behind(number, rung):
                return f"not among the best by {self.metric} at rung {rung}"
        return ""

    def promotion(self, is_last_call: bool) -> int | None:
        return self.halving.promotion(self.resting, is_last_call) if self.can_pause else None

    def leader(self) -> int | None:
        if (number := self.halving.leader((self.resting | self.cut_off) - self.spared)) is not None:
            self.spared.add(number)
        return number


def scheduler_for(
    settings: Sweep, sampler: Sampler, select: Select, validates_every: int | None
) -> Scheduler:
    if settings.pruner == "asha":
        return Asha(settings, select, validates_every)
    return Median(sampler, select.metric) if settings.pruner else Scheduler()
