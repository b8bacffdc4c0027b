"""The default forecast on M4, beside the naive one, a plain LightGBM and mlforecast.

REAL_DATA names a folder whose m4/ holds Hourly-train.csv.gz, Hourly-test.csv.gz, and the same for
Weekly. The parts are hourly and weekly, of about two minutes each.
"""

import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scratch import PEERS, in_project, parse_arguments, timed

TARGET = 0.75  # of the naive forecast's sMAPE
# mlforecast declares that it needs pandas 2, so it cannot be among the project's packages.
MLFORECAST = ["mlforecast==1.1.0", "coreforecast", "utilsforecast", "narwhals", "pandas<3"]


def smape(truth: Any, forecast: Any) -> float:
    return float(np.mean(200 * np.abs(truth - forecast) / (np.abs(truth) + np.abs(forecast))))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compare(name: str, season: int, naive_season: int, frequency: str) -> None:
    """M4 has no dates, so ours gets the times once as numbers and once as made-up dates."""
    folder = Path(os.environ["REAL_DATA"], "m4")
    past, future = (
        pd.read_csv(folder / f"{name}-{part}.csv.gz", index_col=0).sort_index()
        for part in ("train", "test")
    )
    series, truth = {name: row.dropna().to_numpy() for name, row in past.iterrows()}, future.values
    horizon = truth.shape[1]
    table = pd.concat(
        pd.DataFrame({"id": name, "time": range(len(y)), "y": y}) for name, y in series.items()
    )
    table.to_csv("numbered.csv", index=False)
    dates = pd.date_range("1970-01-04", periods=table.time.max() + 1, freq=frequency)
    table.assign(time=dates[table.time]).to_csv("dated.csv", index=False)
    naive = smape(truth, np.array([np.resize(y[-naive_season:], horizon) for y in series.values()]))
    print(f"{name}: {len(series)} series, {horizon} steps\n  naive: sMAPE {naive:.2f}")

    def ours(path: str) -> list[list[object]]:
        keys = ["data.name=csv", f"data.path={path}", "data.target=y", "data.time=time"]
        keys += ["data.group=id", f"data.horizon={horizon}", "--run-dir", f"{name}-{path}"]
        return [["train.py", "-c", "configs/tabular.yaml", *keys], ["predict.py", keys[-1], path]]

    sides = {"ours, numbered": ours("numbered.csv"), "ours, dated": ours("dated.csv")}
    for peer in ("plain", "mlforecast"):
        sides[peer] = [[PEERS / "forecasters.py", peer, "numbered.csv", horizon, season]]
    for side, commands in sides.items():
        before, env = cpu_seconds(), {"PYTHONPATH": "mlforecast"} if side == "mlforecast" else {}
        seconds = sum(timed(*command, env=env) for command in commands)
        found = pd.read_csv("stdout.txt").sort_values("id", kind="stable").prediction.to_numpy()
        score = smape(truth.ravel(), found)
        line = f"  {side}: sMAPE {score:.2f}, {score / naive:.2f} of the naive one's"
        if side.startswith("ours"):
            line += f", which {'meets' if score <= TARGET * naive else 'MISSES'} {TARGET}"
        print(f"{line}; {seconds:.0f} s, and {cpu_seconds() - before:.0f} s of CPU", flush=True)


def hourly() -> None:
    compare("Hourly", season=24, naive_season=24, frequency="h")


def weekly() -> None:
    compare("Weekly", season=52, naive_season=1, frequency="W")


parts = parse_arguments(__doc__, hourly, weekly).parts
if "REAL_DATA" not in os.environ:
    print("The forecasts are left out: REAL_DATA names no folder with m4/")
    sys.exit()
with in_project():
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "mlforecast"]
    subprocess.run([*install, *MLFORECAST, "pytz", "tzdata"], check=True)
    for part in parts:
        part()
