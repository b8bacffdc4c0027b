"""Taking back what a forward pass changed, when the pass is abandoned or was only a trial."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

THOROUGH_PASSES = 3  # a momentum encoder does not move until the weights that it follows have
SMALL = 2**20  # elements of a buffer that is cheap to copy in every step


class Snapshot:
    """Copies the attributes of a task and its model's modules, and their tensors' contents.

    Copying every weight in every step would double the memory. So the first few snapshots hold
    everything, on the CPU, and show which of the large tensors a forward pass changes in place,
    such as a codebook. Later ones hold those and the small buffers.
    """

    def __init__(self, task: object, model: nn.Module) -> None:
        held = [each for each in vars(task).values() if isinstance(each, nn.Module)]  # as a loss
        self.task, self.modules = task, list(nn.ModuleList([model, *held]).modules())[1:]
        self.thorough_passes = THOROUGH_PASSES
        self.changing: set[Tensor] = set()
        self.containers: list[tuple[Any, Any]] = []  # each beside its shallow copy
        self.trainable: list[tuple[Tensor, bool]] = []
        self.tensors: list[tuple[Tensor, Tensor]] = []

    def take(self) -> None:
        """Remember the present state."""
        self.tensors.clear()
        containers: list[Any] = [vars(self.task)]
        for module in self.modules:
            containers += [vars(module), module._buffers, module._parameters]
        if self.thorough_passes:
            values = [value for each in containers for value in each.values()]
            containers += [value for value in values if type(value) in (list, dict, set)]
            tensors = set(filter(_has_data, values))
            tensors -= {t for t in filter(_has_data, containers[0].values()) if t.numel() > SMALL}
            self.tensors = [(each, each.detach().to("cpu", copy=True)) for each in tensors]
        else:
            buffers: list[Any] = [
                buffer for module in self.modules for buffer in module._buffers.values()
            ]
            small = [each for each in filter(_has_data, buffers) if each.numel() <= SMALL]
            self.tensors = [(each, each.detach().clone()) for each in {*small, *self.changing}]
        self.trainable = [(live, live.requires_grad) for live, _ in self.tensors if live.is_leaf]
        self.containers = [(each, each.copy()) for each in containers]

    def note_changes(self) -> None:
        """Learn which tensors the pass has changed. Call it before the optimizer's step."""
        if self.thorough_passes:
            self.thorough_passes -= 1
            self.changing |= {live for live, old in self.tensors if _differs(live, old)}
            self.tensors = []

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Undo whatever the block changes."""
        self.take()
        yield
        self.restore()

    def restore(self) -> None:
        """Go back to the state that `take` remembered."""
        for live, old in self.containers:
            live.clear()
            live.extend(old) if isinstance(live, list) else live.update(old)
        for live, old in self.tensors:
            if live.shape != old.shape:  # as a quantization observer's is after its first batch
                live.data = old.to(live.device, copy=True)
            elif _differs(live, old):
                live.data.copy_(old)
        for live, flag in self.trainable:
            live.requires_grad_(flag)


def _has_data(value: Any) -> bool:
    """Only plain, dense tensors count: not lazy, sparse or quantized ones."""
    if type(value) not in (Tensor, nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_meta)


def _differs(live: Tensor, old: Tensor) -> bool:
    return not torch.equal(live.detach().to(old.device), old)
