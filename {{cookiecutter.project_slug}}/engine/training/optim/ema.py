"""`train.ema`: an exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from engine.config.sections import Train
from engine.training.devices import shards
from engine.training.devices.shards import is_finite

# The names of a layer's weight and of its singular vectors, in torch's two spectral norms.
_SPECTRAL_NORMS = [
    [f"parametrizations.weight.{name}" for name in ("original", "0._u", "0._v")],
    ["weight_orig", "weight_u", "weight_v"],
]


class MovingAverage:
    """Follows a model as torch's AveragedModel does, without a second module.

    Without `train.ema` it does nothing, so the loop need not ask whether there is one.
    """

    def __init__(self, model: nn.Module, config: Train) -> None:
        self.model, self.decay, self.has_warmup = model, config.ema, config.ema_warmup
        self.average: dict[str, Tensor] = {}  # It begins as the weights after the first step.
        weights = model.state_dict().items() if self.decay else ()
        tensors = {k: v for k, v in weights if isinstance(v, Tensor) and not v.is_sparse}
        floats = {k: v for k, v in tensors.items() if v.is_floating_point() or v.is_complex()}
        self.names = {k for k, v in floats.items() if is_finite(v)}  # A mask may hold infinity.
        if config.ema_buffers == "norms":  # An average of any other buffer may be meaningless.
            buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
            self.names -= {k for k in buffers if not k.endswith(("running_mean", "running_var"))}

    def _live(self) -> dict[str, Tensor]:
        """Return the tensors that are averaged. A weight joins them once it is not frozen."""
        weights = self.model.named_parameters()
        learning = [(name, p) for name, p in weights if p.requires_grad or name in self.average]
        named = [*learning, *self.model.named_buffers()]
        return {name: tensor.detach() for name, tensor in named if name in self.names}

    def add_thawed(self) -> None:
        """Begin the average of the weights that a hook has thawed, before a step moves them."""
        if self.average:
            self._targets()

    def _targets(self) -> dict[str, Tensor]:
        """Return what the average moves towards, and begin it for any that are new."""
        # In fewer than 32 bits, small moves would vanish.
        wide = {
            k: v.to(torch.promote_types(v.dtype, torch.float32)) for k, v in self._live().items()
        }
        for name, live in wide.items():
            if name not in self.average or self.average[name].shape != live.shape:
                self.average[name] = live.clone()
        return wide

    def update(self, step: int) -> None:
        """Move the average towards the model's weights, which have taken so many steps."""
        if not self.decay:
            return
        targets = self._targets()
        decay = min(self.decay, (1 + step) / (10 + step)) if self.has_warmup else self.decay
        averages = [shards.local(self.average[name]) for name in targets]
        torch._foreach_lerp_(averages, list(map(shards.local, targets.values())), 1 - decay)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average into the model for the length of the block."""
        if not self.average:
            yield
            return
        live = {name: buffer.detach() for name, buffer in self.model.named_buffers()} | self._live()
        values = self.average | self._singular_vectors(live)
        own = {name: shards.local(live[name]).to("cpu", copy=True) for name in values}
        for name, value in values.items():
            shards.fill(live[name], value)
        try:
            yield
        finally:
            for name, value in own.items():
                shards.local(live[name]).copy_(value)

    def _singular_vectors(self, live: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return spectral norm's vectors for the averaged weights, by power iteration."""
        found: dict[str, Tensor] = {}
        for path, layer in self.model.named_modules():
            for names in _SPECTRAL_NORMS:
                weight, left, right = (f"{path}.{name}".lstrip(".") for name in names)
                if weight in self.average and left in live and left not in self.average:
                    rows = int(getattr(layer, "transposed", False))  # as in ConvTranspose2d
                    matrix = shards.whole(self.average[weight]).movedim(rows, 0).flatten(1)
                    u = live[left].to(matrix.dtype)
                    for _ in range(50):
                        v = normalize(matrix.T @ u, dim=0)
                        u = normalize(matrix @ v, dim=0)
                    found |= {left: u, right: v}
        return found

    def load(self, saved: dict[str, Tensor]) -> None:
        """Continue from the average in last.pt."""
        live = dict([*self.model.named_parameters(), *self.model.named_buffers()])
        for name, value in saved.items():
            self.average[name] = shards.laid_out_like(live[name], value)
