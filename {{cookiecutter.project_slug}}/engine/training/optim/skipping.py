"""`train.skip_nonfinite`: leaving out an update whose loss or gradient is not finite."""

import logging
import math

from torch import Tensor, nn

from engine.training.checkpoints.plain_values import fill
from engine.training.devices import ranks
from engine.training.losses import Diverged

log = logging.getLogger(__name__)


class Skipper:
    """Decides on each update before it is applied, which on a GPU means waiting for it."""

    def __init__(self, model: nn.Module, allowed: int) -> None:
        self.model, self.allowed, self.is_on = model, allowed, bool(allowed)
        self.total = self.in_a_row = 0  # the steps with a skipped update
        self.last_step = -1  # the latest of those
        self.buffers: dict[str, Tensor] = {}

    def before_update(self) -> None:
        """Copy the buffers, since a NaN in the forward pass also gets into BatchNorm's."""
        self.buffers = {name: each.clone() for name, each in self.model.named_buffers()}

    def restore_buffers(self) -> None:
        """Give the buffers the values that they had before the update."""
        for name, buffer in self.model.named_buffers():
            if name in self.buffers:
                fill(buffer, self.buffers[name])

    def skips(self, step: int, loss: Tensor, gradient_norm: Tensor | None) -> bool:
        """Tell whether to leave this update out, or raise if there have been too many."""
        values = [loss] if gradient_norm is None else [loss, gradient_norm]
        if not ranks.all_reduce_max(not all(map(math.isfinite, values)))[0]:
            return False
        self.restore_buffers()
        if step != self.last_step:
            self.in_a_row = self.in_a_row + 1 if step == self.last_step + 1 else 1
            self.total, self.last_step = self.total + 1, step
        if self.in_a_row > self.allowed:
            earlier = f", and in the {self.allowed} before it" if self.allowed else ""
            raise Diverged(f"The loss or the gradient is not finite at step {step}{earlier}.")
        log.warning(f"Step {step} is skipped: its loss or gradient is not finite.")
        return True

    def state_dict(self) -> list[int]:
        """Return the counts."""
        return [self.total, self.in_a_row, self.last_step]

    def load_state_dict(self, state: list[int]) -> None:
        """Continue from the counts."""
        self.total, self.in_a_row, self.last_step = state
