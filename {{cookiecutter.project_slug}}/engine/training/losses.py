"""The running means of the training loss."""

import math
from typing import Any

import torch
from torch import Tensor

from engine.errors import RunError
from engine.training import ranks


class LossMeter:
    """Losses stay on the device until they are needed, so that a step never waits for it.

    They are then summed step by step and rank by rank, which gives the same bits whenever it is.
    """

    def __init__(self) -> None:
        self.unread: list[tuple[int, Tensor, float]] = []
        self.sums = {"epoch": (0.0, 0.0), "recent": (0.0, 0.0)}  # of loss * count, and of count

    def add(self, step: int, loss: Tensor, count: float) -> None:
        self.unread.append((step, loss, count))

    def read(self) -> None:
        """On all ranks together. Raises if a loss was not finite."""
        if not self.unread:
            return
        unread, self.unread = self.unread, []
        parts = ranks.gather(torch.stack([loss.float() for _, loss, _ in unread]).tolist())
        for (step, _, count), *shares in zip(unread, *parts, strict=True):
            if not math.isfinite(loss := sum(shares)):
                raise diverged(f"The loss is {loss} at step {step}")
            self.sums = {k: (a + loss * count, b + count) for k, (a, b) in self.sums.items()}

    def take_mean(self, span: str) -> float:
        """Over the steps since it was last taken for this span, "epoch" or "recent"."""
        self.read()
        (total, count), self.sums[span] = self.sums[span], (0.0, 0.0)
        return total / count if count else math.nan

    def state_dict(self) -> dict[str, Any]:
        return dict(self.sums)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sums = dict(state)


def diverged(what: str) -> RunError:
    return RunError(
        f"{what}. The checkpoints are from before that. Try a lower optim.lr or train.clip_norm, "
        "and look for NaN in the data."
    )
