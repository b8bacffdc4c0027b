"""One optimizer step: forward, backward, the L2 penalty, clipping and the update."""

import contextlib
import os
from collections.abc import Iterator, Sequence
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
        hardware = self.config.hardware
        self.model = model.to(device)
        if hardware.channels_last:
            model.to(memory_format=torch.channels_last)
        self.parallel = _parallel(model, device, strategy)
        self.wrapped: Any = torch.compile(self.parallel) if hardware.compile else self.parallel
        self.optimizer = optim.build_optimizer(model, self.config.optim)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.penalised = optim.penalised(model, self.config.optim)
        self.scaler = torch.amp.GradScaler(device.type, enabled=hardware.precision == "fp16")
        self.autocast: Any = contextlib.nullcontext
        if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.precision):
            self.autocast = partial(torch.autocast, device.type, dtype)
        batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
        self.splitter = Splitter(
            "at a time, accumulated: the effective batch is the same"
            + ", but BatchNorm statistics now differ" * batch_norm,
            hardware.micro_batch,
            smallest=2 if batch_norm else 1,
        )

    def step(self, batches: Sequence[Batch], number: int, lr: float) -> Tensor:
        """Returns this rank's part of the mean loss, still on the device."""
        backward = partial(self._backward, self.wrapped, number, sum(b.total for b in batches))
        if isinstance(self.parallel, DistributedDataParallel):
            loss = backward(self.splitter.pieces(batches))  # one rank cannot start over alone
        else:
            loss = self.splitter.run(backward, batches)
        self.scaler.unscale_(self.optimizer)
        if self.config.optim.l2:
            optim.add_l2_gradient(self.penalised, self.config.optim.l2)
        if self.config.train.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.config.train.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss

    def _backward(self, model: Any, number: int, total: int, pieces: list[Batch]) -> Tensor:
        for parameter in self.parameters:
            parameter.grad = None
        reseed(self.config.seed, "step", number, ranks.rank(), device=self.device.type)
        count, losses = ranks.count(), []
        for piece in pieces:
            share = 0.0 if piece.filler else piece.size / total
            last = piece is pieces[-1]
            with contextlib.nullcontext() if last or count == 1 else self.parallel.no_sync():  # type: ignore[operator]
                inputs, targets = nested.to_device(piece[:2], self.device)
                with self.autocast():
                    outputs = self.task.forward(self._for_piece(model, piece), inputs)
                    loss = self.task.loss(outputs, targets)
                loss = loss.mean() if loss.dim() else loss
                # DDP averages over the ranks, where we need the sum of their shares.
                weighted = loss if share * count == 1 else loss * (share * count)
                self.scaler.scale(weighted).backward()
            losses.append(loss.detach() if share == 1 else loss.detach().float() * share)
        return sum(losses[1:], losses[0])

    def _for_piece(self, model: Any, piece: Batch) -> Any:
        """DataParallel could leave a card with one sample, on which BatchNorm cannot train."""
        cards = len(self.parallel.device_ids) if isinstance(self.parallel, nn.DataParallel) else 1
        if cards > 1 and self.splitter.smallest > 1:
            each = -(-piece.size // cards)
            return self.model if each == 1 or piece.size % each == 1 else model
        return model

    def rehearse(self, batch: Batch) -> None:
        """A step's forward and backward pass, without its effects and without the other ranks."""
        alone = self.parallel if isinstance(self.parallel, nn.DataParallel) else self.model
        with _keeping_buffers(self.model):
            self.splitter.run(partial(self._backward, alone, -1, batch.total), [batch]).item()
        self.optimizer.zero_grad()

    def settle_micro_batch(self, batch: Batch) -> None:
        """Under DDP the ranks agree beforehand on a size that fits on all of them."""
        # The optimizer allocates its moments in the first step, so stand in for them.
        moments = [] if self.optimizer.state else [torch.empty_like(p) for p in self.parameters * 2]
        self.rehearse(batch)
        del moments
        self.splitter.limit = min(filter(None, ranks.gather(self.splitter.limit)), default=None)

    def l2_penalty(self) -> float:
        return optim.l2_penalty(self.penalised, self.config.optim.l2)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "micro_batch": self.splitter.limit,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optim.restore_optimizer(self.optimizer, state["optimizer"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        limits = filter(None, [self.splitter.limit, state["micro_batch"]])
        self.splitter.limit = min(limits, default=None)


def _parallel(model: nn.Module, device: torch.device, strategy: str) -> nn.Module:
    if strategy == "ddp":
        # Looking for unused parameters also keeps DDP from regrouping its buckets after the first
        # step. That would change the order of its sums, and a resume would no longer be exact.
        gpu = [device.index] if device.type == "cuda" else None
        return DistributedDataParallel(model, gpu, find_unused_parameters=True)
    if strategy == "dp":
        if device.type != "cuda":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or DataParallel would help itself to them
        return nn.DataParallel(model)
    return model


@contextlib.contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    yield
    for name, buffer in model.named_buffers():
        if name in before:
            buffer.copy_(before[name])
