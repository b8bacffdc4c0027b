"""`train.ema`: an exponential moving average of the weights and buffers."""

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from engine.training.losses import is_finite

log = logging.getLogger(__name__)


class MovingAverage:
    """Follows a model as torch's AveragedModel with `use_buffers` does, without a second module.

    With no `decay` it does nothing, so the loop need not ask whether there is one.
    """

    def __init__(self, model: nn.Module, decay: float | None, total_steps: int | None) -> None:
        self.model, self.decay = model, decay
        self.average: dict[str, Tensor] = {}  # it begins as the weights after the first step
        # Counters and masks that hold infinity are not averaged. Their present values serve.
        weights = model.state_dict().items() if decay else ()
        tensors = {k: v for k, v in weights if isinstance(v, Tensor) and not v.is_sparse}
        floats = {k: v for k, v in tensors.items() if v.is_floating_point() or v.is_complex()}
        self.names = {k for k, v in floats.items() if is_finite(v)}
        if decay and total_steps and (share := decay**total_steps) > 0.05:
            log.warning(
                f"After this run's {total_steps:,} steps, {share:.0%} of the average is still the "
                "weights of the first. Lower train.ema."
            )

    def _live(self) -> dict[str, Tensor]:
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {name: tensor.detach() for name, tensor in named if name in self.names}

    def update(self) -> None:
        """Move the average towards the model's present weights."""
        if not self.decay:
            return
        averages, targets = [], []
        for name, live in self._live().items():
            live = live.to(torch.promote_types(live.dtype, torch.float32))  # or small moves vanish
            if name not in self.average or self.average[name].shape != live.shape:
                self.average[name] = live.clone()
            averages.append(self.average[name])
            targets.append(live)
        torch._foreach_lerp_(averages, targets, 1 - self.decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for the length of the block."""
        own = {k: v.to("cpu", copy=True) for k, v in self._live().items()} if self.average else {}
        self._put(self.average)
        try:
            yield
        finally:
            self._put(own)

    def _put(self, values: dict[str, Tensor]) -> None:
        for name, live in self._live().items() if values else ():
            live.copy_(values[name])

    def load(self, saved: dict[str, Tensor]) -> None:
        """Continue from the average in last.pt."""
        live = self._live()
        for name, value in saved.items():
            self.average[name] = torch.empty_like(live[name], dtype=value.dtype).copy_(value)
