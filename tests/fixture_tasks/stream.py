"""A stream of numbered samples. Each rank writes the numbers that it trains on to seen-RANK.txt.

STREAM_KILL_AFTER_STEP injects a kill. Each read of a sample adds a line to reads.txt.
"""

import os
import random
import signal
from typing import Literal

import torch
from torch import distributed, nn

from engine import Config, Section, SupervisedTask


class Data(Section):
    size: int = 45
    by_worker: bool = False
    by_rank: bool = False
    state: Literal["none", "whole", "lossy", "late", "unloadable"] = "none"
    noise: Literal["global", "own", "unseeded"] = "global"
    one_shot: bool = False
    norm: bool = False


class StreamConfig(Config):
    data: Data = Data()


class Numbers(torch.utils.data.IterableDataset):
    def __init__(self, data, is_training):
        self.data, self.is_training, self.done = data, is_training, 0
        self.own = random.Random(0)

    def __iter__(self):
        numbers, worker = list(range(self.data.size)), torch.utils.data.get_worker_info()
        if self.data.by_rank and distributed.is_initialized():  # in unequal parts
            numbers = numbers[12:] if distributed.get_rank() else numbers[:12]
        if self.data.by_worker and worker:
            numbers = numbers[worker.id :: worker.num_workers]
        draws = {"global": random, "own": self.own, "unseeded": random.Random()}[self.data.noise]
        keeps_place = self.data.state != "none" or self.data.one_shot
        for number in numbers[self.done if keeps_place else 0 :]:
            self.done += 1
            if self.is_training:
                with open("reads.txt", "a") as file:
                    print(number, file=file)
            yield torch.tensor([number / 45, draws.random() * self.is_training]), number
        self.done *= self.data.one_shot


class WithState(Numbers):
    def state_dict(self):
        return {"done": self.done, "own": self.own.getstate()}

    def load_state_dict(self, state):
        if self.data.state == "unloadable" and torch.utils.data.get_worker_info() and state["done"]:
            raise IndexError("as in a shuffled Hugging Face stream with workers")
        # A shuffle buffer that is lost skips samples, but only once it has been filled.
        self.done = state["done"] + 3 * (self.data.state == "late" and state["done"] > 9)
        if self.data.state == "whole":
            self.own.setstate(state["own"])


class Stream(SupervisedTask):
    config: StreamConfig

    def load_data(self):
        data, self.seen = self.config.data, []
        kind = Numbers if data.state == "none" else WithState
        return {"train": kind(data, True), "val": Numbers(data.model_copy(update=PLAIN), False)}

    def build_model(self):
        norm = [nn.BatchNorm1d(2, momentum=1)] if self.config.data.norm else []
        return nn.Sequential(*norm, nn.Linear(2, 2))

    def loss(self, outputs, targets):
        return nn.functional.cross_entropy(outputs, targets % 2)

    def loss_count(self, inputs, targets):  # which no filler batch reaches
        self.seen = self.seen + targets.tolist() if torch.is_grad_enabled() else self.seen
        return len(targets)

    def measure(self, outputs, targets):
        return {"number": targets}

    def summarize(self, values):
        return {"count": len(values["number"]), "different": len(values["number"].unique())}

    def after_step(self, model):
        with open(f"seen-{os.environ.get('RANK', 0)}.txt", "a") as file:
            print(*self.seen, file=file)
        self.seen = []
        if self.run.step == int(os.environ.get("STREAM_KILL_AFTER_STEP", 0)):
            os.kill(os.getpid(), signal.SIGKILL)


PLAIN = {"state": "none", "one_shot": False}
