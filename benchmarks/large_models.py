"""Transformers of 100M and 200M parameters beside plain loops: time, memory and FSDP."""

import json
import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from comparison import in_turn, show, spread
from scratch import PEERS, in_project, parse_arguments, start, timed

REPEATS = int(os.environ.get("REPEATS", 3))
OURS = ["train.py", "-c", "large.yaml", "--run-dir", "run"]
CONFIG = """\
task: large
loader: {batch_size: 8}
optim: {name: adamw, lr: 1e-5, weight_decay: 0.01}
train: {epochs: 3}
"""


def measured(arguments: list[str], env: Mapping[str, str], _: int) -> tuple[float, float, float]:
    """Return a whole command's seconds, its peak memory in MiB, and the MiB that it has written."""
    shutil.rmtree("run", ignore_errors=True)
    Path("run").mkdir()
    os.sync()  # The other side's files must not be written in this one's time.
    started = time.perf_counter()
    _, status, usage = os.wait4(start(*arguments, env=env).pid, 0)
    if status:
        sys.exit(Path("stderr.txt").read_text())
    seconds = time.perf_counter() - started
    return seconds, usage.ru_maxrss / 1024, usage.ru_oublock / 2048


def compare(title: str, sides: Mapping[str, list[str]], env: Mapping[str, str]) -> None:
    env = {"LAYERS": "8", "EPOCHS": "3", **env}
    found = in_turn({k: partial(measured, v, env) for k, v in sides.items()}, REPEATS)
    seconds = {name: [each[0] for each in runs] for name, runs in found.items()}
    show(f"{title} (s)", seconds, targets={"a plain loop": 1})
    for name, runs in found.items():
        peak, written = (spread([each[n] for each in runs], ",.0f") for n in (1, 2))
        print(f"  {name}: a peak of {peak} MiB, and {written} MiB written", flush=True)


def whole() -> None:
    peers = {
        "a plain loop": ["large_work.py", "plain"],
        "with fused AdamW": ["large_work.py", "fused"],
    }
    compare("All weights learn", {"ours": OURS, **peers}, {})


def frozen() -> None:
    sides = {"ours": OURS, "ours without frozen weights": [*OURS, "train.save_frozen=false"]}
    compare(
        "Only the head learns",
        sides | {"a plain loop": ["large_work.py", "plain"]},
        {"FROZEN": "1"},
    )


def sharded() -> None:
    """Two ranks with a thread each. A step's time is the median of those after the first."""
    env = {"LAYERS": "16", "EPOCHS": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def steps(launch: Callable[[], object], _: int) -> tuple[float, float]:
        shutil.rmtree("run", ignore_errors=True)
        launch()
        logs = [json.loads(Path(f"steps-{rank}.json").read_text()) for rank in (0, 1)]
        times = [moment for moment, _ in logs[0][:5]]
        spans = [later - earlier for earlier, later in zip(times[1:], times[2:], strict=False)]
        return statistics.median(spans), max(log[4][1] for log in logs)

    def peer() -> None:
        Path("store").unlink(missing_ok=True)
        both = [start("large_work.py", "sharded", env=env | {"RANK": rank}) for rank in "01"]
        if [each.wait() for each in both] != [0, 0]:
            sys.exit(Path("stderr.txt").read_text())

    ours = [*OURS, "train.epochs=1", "hardware={device: cpu, devices: 2, threads: 1}"]
    sides: dict[str, Callable[[], object]] = {
        "ours": partial(timed, *ours, "hardware.strategy=fsdp", env=env),
        "a plain fully_shard loop": peer,
        "ours with DDP": partial(timed, *ours, env=env),
    }
    found = in_turn({name: partial(steps, each) for name, each in sides.items()}, REPEATS)
    seconds = {name: [each[0] for each in runs] for name, runs in found.items()}
    show("A step on two ranks (s)", seconds, targets={"a plain fully_shard loop": 1 / 1.1})
    for name, runs in found.items():
        print(f"  {name}: a rank's peak of {spread([each[1] for each in runs], ',.0f')} MiB")


args = parse_arguments(__doc__, whole, frozen, sharded)
with in_project():
    shutil.copy(PEERS / "large_work.py", ".")
    shutil.copy(PEERS / "large_task.py", "tasks/large.py")
    Path("large.yaml").write_text(CONFIG)
    for part in args.parts:
        part()
