"""Optuna's TPE and pruning, on a study in memory. The trial folders stay the only record."""

import math
import warnings
from decimal import Decimal
from typing import Any

import optuna
from optuna import distributions
from optuna.exceptions import ExperimentalWarning
from optuna.samplers import TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from engine.config.sections import Select
from engine.sweep.records.trials import Curve, Point
from engine.sweep.search.plan import Plan
from engine.sweep.search.space import Choice, Dimension, Interval, Range


class Study:
    def __init__(self, plan: Plan, select: Select) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.dimensions = plan.dimensions
        self.distributions = {key: _distribution(each) for key, each in self.dimensions.items()}
        self.direction: Any = f"{select.mode}imize"
        self.told: dict[tuple[tuple[str, str], ...], FrozenTrial] = {}
        self.running: dict[tuple[str | None, ...], Point] = {}
        self._study: optuna.Study | None = None

    @property
    def study(self) -> optuna.Study:
        if not self._study:
            self._study = optuna.create_study(direction=self.direction)
            self._study.add_trials(self.told.values())
        return self._study

    def start(self, point: Point) -> None:
        """Add a point that has no result yet, so that TPE keeps away from it meanwhile."""
        if self._is_in_space(point):
            self.running[tuple(map(point.get, self.dimensions))] = point

    def _is_in_space(self, point: Point) -> bool:
        """The config's own point may lie outside, where Optuna cannot take it."""
        return all(each.find(point[key]) for key, each in self.dimensions.items() if key in point)

    def tell(self, point: Point, score: float | None, curve: Curve) -> None:
        """Add an ended point. Without a score it counts as pruned, or Optuna would repeat it."""
        if not self._is_in_space(point):
            return
        trial = self._trial(
            point,
            state=TrialState.PRUNED if score is None else TrialState.COMPLETE,
            value=score,
            intermediate_values={k: v for k, v in curve.items() if math.isfinite(v)},
        )
        self.running.pop(tuple(map(point.get, self.dimensions)), None)
        if (identity := tuple(point.items())) in self.told:
            self._study = None  # it has been promoted since, and Optuna cannot change a trial
        elif self._study:
            self._study.add_trial(trial)
        self.told[identity] = trial

    def _trial(self, point: Point, **outcome: Any) -> FrozenTrial:
        keys = [key for key in self.dimensions if key in point]
        return create_trial(
            params={key: _to_param(self.dimensions[key], point[key]) for key in keys},
            distributions={key: self.distributions[key] for key in keys},
            **outcome,
        )

    def suggest(self, seed: int) -> Point:
        # Both are Optuna 5's defaults. Optuna 4 has them off, and calls them experimental.
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            self.study.sampler = TPESampler(seed=seed, multivariate=True, constant_liar=True)
        for point in self.running.values():
            self.study.add_trial(self._trial(point, state=TrialState.RUNNING))
        asked = self.study.ask(self.distributions)
        for trial in self.study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
            self.study.tell(trial.number, state=TrialState.FAIL)  # TPE ignores it from now on.
        return {key: _to_text(each, asked.params[key]) for key, each in self.dimensions.items()}

    def should_prune(self, curve: Curve) -> bool:
        running = create_trial(state=TrialState.RUNNING, intermediate_values=curve)
        return optuna.pruners.MedianPruner().prune(self.study, running)


def _distribution(dimension: Dimension) -> distributions.BaseDistribution:
    if isinstance(dimension, Choice):
        return distributions.CategoricalDistribution(dimension.values)
    if isinstance(dimension, Interval):
        return distributions.FloatDistribution(dimension.low, dimension.high, dimension.log)
    first = _first_param(dimension)
    return distributions.IntDistribution(first, first + dimension.count - 1, dimension.log)


def _first_param(dimension: Range) -> int:
    """Return where Optuna's integers start: it sees positions, or on a log scale the numbers."""
    return int(dimension.start) if dimension.log else 0


def _to_param(dimension: Dimension, text: str) -> Any:
    if isinstance(dimension, Range):
        return _first_param(dimension) + round((Decimal(text) - dimension.start) / dimension.step)
    return float(text) if isinstance(dimension, Interval) else text


def _to_text(dimension: Dimension, param: Any) -> str:
    if isinstance(dimension, Range):
        return dimension.at(param - _first_param(dimension))
    return str(param)
