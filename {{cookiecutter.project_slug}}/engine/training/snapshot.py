"""Taking back what a forward pass changed, when the pass is abandoned or was only a trial."""

import contextlib
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

import torch
from torch import Tensor, nn

THOROUGH_PASSES = 3  # a momentum encoder does not move until the weights that it follows have
SMALL = 2**14  # elements of a tensor, list or dict that is cheap to copy in every step
_CONTAINERS = {list, dict, set, deque, defaultdict, Counter}


class Snapshot:
    """Copies the attributes of a task and its model's modules, and their tensors' contents.

    Copying every weight in every step would double the memory. So the first few snapshots hold
    everything, on the CPU, and show which tensors a forward pass changes in place, such as a
    codebook. Later ones hold those, and whatever is small and has no gradient.
    """

    def __init__(self, task: object, model: nn.Module) -> None:
        held = [each for each in vars(task).values() if isinstance(each, nn.Module)]  # as a loss
        self.task, self.modules = task, list(nn.ModuleList([model, *held]).modules())[1:]
        self.thorough_passes, self.changing = THOROUGH_PASSES, set[Tensor]()
        self.tensors: list[tuple[Tensor, Tensor, bool]] = []  # with a copy, and `requires_grad`

    def take(self) -> None:
        """Remember the present state."""
        self.tensors, attributes = [], [vars(self.task), *map(vars, self.modules)]
        values = [value for each in attributes for value in each.values()]
        inner = [v for v in values if type(v) in _CONTAINERS and len(v) <= SMALL]
        self.containers = [(each, each.copy()) for each in attributes + inner]
        for module in self.modules:
            values += [*module._buffers.values(), *module._parameters.values()]
        data = {id(value) for value in attributes[0].values()}  # a large tensor of the task is data
        for live in {v for v in values if type(v) in (Tensor, nn.Parameter) and _is_dense(v)}:
            is_cheap = live.numel() <= SMALL and (not live.is_leaf or live.grad is None)
            if is_cheap or live in self.changing or (self.thorough_passes and id(live) not in data):
                where = "cpu" if self.thorough_passes else live.device
                self.tensors.append((live, live.detach().to(where, copy=True), live.requires_grad))

    def note_changes(self) -> None:
        """Learn which tensors the pass has changed. Call it before the optimizer's step."""
        if self.thorough_passes:
            self.thorough_passes -= 1
            self.changing |= {live for live, old, _ in self.tensors if _differs(live, old)}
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
            live.extend(old) if hasattr(live, "extend") else live.update(old)
        for live, old, requires_grad in self.tensors:
            if live.shape != old.shape:  # as a quantization observer's is after its first batch
                live.data = old.to(live.device, copy=True)
            elif _differs(live, old):
                live.data.copy_(old)
            live.requires_grad_(requires_grad)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def _differs(live: Tensor, old: Tensor) -> bool:
    return not torch.equal(live.detach().to(old.device), old)
