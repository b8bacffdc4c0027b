"""How soon successive halving finds one of the best 5% of the settings in halving.yaml.

The parts are replay (2 minutes), live (35) and curves (10), which trains every setting and
rewrites halving_curves.json. All but the first need REAL_DATA.
"""

import json
import os
import random
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import replaying
from comparison import show
from scratch import PEERS, harness, in_project, parse_arguments, start, timed

# isort: split
from engine.config.layers import read_layers
from engine.config.sections import Select
from engine.sweep.records.trials import Point, SweepFolder
from engine.sweep.search.plan import Plan

CONFIG = Path(__file__).with_name("halving.yaml").resolve()
CURVES = CONFIG.with_name("halving_curves.json")
# Its task is in the generated project only, and plays no part in a plan.
LAYERS = read_layers(CONFIG, ["task=starter"])[0]
SELECT = Select(metric="val/accuracy")
SIDES = {
    "halving with TPE": "sampler: tpe, pruner: asha, reduction: 4",
    "halving": "sampler: random, pruner: asha",
    "median pruner": "sampler: random, pruner: median",
    "random search": "sampler: random",
}
PEER = "Optuna's TPE with Hyperband"
TARGETS = {"random search": 2.5, "median pruner": 1.3, PEER: 1}
EPOCHS, VALIDATION_SAMPLES, LIVE_SEARCHES = 27, 1500, 15
LIMIT = 150  # A search that is stopped after so many seconds counts so, which leaves the median.


def name_of(point: Point) -> str:
    return " ".join(f"{key}={text}" for key, text in sorted(point.items()))


def stored() -> tuple[dict[str, list[float]], float]:
    """Return each setting's accuracy by epoch, and the least that the best 5% reach."""
    right = json.loads(CURVES.read_text())
    curves = {name: [n / VALIDATION_SAMPLES for n in each] for name, each in right.items()}
    return curves, sorted(map(max, curves.values()), reverse=True)[len(curves) // 20 - 1]


def choices(search: int) -> dict[str, list[str]]:
    """Each search lists the values in another order. So it draws other points, of the same seed."""
    rng, written = random.Random(search), Plan.from_arguments(LAYERS, []).choices
    return {key: rng.sample(values, len(values)) for key, values in written.items()}


def arguments(side: str, search: int) -> list[str]:
    space = [f"{key}={','.join(values)}" for key, values in choices(search).items()]
    return [*space, f"sweep={{trials: 160, parallel: 1, {SIDES[side]}}}"]


def epochs_until_found(side: str, search: int) -> int:
    """Count the epochs until a trial with such a score has completed, and so can win."""
    plan = Plan.from_arguments(LAYERS, arguments(side, search))
    trained = replaying.epochs(plan, SELECT, lambda point: ALL[name_of(point)])
    for spent, trial in enumerate(trained, 1):
        if trial.status == "completed" and max(trial.scores) >= TARGET:
            return spent
    return EPOCHS * plan.points


def replay() -> None:
    found = {side: [epochs_until_found(side, n) for n in range(200)] for side in SIDES}
    show(f"Epochs until a trial with {TARGET:.2%} has completed, in 200 searches", found, ".0f")


def seconds_until_found(side: str, search: int) -> float:
    folder, started = Path(f"{side}-{search}"), time.perf_counter()
    if side == PEER:
        right = round(TARGET * VALIDATION_SAMPLES)
        script = PEERS / "optuna_hyperband.py"
        return min(LIMIT, timed(script, search, right, json.dumps(choices(search)), LIMIT))
    sweep = start("sweep.py", "-c", CONFIG, "--sweep-dir", folder, *arguments(side, search))

    def is_over() -> bool:
        rows = harness.results(folder) if (folder / "results.csv").exists() else []
        scores = [float(row[SELECT.metric]) for row in rows if row["status"] == "completed"]
        return max(scores, default=0) >= TARGET - 1e-6 or time.perf_counter() - started > LIMIT

    while sweep.poll() is None and not is_over():
        time.sleep(0.1)
    seconds = time.perf_counter() - started
    sweep.send_signal(signal.SIGINT)
    sweep.wait()
    assert is_over(), f"{folder} ended without it"
    return min(LIMIT, seconds)


def live() -> None:
    """Run the first searches of the replay, two commands at a time, each on one core."""
    write_data()
    names = ["halving with TPE", "median pruner", "random search", PEER]
    sides, searches = names * LIVE_SEARCHES, sorted([*range(LIVE_SEARCHES)] * len(names))
    with ThreadPoolExecutor(2) as pool:
        seconds = list(pool.map(seconds_until_found, sides, searches))
    found = {name: seconds[place :: len(names)] for place, name in enumerate(names)}
    show("Seconds from the command", found, ".1f", targets=TARGETS)
    print("  means:", {name: round(statistics.fmean(each), 1) for name, each in found.items()})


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


args = parse_arguments(__doc__, curves, replay, live)
with in_project():
    for part in args.parts:
        if part is not curves:
            ALL, TARGET = stored()
        part()
