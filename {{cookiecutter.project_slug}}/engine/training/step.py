"""One optimizer step: forward, backward, the L2 penalty, clipping and the update."""

import contextlib
import math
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
from engine.training.snapshot import Snapshot
from engine.training.weighting import Weighting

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
        self.unknown_to_ddp: list[nn.Parameter] = []
        self.optimizer = optim.build_optimizer(model, self.config.optim)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.penalised = optim.penalised(model, self.config.optim)
        self.built_trainable = {name: p.requires_grad for name, p in model.named_parameters()}
        self.scaler = torch.amp.GradScaler(device.type) if hardware.precision == "fp16" else None
        self.autocast: Any = contextlib.nullcontext
        if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.precision):
            self.autocast = partial(torch.autocast, device.type, dtype)
        self.weighting = Weighting(task)
        self.snapshot = Snapshot(task, model)
        batch_norm = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in model.modules())
        effect = "at a time, accumulated: the effective batch is the same"
        if batch_norm:
            effect += ", but BatchNorm statistics now differ"
        effect += ". If the samples of a batch interact, as in a contrastive loss, this changes "
        effect += "the loss: set splittable = False in the task"
        self.splitter = Splitter(effect, hardware.micro_batch, 1 + batch_norm, task.splittable)

    def wrap(self) -> None:
        """Add DDP and torch.compile. The dry step comes before, where it needs no other rank."""
        if ranks.count() > 1:
            # Looking for unused parameters also keeps DDP from regrouping its buckets after the
            # first step. That would change the order of its sums, and a resume would not be exact.
            gpu = [self.device.index] if self.device.type == "cuda" else None
            now = self._set_trainable(self.built_trainable)  # the same buckets after a resume
            self.ddp = DistributedDataParallel(self.model, gpu, find_unused_parameters=True)
            self.unknown_to_ddp = [p for p in self.model.parameters() if not p.requires_grad]
            self._set_trainable(now)
            self.wrapped = self.ddp
        if self.config.hardware.compile:
            self.wrapped = torch.compile(self.wrapped)

    def step(self, batches: Sequence[Batch], number: int, lr: float) -> tuple[Tensor, float]:
        """Return this rank's part of the mean loss, on the device, and what it is the mean of."""
        self.weighting.warn_of_padding(batches[0])
        backward = partial(self._backward, number, sum([batch.total for batch in batches]))
        if self.ddp:  # one rank cannot start over alone
            result = backward(self.splitter.pieces(batches))
            ranks.average_gradients(self.unknown_to_ddp)  # those that have been thawed since
        else:
            self.snapshot.take()
            result = self.splitter.run(backward, batches, undo=self.snapshot.restore)
            self.snapshot.note_changes()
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
            self.optimizer.step()
        return result

    def _backward(self, number: int, samples: int, pieces: list[Batch]) -> tuple[Tensor, float]:
        for parameter in self.parameters:
            parameter.grad = None
        counts, total = [self.weighting.count(piece) for piece in pieces], float(samples)
        if self.weighting.by_task:
            total = ranks.total(sum(counts)) if self.ddp else sum(counts)
        reseed(self.config.seed, "step", number, ranks.rank(), device=self.device_type)
        *earlier, last = zip(pieces, counts, strict=True)
        if not earlier:
            return self._backward_piece(*last, total), total
        with self.ddp.no_sync() if self.ddp else contextlib.nullcontext():
            losses = [self._backward_piece(*each, total) for each in earlier]
        losses.append(self._backward_piece(*last, total))  # here the ranks sum their gradients
        return sum(losses[1:], losses[0]), total

    def _backward_piece(self, piece: Batch, count: float, total: float) -> Tensor:
        """Add to the gradients, and return the piece's share of the mean loss."""
        inputs, targets = piece.inputs, piece.targets
        # Also on the CPU, dicts and lists are made anew: a task may edit them, and a step repeat.
        if self.device_type != "cpu" or not type(inputs) is type(targets) is Tensor:
            inputs, targets = nested.to_device((inputs, targets), self.device)
        with self.autocast():
            loss = self.task.loss(self.task.forward(self._model_for(piece), inputs), targets)
        if self.cards > 1 and loss.shape == (self.cards,):  # each card has taken its own mean
            loss = loss.mean()
        loss = self.weighting.mean(loss, count)
        if not count:  # the mean of nothing is NaN, yet DDP needs a backward pass of every rank
            with self._zero_gradients():
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            return torch.zeros((), device=loss.device)
        share = count / total
        weight = share * ranks.count()  # DDP averages over the ranks, where we need their sum
        weighted = loss if weight == 1 else loss * weight
        (self.scaler.scale(weighted) if self.scaler else weighted).backward()
        return loss.detach() if share == 1 else loss.detach().float() * share

    @contextlib.contextmanager
    def _zero_gradients(self) -> Iterator[None]:
        hooks = [p.register_hook(torch.zeros_like) for p in self.parameters if p.requires_grad]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _model_for(self, piece: Batch) -> Any:
        """DataParallel could leave a card with one sample, on which BatchNorm cannot train."""
        if self.cards > 1 and self.splitter.smallest > 1:
            each = math.ceil(piece.size / self.cards)
            if each == 1 or piece.size % each == 1:
                return self.model
        return self.wrapped

    def settle_micro_batch(self, batch: Batch) -> None:
        """Have DDP's ranks agree on a size that fits on all, by a step that is then taken back."""
        # Stand in for what comes later: DDP's buckets, and the optimizer's two moments.
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        reserved = [torch.empty_like(p) for p in trainable * (1 if self.optimizer.state else 3)]
        batches = [batch] * min(2, self.config.train.accumulate)  # a second finds gradients
        before = Snapshot(self.task, self.model)
        before.take()
        for module in self.model.modules():
            if isinstance(module, nn.SyncBatchNorm):
                module.eval()  # in training it would wait for the other ranks
        self.splitter.run(partial(self._backward, -1, batch.total), batches)
        before.restore()
        self.optimizer.zero_grad()
        del reserved
        self.splitter.limit = min(filter(None, ranks.gather(self.splitter.limit)), default=None)

    def l2_penalty(self) -> float:
        return optim.l2_penalty(self.penalised, self.config.optim.l2)

    def state_dict(self) -> dict[str, Any]:
        now = self._set_trainable({})
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "micro_batch": self.splitter.limit,
            "micro_batch_asked": self.config.hardware.micro_batch,
            "requires_grad": {k: v for k, v in now.items() if v != self.built_trainable.get(k)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        optim.restore_optimizer(self.optimizer, state["optimizer"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["micro_batch_asked"] == self.config.hardware.micro_batch:
            self.splitter.limit = state["micro_batch"]
        self._set_trainable(state.get("requires_grad", {}))  # thawed or frozen on the way

    def _set_trainable(self, flags: dict[str, bool]) -> dict[str, bool]:
        """Set `requires_grad` by name, and return what it was for every parameter."""
        before = {name: p.requires_grad for name, p in self.model.named_parameters()}
        for name, parameter in self.model.named_parameters():
            if flags.get(name, before[name]) != before[name]:
                parameter.requires_grad_(flags[name])
        return before
