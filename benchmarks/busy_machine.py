"""The shipped configs beside one busy process, and what not spinning costs on a quiet machine.

The parts are image, tabular and large_table, which has 100,000 rows. Each takes about 2 minutes.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.datasets import make_friedman1

from comparison import in_turn, spread
from scratch import harness, in_project, parse_arguments, timed


@contextlib.contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            yield
        finally:
            loop.kill()


def compare(config: str, *keys: str, repeats: int = 5) -> None:
    def seconds(_: int, project: str = ".", busy: bool = False) -> tuple[float, float]:
        with contextlib.chdir(project), busy_process() if busy else contextlib.nullcontext():
            shutil.rmtree("run", ignore_errors=True)
            whole = timed("train.py", "-c", f"configs/{config}.yaml", "--run-dir", "run", *keys)
            return whole, harness.record(Path("run"))["seconds"]

    sides = {
        "quiet": partial(seconds),
        "beside a busy process": partial(seconds, busy=True),
        "quiet, the first release": partial(seconds, project="c13cf92/project"),
    }
    found = in_turn(sides, repeats)
    for place, title in enumerate(["the whole command", "without the imports"]):
        print(config, *keys, title)
        times = {name: [each[place] for each in found[name]] for name in found}
        for name, each in times.items():
            ratio = statistics.median(each) / statistics.median(times["quiet"])
            print(f"  {name}: {spread(each)} s, {ratio:.2f} times the first", flush=True)


def image() -> None:
    compare("image", repeats=9)


def tabular() -> None:
    compare("tabular")


def large_table() -> None:
    x, y = make_friedman1(100_000, 20, noise=1.0, random_state=0)
    pd.DataFrame(x.round(4)).add_prefix("x").assign(y=y).to_csv("table.csv", index=False)
    data = f"data={{name: csv, path: {os.path.abspath('table.csv')}, target: y}}"
    compare("tabular", data, "model.rounds=100", repeats=3)


parts = parse_arguments(__doc__, image, tabular, large_table).parts
with in_project():
    harness.released_project("c13cf92")
    for part in parts:
        part()
