"""One training step. It is made of updates: forward, backward, L2, clipping, `optimizer.step`.

There is one update, unless the task's `train_step` asks for others. Each learns from all of the
step's `train.accumulate` batches. A batch may be cut into pieces (micro-batches) to fit in memory,
and under DDP each rank has only its part of it. Every piece's mean loss is weighted by its share of
the step, so the gradients are those of one large batch, but for BatchNorm and dropout.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, RunError
from engine.task.base import defines
from engine.task.supervised import LossFunction, Step, SupervisedHooks
from engine.training import optimizers
from engine.training.data.batch import Batch
from engine.training.data.seeding import reseed
from engine.training.devices import ranks
from engine.training.groups import Groups
from engine.training.losses import LossMeter, Weighting
from engine.training.overrides import build_optimizers
from engine.training.run import TrainingRun
from engine.training.schedule import Schedule
from engine.training.snapshot import Snapshot
from engine.training.splitting import training_splitter
from engine.training.wrappers import WrappedModel

Losses = dict[str, Tensor]  # "loss", and any named parts


class Stepper:
    """Owns the optimizers, and takes steps on a model that is on its device already."""

    def __init__(
        self, task: SupervisedHooks, model: nn.Module, run: TrainingRun, steps_per_epoch: int | None
    ) -> None:
        self.task, self.config, self.model, self.at = task, task.config, model, run.at
        self.groups = Groups(model, self.config.optim)
        self.optimizers = build_optimizers(task, model, self.groups)  # by name
        self.schedule = Schedule(task, run, self.optimizers, steps_per_epoch)
        self.has_train_step = defines(task, "train_step")
        hardware, strategy = self.config.hardware, run.placement.strategy
        self.wrapped = WrappedModel(model, hardware, strategy, is_bare=self.has_train_step)
        self.device = self.wrapped.device
        is_fp16 = hardware.precision == "fp16"  # its small gradients need scaling up
        self.scaler = torch.amp.GradScaler(self.device.type) if is_fp16 else None
        self.weighting, self.losses = Weighting(task), LossMeter()
        self.splitter = training_splitter(task, model)
        self.snapshots = defaultdict[str | None, Snapshot](lambda: Snapshot(task, model))
        self.has_l2 = bool(self.groups.penalised(model.parameters()))
        self.updates = 0  # so far in this step
        self.frozen: set[nn.Parameter] = set()  # by `optim.groups`, in this step

    def step(self, batches: Sequence[Batch]) -> None:
        """Take the step at the run's position, and note its losses in `self.losses`."""
        self.weighting.warn_of_uncounted_padding(batches[0])
        self.schedule.start_step(self.at.step, self.at.epoch)
        with self.groups.frozen(self.at.epoch) as self.frozen:
            self._train_step(partial(self._update, batches))

    def _train_step(self, update: Callable[[LossFunction, str | None], Tensor]) -> None:
        """Call the task's `train_step`, or the default one. It calls `update` in turn."""
        self.updates, step = 0, Step(self.at.step, update)
        if self.has_train_step:
            self._between_updates()
            self.task.train_step(step)
            self._require_agreement("the step is over")
        else:
            SupervisedHooks.train_step(self.task, step)

    def _update(self, batches: Sequence[Batch], loss_fn: LossFunction, name: str | None) -> Tensor:
        """Compute the gradients of one loss, and have the optimizers of that name apply them."""
        chosen = self._optimizers_named(name)
        parameters = optimizers.parameters_of(*chosen.values())
        parameters = [p for p in parameters if p not in self.frozen] if self.frozen else parameters
        samples = sum([batch.global_size for batch in batches])
        compute = partial(self._compute_gradients, loss_fn, parameters, samples)
        if ranks.world_size() > 1:  # no rank can retry alone, so lack of memory ends the run
            self._require_agreement(name)
            losses, count = compute(self.splitter.pieces(batches))
        else:  # out of memory, undo what the forward pass changed, and retry in smaller pieces
            (snapshot := self.snapshots[name]).take()  # of buffers and attributes
            losses, count = self.splitter.run(compute, batches, undo=snapshot.restore)
            snapshot.note_changes()  # finds weights that `forward` changes, to copy them too
        self._apply_gradients(chosen, parameters)

        loss, self.updates = losses["loss"], self.updates + 1
        self.losses.add(self.at.step + 1, losses | ({f"{name}_loss": loss} if name else {}), count)
        if self.has_train_step:
            self._between_updates()
            if ranks.world_size() > 1:  # the task may decide by it, so all ranks get the same
                total = loss.to(self.device, torch.float64, copy=True)
                torch.distributed.all_reduce(total)  # on the device, so that nothing waits
                loss = total.to(loss.dtype)
        return loss

    def _compute_gradients(
        self, loss_fn: LossFunction, parameters: list[Any], samples: int, pieces: list[Batch]
    ) -> tuple[Losses, float]:
        """Set the parameters' gradients from scratch. `samples` is the step's size on all ranks.

        Returns this rank's share of the mean losses, and the count of what they are the mean of.
        """
        for parameter in parameters:
            parameter.grad = None
        counts, total = [self.weighting.count(piece) for piece in pieces], float(samples)
        if self.weighting.has_loss_count:
            total = ranks.all_reduce_sum(sum(counts)) if self.wrapped.is_shared else sum(counts)
        # The same seed, position, rank and pieces give the same dropout, as in a resume.
        position = ("step", self.at.step, ranks.rank(), *([self.updates] if self.updates else []))
        reseed(self.config.seed, *position, device=self.device.type)
        self.wrapped.before_update()
        sums: Losses = {}
        for number, (piece, count) in enumerate(zip(pieces, counts, strict=True), 1):
            with self.wrapped.gradient_sync(is_last=number == len(pieces)):
                for name, share in self._backward(loss_fn, piece, count, total).items():
                    sums[name] = sums[name] + share if name in sums else share
        self.wrapped.average_gradients(parameters)
        return sums, total

    def _backward(self, loss_fn: LossFunction, piece: Batch, count: float, total: float) -> Losses:
        """Add one piece's gradients, and return its share of the update's mean losses."""
        inputs, targets = piece.on(self.device)
        try:
            with self.wrapped.autocast():
                given = loss_fn(self.wrapped.module_for(piece.size), inputs, targets)
        except AttributeError as error:
            self.wrapped.explain(error)
            raise
        losses = self.weighting.means(self.wrapped.mean_over_dp_gpus(given), count)
        loss = losses["loss"]
        if self.frozen and not loss.requires_grad:  # all that it depends on is frozen for now
            loss = loss.detach().requires_grad_()
        if not count:  # such a loss may be NaN, yet DDP needs a backward pass from every rank
            with optimizers.discarding_new_gradients(list(self.model.parameters())):
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            return {"loss": torch.zeros((), device=loss.device)}
        share = count / total
        weight = share * ranks.world_size()  # DDP averages over the ranks, where we need their sum
        weighted = loss if weight == 1 else loss * weight
        (self.scaler.scale(weighted) if self.scaler else weighted).backward()
        return {
            k: v.detach() if share == 1 else v.detach().float() * share for k, v in losses.items()
        }

    def _apply_gradients(self, chosen: dict[str, Any], parameters: list[nn.Parameter]) -> None:
        for parameter in self.frozen:  # a GAN's step may have set their `requires_grad` again
            parameter.grad = None
        if self.scaler:
            for optimizer in chosen.values():
                self.scaler.unscale_(optimizer)
        if self.has_l2:
            for l2, penalised in self.groups.penalised(parameters).items():
                optimizers.add_l2_gradient(penalised, l2)
        if self.config.train.clip_norm:
            nn.utils.clip_grad_norm_(parameters, self.config.train.clip_norm)
        if self.scaler:
            optimizers.step_unless_overflowed(list(chosen.values()), self.scaler)
        for name, optimizer in chosen.items():
            if not self.scaler:
                optimizer.step()
            self.schedule.updated(name)

    # For a task's own `train_step`

    def _optimizers_named(self, name: str | None) -> dict[str, Any]:
        if name is None:
            return self.optimizers
        if found := {k: v for k, v in self.optimizers.items() if f"{k}.".startswith(f"{name}.")}:
            return found
        known = ", ".join(self.optimizers) or "one without a name"
        raise InputError(
            f"train_step() names the optimizer {name!r}; build_optimizer() gave {known}."
        )

    def _between_updates(self) -> None:
        """Seed all ranks alike, so that a random choice of updates is the same on each."""
        reseed(self.config.seed, "train_step", self.at.step, self.updates, device=self.device.type)

    def _require_agreement(self, next_move: str | None) -> None:
        if self.has_train_step and self.wrapped.is_shared and not ranks.agree(next_move):
            raise RunError(
                f"In step {self.at.step + 1}, train_step() made other updates on one rank than on "
                "another. Decide by step.number, a seeded draw or the loss that update() returns."
            )

    # Before the first step, and in checkpoints

    def prepare(self, example: Callable[[], Batch]) -> None:
        """Get ready for the first step: under DDP, agree on a piece size that fits on all ranks."""
        if ranks.world_size() > 1:
            if self.task.splittable:
                self.dry_step(example())
            limits = ranks.gather(self.splitter.limit)  # of samples in a piece; None is no limit
            self.splitter.limit = min(filter(None, limits), default=None)
        self.wrapped.add_ddp_and_compile()

    def dry_step(self, batch: Batch) -> None:
        """Find the piece size that fits on this rank, by passes that are then taken back."""
        # Reserve what comes later: one copy for DDP, and two for Adam unless it has them already.
        copies = 1 if any(each.state for each in self.optimizers.values()) else 3
        reserved = [
            torch.empty_like(p) for p in [*self.model.parameters()] * copies if p.requires_grad
        ]
        batches = [batch] * min(2, self.config.train.accumulate)  # later ones peak higher

        def update(loss_fn: LossFunction, name: str | None) -> Tensor:
            compute = partial(self._compute_gradients, loss_fn, [], batch.global_size)
            return self.splitter.run(compute, batches)[0]["loss"]

        with Snapshot(self.task, self.model).restoring():
            for module in self.model.modules():
                if isinstance(module, nn.SyncBatchNorm):
                    module.eval()  # in training it would wait for the other ranks
            self._train_step(update)
        self.model.zero_grad()
        del reserved

    def curves(self) -> dict[str, float]:
        """Return the latest rates, and the value of the L2 penalty, which no step needs."""
        if not self.has_l2:
            return self.schedule.curves()
        with self.groups.frozen(self.at.epoch):
            penalised = self.groups.penalised(optimizers.parameters_of(*self.optimizers.values()))
            penalty = sum(optimizers.l2_penalty(members, l2) for l2, members in penalised.items())
        return self.schedule.curves() | {"train/l2": penalty}

    def state_dict(self) -> dict[str, Any]:
        """Return the stepper's keys of last.pt."""
        states = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {
            "optimizer": states.get("", states),
            "schedule": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "losses": self.losses.sums,
            "micro_batch": self.splitter.limit,
            "micro_batch_asked": self.config.hardware.micro_batch,
            "requires_grad": self.wrapped.requires_grad_changes(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from last.pt. A new `hardware.micro_batch` replaces the saved piece size."""
        with_groups = bool(defines(self.task, "build_optimizer") or self.schedule.schedulers)
        for name, optimizer in self.optimizers.items():
            saved = state["optimizer"][name] if name else state["optimizer"]
            optimizers.restore(optimizer, saved, with_groups)
        self.schedule.load_state_dict(state["schedule"])
        self.losses.sums = state["losses"]
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        if state["micro_batch_asked"] == self.config.hardware.micro_batch:
            self.splitter.limit = state["micro_batch"]
        self.wrapped.set_requires_grad(state.get("requires_grad", {}))
