"""The next point to try. It follows from the seed and the trials so far, and nothing else."""

import itertools
import random
from collections.abc import Iterable, Mapping

from engine.config.sections import Select
from engine.sweep.records.trials import Point, Trial
from engine.sweep.search.plan import Plan


class Sampler:
    """One group's search. The points that it gives lack the group's own key."""

    def __init__(self, plan: Plan, tried: Mapping[int, Point], select: Select | None) -> None:
        """`tried` are the points that have begun, by their index."""
        self.plan, self.study = plan, None
        if select and (plan.settings.sampler == "tpe" or plan.settings.pruner == "median"):
            from engine.sweep.search.study import Study  # Optuna takes a second to import

            self.study = Study(plan, select)
        self.points: dict[int, Point] = {}
        self.taken: set[tuple[str | None, ...]] = set()
        own = {} if plan.own_point is None else {0: plan.own_point}
        for index, point in {**own, **tried}.items():
            self._take(index, point)
        if plan.settings.sampler == "grid":  # Its other points fill the other places in order.
            free = [index for index in range(plan.points) if index not in self.points]
            grid = map(plan.grid.at, range(plan.grid.size or 0))
            untried = (point for point in grid if self.identity(point) not in self.taken)
            self.points |= zip(free, untried, strict=False)

    def _take(self, index: int, point: Point) -> None:
        self.points[index] = {key: point[key] for key in self.plan.dimensions if key in point}
        self.taken.add(self.identity(point))
        if self.study:
            self.study.start(point)

    def identity(self, point: Point) -> tuple[str | None, ...]:
        return tuple(map(point.get, self.plan.dimensions))

    def point(self, index: int) -> Point:
        if index not in self.points:
            self._take(index, self._draw(index))
        return self.points[index]

    def _draw(self, index: int) -> Point:
        plan = self.plan
        rng = random.Random(f"{plan.config.seed}/{index}")
        study = self.study if plan.settings.sampler == "tpe" else None
        candidates = itertools.chain(
            (study.suggest(rng.getrandbits(32)) for _ in range(5)) if study else (),
            ({key: each.draw(rng) for key, each in plan.dimensions.items()} for _ in range(1000)),
            map(plan.grid.at, range(plan.grid.size or 0)),  # the last few of a finite space
        )
        points = map(plan.grid.active, candidates)
        return next(point for point in points if self.identity(point) not in self.taken)


def samplers_for(plan: Plan, trials: Iterable[Trial], select: Select | None) -> dict[str, Sampler]:
    """Return a sampler for each group. Without `select`, none learns from scores."""
    tried: dict[str, dict[int, Point]] = {group: {} for group in plan.groups}
    for trial in trials:
        tried[trial.group(plan.group_key)][trial.index] = trial.point
    return {group: Sampler(plan, points, select) for group, points in tried.items()}
