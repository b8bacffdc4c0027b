"""The shipped image config: test accuracy and whole-command time. And the time to a mistake."""

import os
import statistics
from pathlib import Path

from scratch import harness, in_project, timed


def train(name: str, seeds: int, *overrides: str) -> None:
    for seed in range(seeds):
        run = Path(f"{name}-{seed}")
        command = ["train.py", "-c", "configs/image.yaml", "--run-dir", run, f"seed={seed}"]
        seconds = timed(*command, *overrides)
        accuracy = harness.record(run)["metrics"]["test/accuracy"]
        print(f"{name}, seed {seed}: test accuracy {accuracy:.1%} in {seconds:.1f} s", flush=True)


with in_project():
    mistake = ["train.py", "-c", "configs/image.yaml", "optim.lrr=1", "model.hiden=1"]
    median = statistics.median(timed(*mistake, status=2) for _ in range(9))
    print(f"a misspelt key is reported in {median:.2f} s")
    train("digits", 5)
    if "REAL_DATA" in os.environ:
        harness.write_mnist_pngs(Path("mnist"))
        train("mnist", 3, "data.name=folder", "data.path=mnist")
    else:
        print("MNIST is left out: REAL_DATA names no folder with mnist_5k.csv.gz")
