"""The interface between the step and the devices that it runs on.

`Parallel` itself is the strategy for one device. Each other strategy is a subclass in a file of its
own, which strategies.py names. Any wrapper stays in here, so all other code sees the bare model.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engine.config.sections import Hardware
from engine.task.supervised import Loss
from engine.training.devices.shards import is_finite

_NOTHING = contextlib.nullcontext()


class Parallel:
    """Runs a model on one device."""

    loss_scale = 1  # makes up for a strategy that averages gradients, where the step needs a sum
    has_reentrant_checkpoints: bool | None = None  # DDP finds that out, and last.pt keeps it.
    is_sharded = False  # Then every call of the model takes all ranks.

    def __init__(self, model: nn.Module, device: torch.device, hardware: Hardware) -> None:
        """Put a model that is on the CPU on the device."""
        self.model, self.device, self.hardware = model, device, hardware
        self.compiled: Any = torch.compile if hardware.compile else lambda module: module
        self.place()

    def place(self) -> None:
        """Move the model. This may replace its parameters, so the optimizers are built later."""
        self.model.to(self.device)
        if self.hardware.channels_last:
            self.model.to(memory_format=torch.channels_last)

    def start(self, has_train_step: bool) -> None:
        """Get ready to train. A task's own `train_step` passes by any wrapper."""
        self.has_train_step = has_train_step
        self.wrapped = self.compiled(self.wrap())

    def wrap(self) -> nn.Module:
        """Return the model in this strategy's wrapper."""
        return self.model

    def module_for(self, samples: int) -> Any:
        """Return the module to call with so many samples."""
        return self.wrapped

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that uses the model."""
        return function(*arguments)

    def call_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Do the same for a hook, which may also change the weights."""
        return hook(*arguments)

    def passes_for(self, micro_batches: int) -> int:
        """Return how many passes this rank must make in an update. Further ones do not count."""
        return micro_batches

    def gather_loss(self, loss: Loss) -> Loss:
        """Return the loss of a micro-batch, from what the wrapped model's outputs gave."""
        return loss

    def before_update(self, optimizer_name: str | None) -> None:
        """Get the devices ready for an update's forward passes."""

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Return the context for one micro-batch's forward and backward pass."""
        return _NOTHING

    @contextlib.contextmanager
    def discarding_gradients(self) -> Iterator[None]:
        """Make a backward pass in this block add zeros, whatever it computes."""
        with contextlib.ExitStack() as hooks:
            for parameter in self.model.parameters():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(torch.zeros_like))
            yield

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Combine the gradients that the backward pass has left apart."""

    def after_train_step(self) -> None:
        """End a step in which the task has chosen the updates."""

    def sum_count(self, count: float) -> float:
        """Return the sum of a number over the ranks."""
        return count

    def sum_loss(self, loss: Tensor) -> Tensor:
        """Return the sum of a loss over the ranks, without waiting for the device."""
        return loss

    def has_finite_weights(self) -> bool:
        """Tell whether no weight that learns is NaN or infinite."""
        return all(is_finite(p) for p in self.model.parameters() if p.requires_grad)

    def state_dict(self) -> dict[str, Any]:
        """Return the whole model's state, under the bare model's names."""
        return self.model.state_dict(keep_vars=True)  # So a tied weight is one object.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load what `state_dict` returned, under any strategy."""
        self.model.load_state_dict(state)
