"""TPE's points are those of a plain Optuna study that has the same ended and running trials."""

import random

import optuna
import pytest
from test_space import plan

from engine.config.sections import Select
from engine.sweep.search.samplers import Sampler

SPACE = dict.fromkeys(["optim.lr", "optim.l2"], optuna.distributions.FloatDistribution(0.1, 1))


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("is_resumed", [False, True])
def test_tpe_is_multivariate_and_knows_the_running_trials(is_resumed):
    sweep = plan(*(f"{key}=interval(0.1,1)" for key in SPACE), "sweep={sampler: tpe, trials: 40}")
    ours, theirs = Sampler(sweep, {}, Select(mode="min")), optuna.create_study()
    points, trials, scores = [], [], []
    for index in range(24):
        if is_resumed:
            ours = Sampler(sweep, dict(enumerate(points)), Select(mode="min"))
            for point, score in zip(points, scores, strict=False):
                ours.study.tell(point, score, {})
        seed = random.Random(f"{sweep.config.seed}/{index}").getrandbits(32)
        theirs.sampler = optuna.samplers.TPESampler(
            seed=seed, multivariate=True, constant_liar=True
        )
        trials.append(theirs.ask(SPACE))
        points.append(ours.point(index))
        assert {key: float(text) for key, text in points[-1].items()} == trials[-1].params
        if index >= 3:  # Four run at a time.
            scores.append(abs(float(points[index - 3]["optim.lr"]) - 0.3))
            ours.study.tell(points[index - 3], scores[-1], {})
            theirs.tell(trials[index - 3], scores[-1])
