"""How soon successive halving finds one of the best 5% of the settings in halving.yaml.

The parts are replay (5 minutes), live (25), live_on_files (40) and curves (15), which trains every
setting and rewrites halving_curves.json. All but the first need REAL_DATA.
"""

import json
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from comparison import show
from scratch import harness, in_project, parse_arguments, start, timed

sys.path.insert(0, str(harness.TEMPLATE))

from engine.config.layers import read_layers
from engine.config.sections import Select
from engine.storage.folders import RunFolder
from engine.sweep.records.trials import Curve, Point, SweepFolder, Trial
from engine.sweep.search.plan import Plan
from engine.sweep.search.samplers import Sampler
from engine.sweep.search.schedulers import scheduler_for

CONFIG = Path(__file__).with_name("halving.yaml").resolve()
CURVES = CONFIG.with_name("halving_curves.json")
# Its task is in the generated project only, and plays no part in a plan.
LAYERS = read_layers(CONFIG, ["task=starter"])[0]
SELECT = Select(metric="val/accuracy")
PRUNERS = {"halving": "asha", "median pruner": "median", "random search": "null"}
EPOCHS, VALIDATION_SAMPLES = 27, 1500


def name_of(point: Point) -> str:
    return " ".join(f"{key}={text}" for key, text in sorted(point.items()))


def stored() -> tuple[dict[str, list[float]], float]:
    """Return each setting's accuracy by epoch, and the least that the best 5% reach."""
    right = json.loads(CURVES.read_text())
    curves = {name: [n / VALIDATION_SAMPLES for n in each] for name, each in right.items()}
    return curves, sorted(map(max, curves.values()), reverse=True)[len(curves) // 20 - 1]


def arguments(pruner: str, search: int) -> list[str]:
    """Each search lists the values in another order. So it draws other points, of the same seed."""
    rng = random.Random(search)
    choices = Plan.from_arguments(LAYERS, []).choices
    space = [f"{key}={','.join(rng.sample(each, len(each)))}" for key, each in choices.items()]
    return [*space, f"sweep={{sampler: random, trials: 160, parallel: 1, pruner: {pruner}}}"]


@dataclass
class Replayed(Trial):
    """A trial whose curve comes from the file, as far as it has been trained."""

    epochs: int = 0

    def curve(self, metric: str) -> Curve:
        return dict(enumerate(ALL[name_of(self.point)][: self.epochs], 1))

    outline = curve


class Epochs(NamedTuple):
    reached: int  # until a trial has had the score
    completed: int  # until such a trial has ended, and so can win


def epochs_until_found(pruner: str, search: int) -> Epochs:
    """Play the driver's part for one slot, with the product's sampler and scheduler."""
    plan = Plan.from_arguments(LAYERS, arguments(pruner, search))
    sampler = Sampler(plan, [], SELECT)
    scheduler = scheduler_for(plan.settings, sampler, SELECT, validates_every=1)
    trials: list[Replayed] = []
    spent, never = 0, EPOCHS * plan.points
    reached = never
    while True:
        is_last_call = len(trials) == plan.points
        if (number := scheduler.promotion(is_last_call)) is None:
            if is_last_call:
                return Epochs(reached, never)
            number = len(trials)
            trials.append(Replayed(number, RunFolder(Path("none")), sampler.point(number), 0))
        scheduler.starting(trial := trials[number])
        trial.status = "running"
        while trial.status == "running":
            trial.epochs, spent = trial.epochs + 1, spent + 1
            if ALL[name_of(trial.point)][trial.epochs - 1] >= TARGET:
                reached = min(reached, spent)
            if trial.epochs == EPOCHS:
                trial.status = "completed"
            elif trial.epochs == trial.pause_after:
                trial.status = "paused"
            elif scheduler.why_stop(trial):
                trial.status = "pruned"
        curve = trial.curve(SELECT.metric)
        score = max(curve.values()) if trial.status == "completed" else None
        if score and score >= TARGET:
            return Epochs(reached, spent)
        scheduler.observe(trial)
        if sampler.study:
            sampler.study.tell(trial.point, score, curve)


def replay() -> None:
    found = {k: [epochs_until_found(v, n) for n in range(1000)] for k, v in PRUNERS.items()}
    for moment in Epochs._fields:
        title = f"Epochs until a trial with {TARGET:.2%} is {moment}, in 1,000 searches"
        sides = {name: [getattr(each, moment) for each in found[name]] for name in found}
        show(title, sides, ".0f", targets={"random search": 3, "median pruner": 1.5})


def seconds_until_found(pruner: str, search: int, keys: Sequence[str]) -> float:
    folder, started = Path(f"{pruner}-{search}-{len(keys)}"), time.perf_counter()
    sweep = start(
        "sweep.py", "-c", CONFIG, "--sweep-dir", folder, *arguments(pruner, search), *keys
    )

    def is_found() -> bool:
        rows = harness.results(folder) if (folder / "results.csv").exists() else []
        scores = [float(row[SELECT.metric]) for row in rows if row["status"] == "completed"]
        return max(scores, default=0) >= TARGET - 1e-6

    while sweep.poll() is None and not is_found():
        time.sleep(0.2)
    seconds = time.perf_counter() - started
    sweep.send_signal(signal.SIGINT)
    sweep.wait()
    assert is_found(), f"{folder} ended without it"
    return seconds


def live() -> None:
    write_data()
    time_searches(9)


def live_on_files() -> None:
    """The same pixels come from PNG files, which makes an epoch longer."""
    write_data()
    Path("digits").mkdir()
    for number, row in enumerate(np.load("mnist.npy")):
        Image.fromarray(row[:-1].reshape(28, 28)).save(f"digits/{number}.png")
    time_searches(3, "data.files=digits")


def time_searches(count: int, *keys: str) -> None:
    """Run the first searches of the replay, two commands at a time, each on one core."""
    searches = [(pruner, n) for n in range(count) for pruner in PRUNERS.values()]
    with ThreadPoolExecutor(2) as pool:
        seconds = list(pool.map(lambda each: seconds_until_found(each[0], each[1], keys), searches))
    sides = {name: seconds[place::3] for place, name in enumerate(PRUNERS)}
    show("Seconds from the command", sides, ".0f")
    print("  means:", {name: round(statistics.fmean(each)) for name, each in sides.items()})


def write_data() -> None:
    table = Path(os.environ["REAL_DATA"], "mnist_5k.csv.gz")
    np.save("mnist.npy", np.loadtxt(table, "u1", delimiter=","))


def curves() -> None:
    write_data()
    timed("sweep.py", "-c", CONFIG, "--sweep-dir", "all")
    store(Path("all"))


def store(sweep: Path) -> None:
    lines = []
    for trial in SweepFolder(sweep).trials().values():
        right = [round(x * VALIDATION_SAMPLES) for x in trial.curve(SELECT.metric).values()]
        lines.append(f'"{name_of(trial.point)}": {json.dumps(right, separators=(",", ":"))}')
    CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


args = parse_arguments(__doc__, curves, replay, live, live_on_files)
with in_project():
    for part in args.parts:
        if part is not curves:
            ALL, TARGET = stored()
        part()
