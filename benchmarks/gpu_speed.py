"""A small CNN and ResNet-50 on one card, beside a plain loop and Lightning, as a Markdown table.

`make test-gpu` runs it after the checks. Each side runs once, to stay short. It needs neither Hydra
nor cookiecutter, which a GPU node may lack. CHECK_DEVICE=cpu tries the code, at tiny sizes.
"""

import contextlib
import itertools
import json
import os
import platform
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import pynvml
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from scratch import PEERS, harness, timed

sys.path.insert(0, str(harness.TEMPLATE))
sys.path.insert(0, str(PEERS))

from engine.config.sections import Hardware
from engine.training.devices import claims
from engine.training.devices.choosing import torch_build
from gpu_work import WORKS, Work

DEVICE = "cpu" if os.environ.get("CHECK_DEVICE") == "cpu" else "cuda"
TITLES = {"cnn": "Small CNN", "resnet50": "ResNet-50"}
AIMS = {"cnn": 2, "resnet50": 1}  # our speed over the plain loop's


def ours(work: Work) -> dict[str, Any]:
    hardware = {"device": DEVICE, "precision": "bf16" if work.bf16 else "fp32"}
    config = {
        "task": "gpu_task",
        "work": work.model,
        "loader": {"batch_size": work.batch_size},
        "optim": {"name": "adam", "lr": 1e-3},
        "train": {"epochs": work.epochs, "log_every_steps": 100},
        "hardware": hardware | {"channels_last": True},
    }
    Path("work.yaml").write_text(json.dumps(config))
    run = Path("runs", f"ours-{work.model}")
    timed("train.py", "-c", "work.yaml", "--run-dir", run)
    events = EventAccumulator(str(run / "tensorboard"), {"scalars": 0}).Reload()
    last = torch.load(run / "last.pt", mmap=True)
    return {
        "steps": last["step"],
        "parameters": sum(each["exp_avg"].numel() for each in last["optimizer"]["state"].values()),
        "epoch_ends": [event.wall_time for event in events.Scalars("val/loss")],
    }


def peer(side: str, work: Work) -> dict[str, Any]:
    run = Path("runs", f"{side}-{work.model}")
    timed(PEERS / "gpu_loops.py", side, work.model, DEVICE, run)
    result: dict[str, Any] = json.loads((run / "result.json").read_text())
    return result


def row(work: Work) -> str:
    sides = [ours(work), peer("plain", work), peer("lightning", work)]
    if len(done := {(side["steps"], side["parameters"]) for side in sides}) != 1:
        sys.exit(f"The sides differ in their steps or parameters: {done}")
    rates, cells = [], []
    for side in sides:
        seconds = [end - start for start, end in itertools.pairwise(side["epoch_ends"])]
        each = [work.steps * work.batch_size / epoch for epoch in seconds]
        rates.append(statistics.median(each))
        cells.append(f"{rates[-1]:,.0f} ({min(each):,.0f} to {max(each):,.0f})")
    ratio, aim = rates[0] / rates[1], AIMS[work.model]
    verdict = "" if DEVICE == "cpu" else f", {'meets' if ratio >= aim else 'misses'} {aim}"
    title = f"{TITLES[work.model]}, {work.shape[-1]} px, batch {work.batch_size}"
    title += ", bf16" if work.bf16 else ""
    return f"| {title} | {' | '.join(cells)} | {ratio:.2f}{verdict} | {rates[0] / rates[2]:.2f} |"


def take_card() -> str | None:
    """Give all sides the same card, and describe it."""
    if not (cards := claims.usable(Hardware(), claims.survey_for(torch_build()), torch_build())):
        return None
    card = max(cards, key=lambda card: card.free_mb or 0)
    os.environ["CUDA_VISIBLE_DEVICES"] = card.selector or card.uuid
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return f"{card.name}, driver {pynvml.nvmlSystemGetDriverVersion()}"
    return f"{card.name}, driver unknown"


def main() -> None:
    if not (machine := "No GPU: the CPU stands in" if DEVICE == "cpu" else take_card()):
        print("The GPU benchmark is skipped: there is no GPU that this torch can use.")
        return
    print(f"{machine}, torch {torch.__version__}, Python {platform.python_version()}")
    print("Samples a second, with validation and checkpoints, in the epochs after the first.\n")
    print("| Model | Ours | Plain loop | Lightning | Ours / plain | Ours / Lightning |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["XDG_CACHE_HOME"] = f"{folder}/.cache"
        shutil.copytree(harness.TEMPLATE / "engine", "engine")
        Path("tasks").mkdir()
        shutil.copy(PEERS / "gpu_task.py", "tasks")
        for path in (harness.TEMPLATE / "train.py", PEERS / "gpu_work.py", PEERS / "networks.py"):
            shutil.copy(path, ".")
        for work in WORKS[DEVICE].values():
            print(row(work), flush=True)


if __name__ == "__main__":
    main()
