"""How good a winner each way to search finds on TaskSet's stored curves, for the same epochs.

The parts are choosing and reporting (5 minutes each), on three tasks each. They need REAL_DATA.
"""

import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

import replaying
from scratch import parse_arguments

# isort: split
from engine.config.layers import Layer
from engine.config.sections import Select
from engine.sweep.records.trials import Point
from engine.sweep.search.plan import Plan

TASKS = sorted(Path(os.environ["REAL_DATA"], "taskset").glob("*.npz"))
TRAININGS, EPOCHS, SEARCHES = (5, 10, 20), 50, int(os.environ.get("SEARCHES", 20))
CANDIDATES = {
    "random search": "sampler: random",
    "TPE": "sampler: tpe",
    "TPE, median pruner": "sampler: tpe, pruner: median",
    "halving": "sampler: random, pruner: asha",
    "TPE, halving": "sampler: tpe, pruner: asha",
    "TPE, halving by 4": "sampler: tpe, pruner: asha, reduction: 4",
}


def winners_ranks(task: Path, keys: str, seed: int) -> list[int]:
    """Return the rank of the best completed trial among all settings, after each budget."""
    stored = np.load(task)
    losses, settings = stored["val_loss"][:, 1:], stored["settings"].copy()
    settings[:, 1:3] = 1 - settings[:, 1:3]  # Adam's betas were drawn by their distance from 1.
    places = np.log(settings)
    places = (places - places.min(0)) / np.ptp(places, axis=0)
    lowest = np.nan_to_num(losses, nan=np.inf).min(1)

    def scores_of(point: Point) -> Sequence[float]:
        """Train the nearest stored setting that has not been trained."""
        nearest = np.argmin(((places - [float(x) for x in point.values()]) ** 2).sum(1))
        places[nearest] = np.inf
        return list(losses[nearest].tolist())

    space = [f"model.{key}=interval(0,1)" for key in stored["keys"]]
    config = Layer(f"task: starter\nseed: {seed}\nsweep: {{trials: 1000, {keys}}}", "replay", True)
    trained = replaying.epochs(Plan.from_arguments([config], space), Select(), scores_of)
    best, ranks = np.inf, []
    for spent, trial in enumerate(islice(trained, EPOCHS * max(TRAININGS)), 1):
        if trial.status == "completed":
            best = min(best, np.nanmin(trial.scores))
        if spent / EPOCHS in TRAININGS:
            ranks.append(1 + int((lowest < best).sum()))
    return ranks


def compare(tasks: Sequence[Path]) -> None:
    print(f"The winner's median rank after {TRAININGS} trainings, on", *(t.stem for t in tasks))
    with ProcessPoolExecutor() as pool:
        for name, keys in CANDIDATES.items():
            cases = [(task, keys, seed) for task in tasks for seed in range(SEARCHES)]
            by_budget = zip(*pool.map(winners_ranks, *zip(*cases, strict=True)), strict=True)
            print(f"  {name}:", *(f"{statistics.median(each):g}" for each in by_budget), flush=True)


def choosing() -> None:
    compare(TASKS[::2])


def reporting() -> None:
    compare(TASKS[1::2])


if __name__ == "__main__":
    for part in parse_arguments(__doc__, choosing, reporting).parts:
        part()
