"""Sweeps, steps and start-up beside Hydra, Lightning and plain PyTorch.

The parts are grid (10 minutes), cnn (3), mlp (4), start (2) and l2 (1).
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from comparison import in_turn, show
from scratch import PEERS, harness, in_project, parse_arguments, timed

sys.path.insert(0, str(harness.TEMPLATE))

from engine.config.layers import read_layers
from engine.config.load import parse
from engine.hardware.budget import cpu_cores
from engine.hardware.threads import COUNT_VARIABLES
from engine.task.discovery import load_config, new_task
from engine.training.optim import optimizers

GRID = {"lr": "0.01,0.001", "model.hidden": "16,32,64", "model.layers": "1,2,3"}
SAME_ACCURACY = 0.015  # the sides draw other weights and orders, so they differ as seeds do
ONE_THREAD = dict.fromkeys(COUNT_VARIABLES, "1")
# What the engine asks of glibc, in `reuse_freed_memory`.
REUSED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(256 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


@dataclass
class Result:
    """What one training run did. The times are `time.time()`."""

    accuracy: float
    steps: int
    parameters: int
    epoch_ends: list[float] = field(default_factory=list)
    first_step: float = 0.0

    def epoch_seconds(self) -> float:
        """After the first epoch, with validation, logging and checkpoints."""
        return (self.epoch_ends[-1] - self.epoch_ends[0]) / (len(self.epoch_ends) - 1)


Measured = tuple[float, list[Result]]  # a figure, and the runs that it comes from


def our_result(run: Path) -> Result:
    """Nothing is added to our side: its times are those in its TensorBoard file."""
    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()
    last = torch.load(run / "last.pt")
    return Result(
        harness.record(run)["metrics"]["test/accuracy"],
        last["step"],
        sum(state["exp_avg"].numel() for state in last["optimizer"]["state"].values()),
        [event.wall_time for event in events.Scalars("val/accuracy")],
        events.Scalars("train/lr")[0].wall_time,
    )


def peer_results(folder: str) -> list[Result]:
    return [Result(**json.loads(path.read_text())) for path in Path(folder).rglob("result.json")]


def train(config: str, run: str, *keys: str) -> Result:
    timed("train.py", "-c", config, "--run-dir", run, f"hardware.device={args.device}", *keys)
    return our_result(Path(run))


def peer(script: str, run: str, *keys: str, env: Mapping[str, str] = {}) -> Result:
    timed(PEERS / script, f"hydra.run.dir={run}", f"device={args.device}", *keys, env=env)
    return peer_results(run)[0]


def share_data(config: str, *keys: str) -> str:
    """Our task's own splits, as tensors that a peer can use as they are. Returns the peers' key."""
    task: Any = new_task(load_config(parse(read_layers(Path(config), keys)[0])))
    data = {}
    for split, dataset in task.load_data().items():
        inputs, targets = torch.utils.data.default_collate(list(dataset))
        data[split] = (inputs / 255 if inputs.dtype == torch.uint8 else inputs, targets)
    torch.save(data, "data.pt")
    return f"data={Path('data.pt').absolute()}"


def compare(
    title: str, sides: Mapping[str, Callable[[int], Measured]], repeats: int, **showing: Any
) -> dict[str, list[float]]:
    """Return the figures. Ends the benchmark unless every side did the same work equally well."""
    measured = in_turn(sides, repeats)
    figures = {name: [each[0] for each in measured[name]] for name in sides}
    show(title, figures, **showing)
    runs = {name: [run for _, each in measured[name] for run in each] for name in sides}
    work = {name: sorted((run.parameters, run.steps) for run in runs[name]) for name in sides}
    if any(each != work["ours"] for each in work.values()):
        counts = {name: Counter(each) for name, each in work.items()}
        sys.exit(f"The sides differ in their parameters or steps: {counts}")
    accuracy = {name: statistics.fmean(run.accuracy for run in runs[name]) for name in sides}
    print("  mean test accuracy:", ", ".join(f"{k} {v:.1%}" for k, v in accuracy.items()))
    if max(accuracy.values()) - min(accuracy.values()) > SAME_ACCURACY:
        sys.exit("The sides do not reach the same quality.")
    return figures


def grid() -> None:
    """Our own task, and the peer's script as it is, beside Hydra's ways to sweep that script."""
    script, data = str(PEERS / "plain_loop.py"), share_data("configs/image.yaml")
    fixed = [script, data, f"device={args.device}"]
    space, cores = [f"{key}={values}" for key, values in GRID.items()], cpu_cores()
    outputs = Path(".peers")  # It is hidden, or each trial of the script would get a copy.

    def ours(seed: int) -> Measured:
        folder = Path(f"grid-{seed}")
        keys = [f"optim.{space[0]}", *space[1:], f"hardware.device={args.device}", f"seed={seed}"]
        keys += ["sweep.parallel=2", "sweep.trials_per_gpu=2"]
        seconds = timed("sweep.py", "-c", "configs/image.yaml", "--sweep-dir", folder, *keys)
        return seconds, [our_result(run) for run in folder.glob("trials/*")]

    def as_a_script(seed: int) -> Measured:
        metrics = {"val/accuracy": {"tensorboard": "val/accuracy"}}
        config: dict[str, Any] = {"task": "script", "select": {"metric": "val/accuracy"}}
        config["script"] = {"command": ["python", *fixed], "style": "hydra", "metrics": metrics}
        Path("script.yaml").write_text(json.dumps(config))
        keys = [f"args.{each}" for each in [*space, f"seed={seed}", "hydra.run.dir={trial_dir}"]]
        keys += [f"hardware.device={args.device}", "sweep.parallel=2", "sweep.trials_per_gpu=2"]
        seconds = timed("sweep.py", "-c", "script.yaml", "--sweep-dir", f"script-{seed}", *keys)
        return seconds, peer_results(f"script-{seed}/trials")

    def multirun(name: str, launcher: list[str], seed: int) -> Measured:
        keys = [*space, f"seed={seed}", f"hydra.sweep.dir={outputs}/{name}-{seed}", *launcher]
        return timed(*fixed, *keys, "--multirun"), peer_results(f"{outputs}/{name}-{seed}")

    def fresh(seed: int) -> Measured:
        def trial(point: tuple[str, ...]) -> None:
            keys = [f"{key}={value}" for key, value in zip(GRID, point, strict=True)]
            keys += [f"seed={seed}", f"hydra.run.dir={outputs}/fresh-{seed}/{'-'.join(point)}"]
            threads = {"OMP_NUM_THREADS": str(max(1, cores // 2))}  # as joblib's workers get
            subprocess.run([sys.executable, *fixed, *keys], env=os.environ | threads, check=True)

        started = time.perf_counter()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(trial, itertools.product(*(each.split(",") for each in GRID.values()))))
        return time.perf_counter() - started, peer_results(f"{outputs}/fresh-{seed}")

    def bare(seed: int) -> Measured:
        folder, variables = outputs / f"bare-{seed}", ONE_THREAD | REUSED_MEMORY
        keys = "data.pt", args.device, seed, folder, *GRID.values()
        return timed(PEERS / "bare_grid.py", *keys, env=variables), peer_results(str(folder))

    joblib = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    sides: dict[str, Callable[[int], Measured]] = {
        "ours": ours,
        "ours, on the script": as_a_script,
        "Hydra": partial(multirun, "hydra", []),
        "Hydra with joblib": partial(multirun, "joblib", joblib),
        "fresh interpreters": fresh,
        "the arithmetic alone": bare,
    }
    targets = {"Hydra": 2, "Hydra with joblib": 1, "fresh interpreters": 3}
    seconds = compare("18 trials, whole command (s)", sides, args.repeats or 3, targets=targets)
    del seconds["ours"]
    show("The same script, unchanged", seconds, targets={"Hydra": 1.2, "fresh interpreters": 1.7})


def cnn() -> None:
    if "REAL_DATA" in os.environ:
        table = np.loadtxt(Path(os.environ["REAL_DATA"], "mnist_5k.csv.gz"), "u1", delimiter=",")
        images, labels = table[:, :-1].reshape(-1, 28, 28), table[:, -1]
    else:
        print("The 8x8 digits are enlarged: REAL_DATA names no folder with mnist_5k.csv.gz")
        from sklearn.datasets import load_digits

        digits = load_digits()
        images = np.pad(np.kron(digits.images * 15, np.ones((1, 3, 3))), [(0, 0), (2, 2), (2, 2)])
        labels = digits.target
    harness.write_idx_files(Path("data/MNIST/raw"), images, labels, is_test=slice(0, None, 5))
    data, epochs = share_data("configs/image.yaml", "data.name=mnist"), 8
    samples = len(torch.load("data.pt")["train"][1])

    def ours(seed: int) -> Measured:
        keys = ["data.name=mnist", f"train.epochs={epochs}", f"seed={seed}"]
        run = train("configs/image.yaml", f"cnn-{seed}", *keys)
        return samples / run.epoch_seconds(), [run]

    def plain(seed: int) -> Measured:
        run = peer("plain_loop.py", f"plain-{seed}", data, f"epochs={epochs}", f"seed={seed}")
        return samples / run.epoch_seconds(), [run]

    title, sides = "28x28 CNN (samples a second)", {"ours": ours, "plain loop": plain}
    compare(title, sides, args.repeats or 5, style=",.0f", rates=True, targets={"plain loop": 1.3})


def mlp() -> None:
    """Each side has one thread, which suits so small a model, and validates in one batch."""
    size, epochs = "data.samples=50000", 20
    data = share_data("configs/starter.yaml", size)

    def a_step(run: Result) -> Measured:
        return 1e6 * run.epoch_seconds() * epochs / run.steps, [run]

    def ours(name: str, keys: list[str], seed: int) -> Measured:
        keys = [*keys, size, f"train.epochs={epochs}", f"seed={seed}"]
        return a_step(train("configs/starter.yaml", f"{name}-{seed}", *keys))

    def lightning(seed: int) -> Measured:
        keys = [data, "lr=0.01", f"epochs={epochs}", f"seed={seed}"]
        keys += ["eval_batch_size=10000"]
        return a_step(peer("lightning_trainer.py", f"lightning-{seed}", *keys, env=ONE_THREAD))

    def tuned(seed: int) -> Measured:
        arguments = ["data.pt", args.device, epochs, seed, f"tuned-{seed}"]
        timed(PEERS / "tuned_loop.py", *arguments, env=ONE_THREAD | REUSED_MEMORY)
        return a_step(peer_results(f"tuned-{seed}")[0])

    sides: dict[str, Callable[[int], Measured]] = {
        "ours": partial(ours, "mlp", ["hardware.threads=1", "loader.eval_batch_size=10000"]),
        "hand-tuned loop": tuned,
        "ours without those two keys": partial(ours, "default", []),
        "Lightning": lightning,
    }
    targets = {"Lightning": 3, "hand-tuned loop": 0.9}
    compare("Small MLP (µs a step)", sides, args.repeats or 3, style=",.0f", targets=targets)


def start() -> None:
    data = share_data("configs/starter.yaml")

    def ours(seed: int) -> Measured:
        started, keys = time.time(), ["train.log_every_steps=1", f"seed={seed}"]
        run = train("configs/starter.yaml", f"start-{seed}", *keys)
        return run.first_step - started, [run]

    def lightning(seed: int) -> Measured:
        started, keys = time.time(), [data, "lr=0.01", "epochs=20", f"seed={seed}"]
        run = peer("lightning_trainer.py", f"started-{seed}", *keys)
        return run.first_step - started, [run]

    title, sides = "Command start to first step (s)", {"ours": ours, "Lightning": lightning}
    compare(title, sides, args.repeats or 5, targets={"Lightning": 1})


def l2() -> None:
    """The penalty's gradient, added to gradients that are there already.

    We need its value only for a logged row, where autograd has to compute it in every step.
    """
    parameters, alpha = list(torchvision.models.resnet18().to(args.device).parameters()), 1e-4

    def ours() -> None:
        optimizers.add_l2_gradient(parameters, alpha)

    def logged() -> float:
        ours()
        return optimizers.l2_penalty(parameters, alpha)

    def autograd() -> torch.Tensor:
        penalty = alpha * torch.stack([w.norm() ** 2 for w in parameters]).sum()
        penalty.backward()
        return penalty.detach()

    def outcome(side: Callable[[], Any]) -> tuple[float, list[Any]]:
        for w in parameters:
            w.grad = torch.full_like(w, alpha)
        return float(side()), [w.grad for w in parameters]

    def milliseconds(side: Callable[[], object], repeat: int) -> float:
        started = time.perf_counter()
        for _ in range(20):
            side()
        parameters[-1].sum().item()  # waits for the device
        return (time.perf_counter() - started) * 1e3 / 20

    torch.testing.assert_close(outcome(logged), outcome(autograd), rtol=1e-4, atol=1e-9)
    named = {"ours": ours, "ours with the value": logged, "autograd": autograd}
    sides = {name: partial(milliseconds, side) for name, side in named.items()}
    show("L2 on ResNet-18 (ms)", in_turn(sides, args.repeats or 7), targets={"autograd": 5})


args = parse_arguments(__doc__, grid, cnn, mlp, start, l2, on_any_device=True)
if args.device == "cuda":  # one card for all sides, or our trials would spread over several
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
with in_project():
    for part in args.parts:
        part()
