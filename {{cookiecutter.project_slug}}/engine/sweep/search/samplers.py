"""The next point to try. It follows from the seed and the trials so far, and nothing else."""

import itertools
import random
from collections.abc import Iterable

from engine.config.sections import Select
from engine.sweep.records.trials import Point, Trial
from engine.sweep.search.plan import Plan


class Sampler:
    """One group's search. The points that it gives lack the group's own key."""

    def __init__(self, plan: Plan, taken: Iterable[Point], select: Select | None) -> None:
        self.plan, self.study = plan, None
        if select and (plan.settings.sampler == "tpe" or plan.settings.pruner == "median"):
            from engine.sweep.search.study import Study  # Optuna takes a second to import

            self.study = Study(plan, select)
        self.taken: set[tuple[str | None, ...]] = set()
        for point in taken:
            self._take(point)

    def _take(self, point: Point) -> None:
        if self.study:
            self.study.start(point)
        self.taken.add(self.identity(point))

    def identity(self, point: Point) -> tuple[str | None, ...]:
        return tuple(map(point.get, self.plan.dimensions))

    def point(self, index: int) -> Point:
        plan = self.plan
        if plan.settings.sampler == "grid":
            return plan.grid.at(index)
        rng = random.Random(f"{plan.config.seed}/{index}")
        study = self.study if plan.settings.sampler == "tpe" else None
        candidates = itertools.chain(
            (study.suggest(rng.getrandbits(32)) for _ in range(5)) if study else (),
            ({key: each.draw(rng) for key, each in plan.dimensions.items()} for _ in range(1000)),
            map(plan.grid.at, range(plan.grid.size or 0)),  # the last few of a finite space
        )
        point = next(
            p for p in map(plan.grid.active, candidates) if self.identity(p) not in self.taken
        )
        self._take(point)
        return point


def samplers_for(plan: Plan, trials: Iterable[Trial], select: Select | None) -> dict[str, Sampler]:
    """Return a sampler for each group. Without `select`, none learns from scores."""
    taken: dict[str, list[Point]] = {group: [] for group in plan.groups}
    for trial in trials:
        taken[trial.group(plan.group_key)].append(trial.point)
    return {group: Sampler(plan, points, select) for group, points in taken.items()}
