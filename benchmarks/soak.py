"""Kill training with SIGKILL at 1,000 seeded random moments, and compare it with peace.

Much of the time goes into writing checkpoints, so kills also land inside those writes. Whatever
ends between two kills is compared, and started anew. Runs are forks of a process that has imported
torch, since a kill during that import proves nothing.
"""

import contextlib
import os
import random
import shutil
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from scratch import harness, in_project, parse_arguments, start, timed

OFTEN = "train={checkpoint_every_steps: 3, log_every_steps: 4}"
IMAGE = ["-c", "configs/image.yaml", "data.augment={rotate: 10, shift: 0.1}", "model.hidden=16"]
IMAGE += [OFTEN, "train.accumulate=2", "optim.l2=1e-4", "hardware.threads=1"]
rng = random.Random(0)


def soak(name: str, kills: int, attempt: Callable[[Path, bool], int], runs: str = ".") -> None:
    """`attempt` works in a folder, to be killed or not, and returns how many kills it took."""
    whole, killed = Path(f"{name}-whole"), Path(f"{name}-killed")
    attempt(whole, False)
    done = compared = torn = 0
    while done < kills or killed.exists():
        done += (count := attempt(killed, done < kills))
        torn += any(killed.rglob(".*.partial"))
        if not count:
            for run in [whole] if runs == "." else sorted(whole.glob(runs)):
                harness.assert_same_run(twin := killed / run.relative_to(whole), run)
                assert harness.record(twin)["exact"] and media(twin) == media(run)
                compared += 1
            shutil.rmtree(killed)
    print(f"{name}: {done} kills, {torn} inside a write; {compared} runs bit-identical", flush=True)


def media(run: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in run.glob("media/[0-9]*")}


def train(keys: list[str], ranks: int, folder: Path, is_killed: bool) -> int:
    """Several ranks are started as a Slurm job's are, and killed in a random order."""
    argv = [os.path.abspath("train.py"), *keys, f"--run-dir={folder}"]
    argv += [f"loader.num_workers={rng.randrange(3)}"]
    (log := Path("log.txt")).write_text("")
    Path("store").unlink(missing_ok=True)
    shared = {"WORLD_SIZE": "2", "ENGINE_RANKS_FILE": "store", "GLOO_SOCKET_IFNAME": "lo"}
    places = [shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(ranks)]
    children = [
        warm.start("harness:run_script", argv, output=(log, log), environment=environment)
        for environment in (places if ranks > 1 else [{}])
    ]

    def have_ended() -> bool:
        warm.wait(0)
        return all(child.exit_status is not None for child in children)

    if is_killed:
        sign = rng.choice(["Training in", "Data:", "Data:", "epoch "])
        harness.until(lambda: sign in log.read_text() or have_ended())
        time.sleep(rng.uniform(0, 0.4))
        for child in rng.sample(children, ranks):
            warm.signal(child, signal.SIGKILL)
    harness.until(have_ended, seconds=600)
    if not (statuses := {child.exit_status for child in children}) & {-9} and statuses != {0}:
        sys.exit(log.read_text())
    return -9 in statuses


def run() -> None:
    """Dropout, augmentation, BatchNorm, a cosine schedule, accumulation and L2."""
    soak("run", 350, lambda *given: train([*IMAGE, "train.epochs=40"], 1, *given))


def ranks() -> None:
    soak("ranks", 200, lambda *given: train([*IMAGE, "train.epochs=10"], 2, *given))


def step() -> None:
    """The GAN recipe: two optimizers, a hook that logs images, EMA and epochs of fixed steps."""
    np.savetxt("pixels.csv", np.random.default_rng(0).integers(0, 256, (100, 784)), "%d", ",")
    keys = ["-c", "recipes/gan.yaml", "data.path=pixels.csv", "model.width=4", OFTEN]
    keys += ["train={steps_per_epoch: 10, epochs: 40, ema: 0.9}", "loader.batch_size=8"]
    soak("step", 250, lambda *given: train([*keys, "hardware.threads=1"], 1, *given))


def sweep() -> None:
    """Two trials at a time. Nine kills in ten hit a trial, and the tenth the driver."""

    def attempt(folder: Path, is_killed: bool) -> int:
        keys = [*IMAGE, "train.epochs=15", "loader.num_workers=0", "seed=range(4)"]
        keys += ["sweep={parallel: 2, retries: 999, give_up_after: 999}", f"--sweep-dir={folder}"]
        if not is_killed:
            timed("sweep.py", *keys)
            return 0
        driver, kills = start("sweep.py", *keys), 0
        harness.until(lambda: "Sweeping in" in Path("stderr.txt").read_text())
        while driver.poll() is None:
            time.sleep(rng.uniform(0.1, 0.8))
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(driver.pid)
                trials = [trial for each in process.children() for trial in each.children()]
                if "Best by" not in Path("stderr.txt").read_text() and trials:
                    (process if kills == 9 else rng.choice(trials)).kill()
                    kills += 1
            if kills == 10:
                driver.wait()
        if driver.returncode not in (0, -9):
            sys.exit(Path("stderr.txt").read_text())
        return kills

    soak("sweep", 200, attempt, "trials/*")


args = parse_arguments(__doc__, run, ranks, step, sweep)
with in_project():
    sys.path.insert(0, os.getcwd())
    from engine.process.entry_points import TRIAL_IMPORTS
    from engine.process.launcher import Launcher

    warm: Any = Launcher([*TRIAL_IMPORTS, "engine.cli.train", "tasks.image", "sklearn.datasets"])
    with warm:
        for part in args.parts:
            part()
