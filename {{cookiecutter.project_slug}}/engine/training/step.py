"""One optimizer step: forward, backward, the L2 penalty, clipping and the update."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.training import nested, optim, ranks
from engine.training.batches import Batch
from engine.training.memory import Splitter
from engine.training.seeding import reseed

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask


class Stepper:
    """Owns the optimizer. `model` stays the bare module; only `wrapped` knows of DDP or compile."""

    def __init__(
        self, task: "SupervisedTask", model: nn.Module, device: torch.device, strategy: str
    ) -> None:
        self.task, self.config, self.device = task, task.config, device
        self.device_type = device.type
        hardware = self.config.hardware
        self.model = model.to(device)
        if hardware.channels_last:
            model.to(memory_format=torch.channels_last)
        self.cards = torch.cuda.device_count() if (strategy, device.type) == ("dp", "cuda") else 0
        self.wrapped: Any = nn.DataParallel(model) if self.cards else model
        self.ddp: DistributedDataParallel | None = None
        self.optimizer = optim.build_optimizer(model, self.config.optim)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.penalised = optim.penalised(model, self.config.optim)
        self.scaler = torch.amp.GradScaler(device.type) if hardware.precision == "fp16" else None
        self.autocast: Any = contextlib.nullcontext
        if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.precision):
            self.autocast = partial(torch.autocast, device.type, dtype)
        batch_norm = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
        self.statistics = _Snapshot(buffer for module in batch_norm for buffer in module.buffers())
        effect = "at a time, accumulated: the effective batch is the same"
        if batch_norm:
            effect += ", but BatchNorm statistics now differ"
        self.splitter = Splitter(effect, hardware.micro_batch, smallest=2 if batch_norm else 1)

    def wrap(self) -> None:
        """Add DDP and torch.compile. Rehearsals come before, where they need no other rank."""
        if ranks.count() > 1:
            # Looking for unused parameters also keeps DDP from regrouping its buckets after the
            # first step. That would change the order of its sums, and a resume would not be exact.
            gpu = [self.device.index] if self.device.type == "cuda" else None
            self.ddp = DistributedDataParallel(self.model, gpu, find_unused_parameters=True)
            self.wrapped = self.ddp
        if self.config.hardware.compile:
            self.wrapped = torch.compile(self.wrapped)

    def step(self, batches: Sequence[Batch], number: int, lr: float) -> Tensor:
        """Returns this rank's part of the mean loss, still on the device."""
        backward = partial(self._backward, number, sum([batch.total for batch in batches]))
        if self.ddp:
            loss = backward(self.splitter.pieces(batches))  # one rank cannot start over alone
        else:
            self.statistics.take()
            loss = self.splitter.run(backward, batches, undo=self.statistics.restore)
        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self.config.optim.l2:
            optim.add_l2_gradient(self.penalised, self.config.optim.l2)
        if self.config.train.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.config.train.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            optim.step(self.optimizer)
        return loss

    def _backward(self, number: int, total: int, pieces: list[Batch]) -> Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        reseed(self.config.seed, "step", number, ranks.rank(), device=self.device_type)
        if len(pieces) == 1:
            return self._backward_piece(pieces[0], total)
        with self.ddp.no_sync() if self.ddp else contextlib.nullcontext():
            losses = [self._backward_piece(piece, total) for piece in pieces[:-1]]
        losses.append(self._backward_piece(pieces[-1], total))  # here the ranks sum their gradients
        return sum(losses[1:], losses[0])

    def _backward_piece(self, piece: Batch, total: int) -> Tensor:
        """Adds to the gradients, and returns the piece's share of the mean loss."""
        inputs, targets = piece.inputs, piece.targets
        # Also on the CPU, dicts and lists are made anew: a task may edit them, and a step repeat.
        if self.device_type != "cpu" or not type(inputs) is type(targets) is Tensor:
            inputs, targets = nested.to_device((inputs, targets), self.device)
        with self.autocast():
            loss = self.task.loss(self.task.forward(self._model_for(piece), inputs), targets)
        loss = loss.mean() if loss.dim() else loss
        share = 0.0 if piece.filler else piece.size / total
        weight = share * ranks.count()  # DDP averages over the ranks, where we need their sum
        weighted = loss if weight == 1 else loss * weight
        (self.scaler.scale(weighted) if self.scaler else weighted).backward()
        return loss.detach() if share == 1 else loss.detach().float() * share

    def _model_for(self, piece: Batch) -> Any:
        """DataParallel could leave a card with one sample, on which BatchNorm cannot train."""
        if self.cards > 1 and self.splitter.smallest > 1:
            each = math.ceil(piece.size / self.cards)
            if each == 1 or piece.size % each == 1:
                return self.model
        return self.wrapped

    def rehearse(self, *batches: Batch) -> None:
        """A step's forward and backward pass without its effects. Only before `wrap`."""
        modules = list(self.model.modules())
        renormed = [m.weight for m in modules if isinstance(m, nn.Embedding) and m.max_norm]
        before = _Snapshot([*self.model.buffers(), *renormed])
        bound = [dict(module._buffers) for module in modules]  # forward may assign new tensors
        shared = [m for m in modules if isinstance(m, nn.SyncBatchNorm) and m.training]
        for norm in shared:
            norm.eval()  # in training it would wait for the other ranks
        self.splitter.run(partial(self._backward, -1, batches[0].total), batches).item()
        for norm in shared:
            norm.train()
        for module, buffers in zip(modules, bound, strict=True):
            module._buffers.update(buffers)
        before.restore()
        self.optimizer.zero_grad()

    def settle_micro_batch(self, batch: Batch) -> None:
        """Under DDP the ranks agree beforehand on a size that fits on all of them."""
        # Stand in for what comes later: DDP's buckets, and the optimizer's two moments.
        copies = 1 if self.optimizer.state else 3
        reserved = [torch.empty_like(parameter) for parameter in self.parameters * copies]
        self.rehearse(*[batch] * min(2, self.config.train.accumulate))  # a second finds gradients
        del reserved
        self.splitter.limit = min(filter(None, ranks.gather(self.splitter.limit)), default=None)

    def l2_penalty(self) -> float:
        return optim.l2_penalty(self.penalised, self.config.optim.l2)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "micro_batch": self.splitter.limit,
            "micro_batch_asked": self.config.hardware.micro_batch,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optim.restore_optimizer(self.optimizer, state["optimizer"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["micro_batch_asked"] == self.config.hardware.micro_batch:
            self.splitter.limit = state["micro_batch"]


class _Snapshot:
    """What a forward pass changes, so that one which is tried or abandoned can be taken back."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        by_type = defaultdict(list)  # one kernel copies all of a type
        for tensor in tensors:
            by_type[tensor.dtype].append(tensor.detach())
        self.pairs = [(live, [each.clone() for each in live]) for live in by_type.values()]

    def take(self) -> None:
        for live, copies in self.pairs:
            torch._foreach_copy_(copies, live)

    def restore(self) -> None:
        for live, copies in self.pairs:
            torch._foreach_copy_(live, copies)
