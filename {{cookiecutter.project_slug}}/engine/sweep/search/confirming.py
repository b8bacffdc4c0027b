"""`sweep.confirm_seeds`: which points run again on fresh seeds.

The best of many noisy scores is too good, since luck has helped to pick it. Fresh seeds have had
no part in that.
"""

import math
from collections.abc import Iterable, Iterator

from engine.config.sections import Select
from engine.sweep.records.results import rank
from engine.sweep.records.trials import Trial
from engine.sweep.search.plan import Place, Plan

FINALISTS = 3


def fresh_places(plan: Plan, trials: Iterable[Trial], select: Select) -> Iterator[Place]:
    """Yield the confirming trials of each group, those of its best point first."""
    searched: dict[str, list[Trial]] = {group: [] for group in plan.groups}
    for trial in trials if plan.settings.confirm_seeds else ():
        if trial.confirms is None:
            searched[trial.group(plan.group_key)].append(trial)
    for group, own in searched.items():
        completed = [entry.trials[0].index for entry in rank(own, select, None)]
        if not completed:
            continue
        # The winner must beat the config's own values on these seeds too.
        base = [0] if plan.own_point is not None and 0 in completed else []
        if completed[-1:] == base:  # It completes however poor it is, so it is no better than any.
            completed.pop()
        finalists = [*completed, *_furthest(own, select)][:FINALISTS]
        for index in dict.fromkeys(finalists + base):
            yield from (Place(index, group, *each, True) for each in plan.fresh_repeats())


def _furthest(trials: Iterable[Trial], select: Select) -> list[int]:
    """Sort the points that a pruner has stopped by how far they came, and then by their score."""
    sign, keys = 1 if select.mode == "min" else -1, []
    for trial in trials:
        if trial.status in ("paused", "pruned"):
            scores = [sign * x for x in trial.curve(select.metric).values() if math.isfinite(x)]
            keys += [(-len(scores), min(scores), trial.index)] if scores else []
    return [index for *_, index in sorted(keys)]
