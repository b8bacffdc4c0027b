"""The tabular task: beside RandomizedSearchCV, at a million rows, and over many groups.

The parts are search (10 minutes), scale (3), groups (2) and weather (1).
"""

import json
import os
import statistics
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from comparison import in_turn, show
from scratch import PEERS, harness, in_project, parse_arguments, start, timed

SWEEP = ["sweep.py", "-c", "configs/sweeps/tabular.yaml"]
DATA = ["data.name=csv", "data.path=table.csv", "data.target=y", "data.time=date"]
ROUNDS = 100  # the default of LightGBM's scikit-learn estimators


def write_table(rows: int, groups: int = 0) -> None:
    """20 numbers a row, five of which decide the target: Friedman's first problem."""
    from sklearn.datasets import make_friedman1

    x, y = make_friedman1(rows, 20, noise=1.0, random_state=0)
    frame = pd.DataFrame(x.round(4)).add_prefix("x").assign(y=y.round(4))
    frame["date"] = np.datetime64("2020-01-01") + np.arange(rows) * 1200 // rows
    if groups:
        frame["ticker"] = [f"T{row % groups}" for row in range(rows)]
    frame.to_csv("table.csv", index=False)


def search() -> None:
    """The shipped 30 trials. The peer cannot stop early, so that is turned off here too."""
    keys, scores = [*DATA, f"model.rounds={ROUNDS}", "model.patience=null"], {}

    def ours(repeat: int) -> float:
        write_table(100_000)  # anew, so that no run finds it in the cache
        seconds = timed(*SWEEP, "--sweep-dir", repeat, *keys)
        scores["ours"] = json.loads(Path("stdout.txt").read_text())["best"]["metrics"]["test/rmse"]
        return seconds

    def peer(repeat: int) -> float:
        """On the points that our first sweep drew. Each of ours draws the same."""
        seconds = timed(PEERS / "sklearn_search.py", "table.csv", "0/results.csv", ROUNDS)
        scores["scikit-learn"] = float(Path("stdout.txt").read_text())
        return seconds

    show("30 trials, whole command (s)", in_turn({"ours": ours, "scikit-learn": peer}))
    print("  test RMSE:", ", ".join(f"{name} {score:.3f}" for name, score in scores.items()))


def scale() -> None:
    for rows in (100_000, 300_000, 1_000_000):
        write_table(rows)
        keys = [*DATA, "model.rounds=100", "model.patience=null"]
        seconds = timed("train.py", "-c", "configs/tabular.yaml", "--run-dir", rows, *keys)
        peak = harness.record(Path(str(rows)))["peak_memory_mb"]
        print(f"{rows:,} rows: {seconds:.1f} s, peak {peak:,.0f} MiB")


def groups() -> None:
    write_table(24_000, groups=20)
    keys = [*DATA, "data.group=ticker", "sweep.trials=10", "model.rounds=100"]
    keys += ["model.num_leaves=31", "model.max_depth=6"]  # so that the trials need the same
    sweep = start(*SWEEP, "--sweep-dir", "groups", *keys)
    driver, sizes, seen = psutil.Process(sweep.pid), [], set()
    while sweep.poll() is None:
        seen |= set(driver.children(recursive=True))
        if Path("groups/results.csv").exists() and (size := driver.memory_info().rss):
            sizes.append(size / 2**20)
        time.sleep(0.05)
    rows = harness.results(Path("groups"))
    peaks = [float(row["peak_memory_mb"]) for row in rows if row["status"] == "completed"]
    print(f"{len(peaks)} trials completed, {len(list(Path('groups').rglob('model.txt')))} models")
    first, last = statistics.fmean(peaks[:20]), statistics.fmean(peaks[-20:])
    print(f"a trial's peak: {first:.0f} MiB in the first 20, {last:.0f} in the last 20")
    print(f"the driver: {sizes[0]:.1f} MiB at first, at most {max(sizes):.1f}")
    print(f"processes left: {sum(map(harness.alive, seen))} of {len(seen)} seen")


def weather() -> None:
    if "REAL_DATA" not in os.environ:
        return print("The weather is left out: REAL_DATA names no folder with weather.csv")
    keys = [f"data.path={os.environ['REAL_DATA']}/weather.csv", "data.target=temp_max"]
    keys += ["data.horizon=1", "data.lags=[1,2,7]", "data.windows=[7,28]"]
    seconds = timed(*SWEEP, "--sweep-dir", "weather", *DATA, *keys, "data.group=location")
    for row in harness.results(Path("weather"), "best.csv"):
        ours, naive = (float(row[f"test/{name}"]) for name in ("rmse", "baseline_rmse"))
        print(f"{row['group']}: tomorrow's test RMSE {ours:.2f}, today's value's {naive:.2f}")
    print(f"both cities in {seconds:.0f} s")


parts = parse_arguments(__doc__, search, scale, groups, weather).parts
with in_project():
    for part in parts:
        part()
