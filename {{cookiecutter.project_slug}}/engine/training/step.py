"""One optimizer step: forward, backward, the L2 penalty, clipping and the update.

A step learns from `train.accumulate` batches. Each may be cut into pieces (micro-batches) to fit in
memory, and under DDP each rank has only its part of it. Every piece's mean loss is weighted by its
share of the step, so the gradients are those of one large batch, but for BatchNorm and dropout.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.task import nested
from engine.task.supervised import SupervisedHooks
from engine.training import optimizers
from engine.training.data.batch import Batch
from engine.training.data.seeding import reseed
from engine.training.devices import ranks
from engine.training.losses import Weighting
from engine.training.snapshot import Snapshot
from engine.training.splitting import training_splitter
from engine.training.wrappers import WrappedModel


class Stepper:
    """Owns the optimizer, and takes steps on a model that is on its device already."""

    def __init__(
        self, task: SupervisedHooks, model: nn.Module, strategy: str, weighting: Weighting
    ) -> None:
        self.task, self.config, self.model, self.weighting = task, task.config, model, weighting
        self.wrapped = WrappedModel(model, self.config.hardware, strategy)  # DDP, compile, autocast
        self.device = self.wrapped.device
        self.optimizer = optimizers.build_optimizer(model, self.config.optim)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.penalised = optimizers.penalised(model, self.config.optim)
        is_fp16 = self.config.hardware.precision == "fp16"  # its small gradients need scaling up
        self.scaler = torch.amp.GradScaler(self.device.type) if is_fp16 else None
        self.splitter = training_splitter(task, model)
        self.snapshot = Snapshot(task, model)

    def step(self, batches: Sequence[Batch], number: int, lr: float) -> tuple[Tensor, float]:
        """Take the run's step `number`.

        Returns this rank's share of the step's mean loss, still on the device, and the number of
        samples (or of what `loss_count` counts) in the whole step.
        """
        self.weighting.warn_of_uncounted_padding(batches[0])
        compute = partial(self._compute_gradients, number, sum([b.global_size for b in batches]))
        if ranks.world_size() > 1:  # no rank can retry alone, so lack of memory ends the run
            result = compute(self.splitter.pieces(batches))
        else:  # out of memory, undo what the forward pass changed, and retry in smaller pieces
            self.snapshot.take()  # of buffers and attributes
            result = self.splitter.run(compute, batches, undo=self.snapshot.restore)
            self.snapshot.note_changes()  # finds weights that `forward` changes, to copy them too

        if self.scaler:
            self.scaler.unscale_(self.optimizer)
        if self.config.optim.l2:
            optimizers.add_l2_gradient(self.penalised, self.config.optim.l2)
        if self.config.train.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.config.train.clip_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        if self.scaler:
            self.scaler.step(self.optimizer)  # skips the update if a gradient overflowed
            self.scaler.update()
        else:
            self.optimizer.step()
        return result

    def _compute_gradients(
        self, number: int, samples: int, pieces: list[Batch]
    ) -> tuple[Tensor, float]:
        """Set every gradient from scratch. `samples` is the step's size over all ranks."""
        for parameter in self.parameters:
            parameter.grad = None
        counts = [self.weighting.count(piece) for piece in pieces]
        total = sum(counts) if self.weighting.has_loss_count else samples
        if self.weighting.has_loss_count and self.wrapped.ddp:
            total = ranks.all_reduce_sum(total)
        # The same seed, step, rank and pieces give the same dropout, as in a resume.
        reseed(self.config.seed, "step", number, ranks.rank(), device=self.device.type)
        losses: list[Tensor] = []
        for piece, count in zip(pieces, counts, strict=True):
            with self.wrapped.gradient_sync(is_last=len(losses) == len(pieces) - 1):
                losses.append(self._backward(piece, count, total))
        return sum(losses[1:], losses[0]), total

    def _backward(self, piece: Batch, count: float, total: float) -> Tensor:
        """Add one piece's gradients, and return its share of the step's mean loss."""
        inputs, targets = nested.to_device((piece.inputs, piece.targets), self.device)
        with self.wrapped.autocast():
            outputs = self.task.forward(self.wrapped.module_for(piece.size), inputs)
            loss = self.wrapped.mean_over_dp_gpus(self.task.loss(outputs, targets))
        del outputs  # so that backward can free them
        loss = self.weighting.mean(loss, count)
        if not count:  # such a loss may be NaN, yet DDP needs a backward pass from every rank
            with optimizers.discarding_new_gradients(self.parameters):
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            return torch.zeros((), device=loss.device)
        share = count / total
        weight = share * ranks.world_size()  # DDP averages over the ranks, where we need their sum
        weighted = loss if weight == 1 else loss * weight
        (self.scaler.scale(weighted) if self.scaler else weighted).backward()
        return loss.detach() if share == 1 else loss.detach().float() * share

    def prepare(self, example: Callable[[], Batch]) -> None:
        """Get ready for the first step: under DDP, agree on a piece size that fits on all ranks."""
        if ranks.world_size() > 1:
            if self.task.splittable:
                self.dry_step(example())
            limits = ranks.gather(self.splitter.limit)  # of samples in a piece; None is no limit
            self.splitter.limit = min(filter(None, limits), default=None)
        self.wrapped.add_ddp_and_compile()

    def dry_step(self, batch: Batch) -> None:
        """Find the piece size that fits on this rank, by a pass that is then taken back."""
        # Reserve what comes later: one copy for DDP, and two for Adam unless it has them already.
        trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
        reserved = [torch.empty_like(p) for p in trainable * (1 if self.optimizer.state else 3)]
        batches = [batch] * min(2, self.config.train.accumulate)  # later ones peak higher
        with Snapshot(self.task, self.model).restoring():
            for module in self.model.modules():
                if isinstance(module, nn.SyncBatchNorm):
                    module.eval()  # in training it would wait for the other ranks
            self.splitter.run(partial(self._compute_gradients, -1, batch.global_size), batches)
        self.optimizer.zero_grad()
        del reserved

    def l2_penalty(self) -> float:
        """Return the value of the penalty, for the log. A step needs only its gradient."""
        return optimizers.l2_penalty(self.penalised, self.config.optim.l2)

    def state_dict(self) -> dict[str, Any]:
        """Return the stepper's keys of last.pt."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "micro_batch": self.splitter.limit,
            "micro_batch_asked": self.config.hardware.micro_batch,
            "requires_grad": self.wrapped.requires_grad_changes(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from last.pt. A new `hardware.micro_batch` replaces the saved piece size."""
        optimizers.restore_optimizer(self.optimizer, state["optimizer"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["micro_batch_asked"] == self.config.hardware.micro_batch:
            self.splitter.limit = state["micro_batch"]
        self.wrapped.set_requires_grad(state.get("requires_grad", {}))
