"""`hardware.strategy: ddp`: a process for each device, and each has the whole model."""

import contextlib
import itertools
import zlib
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.errors import RunError
from engine.training.devices import ranks
from engine.training.devices.parallel import Parallel


class Distributed(Parallel):
    """Averages the ranks' gradients: in DDP's backward pass, or else after it."""

    def wrap(self) -> nn.Module:
        """Return the model in DDP, unless the task has its own `train_step`."""
        self.loss_scale = ranks.world_size()
        self.ddp: DistributedDataParallel | None = None
        if self.has_train_step:
            ranks.broadcast(self.model.parameters())
            self.outside_ddp = set(self.model.parameters())
            return self.model
        # DDP's buckets decide the order of its sums, which an exact resume must keep. Looking for
        # unused parameters stops it from regrouping them.
        gpu = [self.device.index] if self.device.type == "cuda" else None
        self.ddp = DistributedDataParallel(self.model, gpu, find_unused_parameters=True)
        # DDP never looks at a frozen parameter again, though the task may thaw it.
        self.outside_ddp = {p for p in self.model.parameters() if not p.requires_grad}
        return self.ddp

    def before_update(self, optimizer_name: str | None) -> None:
        """Give all ranks rank 0's buffers, which DDP does by itself."""
        if self.has_train_step:
            _require_same_on_all_ranks(optimizer_name)
            ranks.broadcast(self.model.buffers())

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Have DDP average the gradients in an update's last backward pass, and in no earlier."""
        return self.ddp.no_sync() if self.ddp and not is_last else contextlib.nullcontext()

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that DDP has not."""
        average_gradients([p for p in parameters if p in self.outside_ddp])

    def after_train_step(self) -> None:
        """Check that no rank is about to make a further update."""
        _require_same_on_all_ranks("the step is over")

    def sum_count(self, count: float) -> float:
        """Return the sum of a number over the ranks."""
        return ranks.all_reduce_sum(count)

    def sum_loss(self, loss: Tensor) -> Tensor:
        """Return the sum of a loss over the ranks, without waiting for the device."""
        total = loss.to(self.device, torch.float64, copy=True)
        dist.all_reduce(total)
        return total.to(loss.dtype)


def _require_same_on_all_ranks(next_update: str | None) -> None:
    code = zlib.crc32(repr(next_update).encode())
    highest, negated_lowest = ranks.all_reduce_max(code, -code)
    if highest != -negated_lowest:
        raise RunError(
            "train_step() made other updates on one rank than on another. Decide by step.number, "
            "a seeded draw or the loss that update() returns."
        )


def average_gradients(parameters: list[nn.Parameter]) -> None:
    """Do DDP's work for these parameters. One that no rank has used keeps None."""
    used = ranks.all_reduce_max(*[p.grad is not None for p in parameters]) if parameters else []
    dense = defaultdict(list)
    for parameter in itertools.compress(parameters, used):
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradient = parameter.grad.div_(ranks.world_size())
        if gradient.is_sparse:
            dist.all_reduce(gradient)
        else:
            dense[gradient.dtype].append(gradient)
    for gradients in dense.values():  # One call for many tensors is much faster.
        flat = torch.cat([each.flatten() for each in gradients])
        dist.all_reduce(flat)
        for each, summed in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
            each.copy_(summed.view(each.shape))
