"""`hardware.strategy: ddp`: a process for each device, and each has the whole model."""

import contextlib
import zlib
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.errors import RunError
from engine.task import nested
from engine.task.supervised import Loss
from engine.training.devices import ranks
from engine.training.devices.parallel import Parallel

BUCKET_BYTES = 2**26
_TABLES = nn.Embedding | nn.EmbeddingBag  # NCCL, and so DDP, refuses their sparse gradients.
_UNUSED, _DENSE, _SPARSE = range(3)


class Distributed(Parallel):
    """Averages the ranks' gradients: in DDP's backward pass where that works, or else after it.

    DDP cannot send a sparse buffer. It does not see the calls of a `train_step`, nor into a model's
    reentrant checkpoints. A run's first update shows whether it has those, so it goes without DDP.
    """

    def wrap(self) -> nn.Module:
        """Begin with the bare model."""
        self.loss_scale = ranks.world_size()
        ranks.broadcast(self.model.parameters())
        self.ddp: DistributedDataParallel | None = None
        # DDP never looks at a frozen parameter again, though the task may thaw it.
        learning = {p for p in self.model.parameters() if p.requires_grad}
        tables = [m for m in self.model.modules() if isinstance(m, _TABLES) and m.sparse]
        is_sparse = any(each.layout != torch.strided for each in self.model.buffers())
        self.for_ddp = (
            set() if self.has_train_step or is_sparse else learning - {m.weight for m in tables}
        )
        self.has_seen_reentrant = False
        return self.model

    def before_update(self, optimizer_name: str | None) -> None:
        """Start DDP if it is time. Without it, give all ranks rank 0's buffers, as it does."""
        if self.has_train_step:
            _require_same_on_all_ranks(optimizer_name)
        if not self.ddp and self.for_ddp and self.has_reentrant_checkpoints is False:
            self._start_ddp()
        if not self.ddp:
            ranks.broadcast(self.model.buffers())

    def _start_ddp(self) -> None:
        """Give DDP the same parameters at whichever step it starts."""
        now = {p: p.requires_grad for p in self.model.parameters()}
        for parameter in now:
            parameter.requires_grad_(parameter in self.for_ddp)
        # DDP's buckets decide the order of its sums, which an exact resume must keep. Looking for
        # unused parameters stops it from regrouping them.
        gpu = [self.device.index] if self.device.type == "cuda" else None
        self.ddp = DistributedDataParallel(self.model, gpu, find_unused_parameters=True)
        self.wrapped = self.compiled(self.ddp)
        for parameter, requires_grad in now.items():
            parameter.requires_grad_(requires_grad)

    def gather_loss(self, loss: Loss) -> Loss:
        """Return the loss as it is, after a look at the first update's graph."""
        if self.has_reentrant_checkpoints is None:
            self.has_seen_reentrant |= _has_reentrant_checkpoint(loss)
        return loss

    def accumulating(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Have DDP average the gradients in an update's last backward pass, and in no earlier."""
        return self.ddp.no_sync() if self.ddp and not is_last else contextlib.nullcontext()

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that DDP has not."""
        average_gradients([p for p in parameters if not self.ddp or p not in self.for_ddp])
        if self.has_reentrant_checkpoints is None:
            self.has_reentrant_checkpoints = bool(ranks.all_reduce_max(self.has_seen_reentrant)[0])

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


def _has_reentrant_checkpoint(loss: Loss) -> bool:
    pending, seen = [each.grad_fn for each in nested.tensors(loss)], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return any("Checkpoint" in node.name() for node in seen)


def _require_same_on_all_ranks(next_update: str | None) -> None:
    if not ranks.all_equal(zlib.crc32(repr(next_update).encode())):
        raise RunError(
            "train_step() made other updates on one rank than on another. Decide by step.number, "
            "a seeded draw or the loss that update() returns."
        )


def average_gradients(parameters: list[nn.Parameter]) -> None:
    """Do DDP's work for these parameters. One that no rank has used keeps None."""
    own = [
        _UNUSED if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in parameters
    ]
    buckets = defaultdict[torch.dtype, list[Tensor]](list)
    for parameter, kind in zip(parameters, ranks.all_reduce_max(*own) if own else [], strict=True):
        if kind == _UNUSED:
            continue
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if kind == _SPARSE else zeros
        gradient = parameter.grad.div_(ranks.world_size())
        if kind == _SPARSE:  # On the CPU it goes over gloo.
            dist.all_reduce(on_cpu := gradient.cpu())
            parameter.grad = on_cpu.to(parameter.device)
            continue
        buckets[gradient.dtype].append(gradient)
        if sum(each.nbytes for each in buckets[gradient.dtype]) > BUCKET_BYTES:
            _sum_together(buckets.pop(gradient.dtype))
    for gradients in buckets.values():
        _sum_together(gradients)


def _sum_together(gradients: list[Tensor]) -> None:
    """Sum tensors over the ranks in one call, which is much faster than a call for each."""
    flat = torch.cat([each.flatten() for each in gradients])
    dist.all_reduce(flat)
    for each, summed in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        each.copy_(summed.view(each.shape))
