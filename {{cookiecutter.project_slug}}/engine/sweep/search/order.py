"""Which trial goes next. Were a long one to start last, the other cores would wait for it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from engine.sweep.records.trials import Point, Trial
from engine.sweep.search.plan import Place, Plan

LAST_ROUNDS = 4  # before those, trials start in their order


def next_trial(
    plan: Plan,
    waiting: Sequence[Place],
    trials: Mapping[Place, Trial],
    point_at: Callable[[Place], Point],
    parallel: int,
) -> Place:
    """Return the first waiting trial or, near a grid's end, the one that should take longest."""
    first, near_the_end = waiting[0], parallel > 1 and len(waiting) <= LAST_ROUNDS * parallel
    has_begun = first in trials  # a retry, or one to continue
    if plan.settings.sampler != "grid" or not near_the_end or has_begun or first.is_fresh:
        return first
    slowing = _slowing(trials.values())
    return max(waiting, key=lambda at: sum(slowing.get(pair, 0) for pair in point_at(at).items()))


def _slowing(trials: Iterable[Trial]) -> dict[tuple[str, str], float]:
    """Return, for each key and value, how far its trials' log time lies above the mean."""
    completed = [trial for trial in trials if trial.status == "completed"]
    timed = [(trial.point, math.log(trial.seconds)) for trial in completed if trial.seconds]
    usual = statistics.fmean(seconds for _, seconds in timed) if timed else 0.0
    excess = defaultdict(list)
    for point, seconds in timed:
        for choice in point.items():
            excess[choice].append(seconds - usual)
    return {choice: statistics.fmean(each) for choice, each in excess.items()}
