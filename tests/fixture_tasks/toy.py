"""A small supervised task with every source of randomness, and faults set by the environment.

TOY_SIGNAL="SIGTERM in training pass 7" sends that signal to the process group in that forward pass.
"""

import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn

from engine import Config, Section, Select, SupervisedTask

passes = Counter()


class Data(Section):
    train: int = 70
    val: int = 21
    test: int = 257
    noise: float = 0.1
    wait: float = 0.0
    path: Path | None = None


class Model(Section):
    hidden: int = 16
    batch_norm: bool = True
    dropout: float = 0.2


class ToyConfig(Config):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/loss")


def fault(name):
    """Faults hit one rank only, if TOY_FAULTY_RANK names it."""
    rank = os.environ.get("RANK", "0")
    return os.environ.get(name) if os.environ.get("TOY_FAULTY_RANK", rank) == rank else None


class Points(torch.utils.data.Dataset):
    def __init__(self, size, seed, noise=0.0, wait=0.0):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.noise, self.wait = noise, wait

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        if self.noise and (reads := fault("TOY_LOG_READS_TO")):
            with open(reads, "a") as file:
                print(index, file=file)
        if torch.utils.data.get_worker_info() and fault("TOY_WORKER_DIES"):
            os.kill(os.getpid(), signal.SIGKILL)
        if torch.utils.data.get_worker_info() and (path := fault("TOY_WORKER_HANGS_WITH_PID_IN")):
            Path(path).write_text(str(os.getpid()))
            time.sleep(120)
        if self.wait:
            time.sleep(self.wait)
        shake = random.random() + np.random.rand() + torch.rand(4) - 1.5
        return self.x[index] + self.noise * shake, int(self.x[index, 0] + self.x[index, 1] > 0)


class Toy(SupervisedTask):
    config: ToyConfig
    splittable = True

    def load_data(self):
        data = self.config.data
        seeds = [int(word) for word in data.path.read_text().split()] if data.path else [0, 1, 2]
        return {
            "train": Points(data.train, seeds[0], data.noise, data.wait),
            "val": Points(data.val, seeds[1]),
            "test": Points(data.test, seeds[2]),
        }

    def build_model(self):
        model = self.config.model
        norm = nn.BatchNorm1d(model.hidden) if model.batch_norm else nn.Identity()
        first = nn.Linear(4, model.hidden)
        return nn.Sequential(
            first, norm, nn.ReLU(), nn.Dropout(model.dropout), nn.Linear(model.hidden, 2)
        )

    def forward(self, model, inputs):
        phase = "training" if torch.is_grad_enabled() else "evaluation"
        passes[phase] += 1
        now = f"{phase} pass {passes[phase]}"
        name, _, when = (fault("TOY_SIGNAL") or "").partition(" in ")
        if when == now:
            os.killpg(0, signal.Signals[name])
        if fault("TOY_RAISE_IN") == now:
            raise ZeroDivisionError("a bug in the task")
        if fault("TOY_HANG_IN") == now:
            print("hanging", flush=True)
            time.sleep(120)
        time.sleep(float(fault("TOY_SECONDS_PER_PASS") or 0))
        time.sleep(float(fault(f"TOY_SECONDS_PER_{phase.upper()}_PASS") or 0))
        outputs = model(inputs)
        fitting = int(fault("TOY_SAMPLES_THAT_FIT") or 0)
        if (fitting and len(inputs) > fitting) or fault("TOY_OOM_IN") == now:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return outputs * float("nan") if fault("TOY_NAN_IN") == now else outputs

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs, targets):
        return {"right": outputs.argmax(1) == targets, "square": (outputs[:, 1] - targets) ** 2}

    def summarize(self, values):
        return {
            "accuracy": values["right"].double().mean(),
            "rmse": values["square"].double().mean().sqrt(),
            "count": len(values["right"]),
        }
