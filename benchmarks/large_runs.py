"""What must not grow with a run's size: its order, a poll, a checkpoint, a sweep's start."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from comparison import in_turn, spread
from scratch import harness, in_project, parse_arguments, start, timed

LARGE = """
import os, resource, time
import torch
from torch.utils.data import Dataset
from engine import SupervisedTask

class Zeros(Dataset):
    def __len__(self):
        return int(os.environ["SAMPLES"])

    def __getitem__(self, index):
        return torch.zeros(int(os.environ["WIDTH"])), 0

class Large(SupervisedTask):
    def load_data(self):
        self.began = time.perf_counter()
        return {"train": Zeros()}

    def build_model(self):
        return torch.nn.Linear(*[int(os.environ["WIDTH"])] * 2)

    def loss(self, outputs, targets):
        return torch.nn.functional.cross_entropy(outputs, targets)

    def after_step(self, model):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"  step {self.run.step}: {time.perf_counter() - self.began:.1f} s, {peak} MiB")
"""


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def train_large(samples: int, width: int) -> None:
    Path("tasks/large.py").write_text(LARGE)
    Path("large.yaml").write_text("task: large\nloader: {batch_size: 8, num_workers: 0}\n")
    keys = "train={steps_per_epoch: 2, epochs: 2}"
    timed("train.py", "-c", "large.yaml", keys, env={"SAMPLES": str(samples), "WIDTH": str(width)})
    print(*Path("stdout.txt").read_text().splitlines()[:-1], sep="\n")


def code() -> None:
    """A new process each time, so that the imports count."""
    imports = "import time; from pathlib import Path; import engine.storage.provenance; "
    saving = (
        "from engine.storage import code, sources; code.save(Path(F), sources.current_sources()); "
    )
    figures = []
    for number in range(9):
        (folder := Path(f"runs/{number}")).mkdir(parents=True)
        timing = f"F = {str(folder)!r}; t = time.perf_counter(); {saving}"
        command = [sys.executable, "-c", f"{imports}{timing}print(time.perf_counter() - t)"]
        figures.append(float(subprocess.check_output(command)))
    count = sum(path.is_file() for path in folder.rglob("*"))
    print(f"Saving {count} files of code (s): {spread(figures)}")


def order() -> None:
    from engine import Config
    from engine.training.data.batch import training_order

    config, samples = Config.model_validate({"task": "x", "loader": {"batch_size": 8}}), 20_000_000
    sides = {
        "ours": lambda epoch: seconds(lambda: training_order(config, samples, epoch)[0]),
        "torch.randperm": lambda _: seconds(lambda: torch.randperm(samples)),
    }
    for name, figures in in_turn(sides, 5).items():
        print(f"The order of 20 million samples, {name} (s): {spread(figures)}")
    train_large(samples, 2)


def poll() -> None:
    from engine.storage.folders import RunFolder
    from engine.sweep.records.trials import Trial

    for rows in (200, 200_000):
        (folder := Path(f"poll-{rows}")).mkdir()
        trial, figures = Trial(0, RunFolder(folder), {}, 0), []
        with (folder / "metrics.jsonl").open("w", buffering=1) as file:
            for step in range(rows + 200):
                print(json.dumps({"step": step, "val/loss": 1 / (step + 1)}), file=file)
                if step >= rows:
                    figures.append(1e6 * seconds(partial(trial.outline, "val/loss")))
        print(f"A poll with one new row after {rows:,} (µs): {spread(figures[1:], '.0f')}")


def checkpoint() -> None:
    print("100M parameters with Adam, and the first checkpoint after step 2")
    train_large(16, 10_000)


def trials() -> None:
    for count in (10, 10**9):
        keys = ["optim.lr=interval(0.001,0.1)", "sweep.sampler=random", f"sweep.trials={count}"]
        started, folder = time.perf_counter(), Path(f"sweep-{count}")
        driver = start("sweep.py", "-c", "configs/starter.yaml", "--sweep-dir", folder, *keys)
        harness.until((folder / "trials/0/run.json").exists)
        print(f"The first of {count:,} trials starts after {time.perf_counter() - started:.1f} s")
        driver.terminate()
        driver.wait()


args = parse_arguments(__doc__, code, order, poll, checkpoint, trials)
with in_project():
    sys.path.insert(0, os.getcwd())
    for part in args.parts:
        part()
