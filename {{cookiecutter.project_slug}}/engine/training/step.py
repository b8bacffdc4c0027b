"""One training step: forward, loss, backward, L2, clipping and the optimizer's step.

Those make one update, and a step has one unless the task's `train_step` asks for others. An update
learns from all of the step's `train.accumulate` batches. A batch may be cut into micro-batches to
fit in memory, and with several ranks each has only its part of it. Each micro-batch's mean loss is
weighted by its size, so the gradients are those of one large batch, but for BatchNorm and dropout.
"""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.task.base import defines
from engine.task.supervised import Loss, LossFunction, Step, SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.data.datasets import Datasets
from engine.training.data.gpu_cache import GpuCache
from engine.training.data.micro_batches import TrainingBatches
from engine.training.data.seeding import reseed
from engine.training.devices import memory, ranks, recomputing
from engine.training.devices.precision import autocast_for
from engine.training.devices.strategies import strategy_for
from engine.training.losses import LossMeter, Weighting, add_weighted
from engine.training.optim import optimizers, settings
from engine.training.optim.custom_optimizers import build_optimizers
from engine.training.optim.groups import Groups
from engine.training.optim.schedule import Schedule
from engine.training.optim.skipping import Skipper
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)


class Stepper:
    """Owns the optimizers, and takes steps. It puts the model on its device."""

    def __init__(
        self,
        task: SupervisedHooks,
        model: nn.Module,
        run: TrainingRun,
        steps_per_epoch: int | None,
        gpu_cache: GpuCache | None = None,
        datasets: Datasets | None = None,
    ) -> None:
        self.task, self.config, self.model = task, task.config, model
        self.run, self.progress = run, run.progress
        hardware = self.config.hardware
        recomputing.turn_on(model, hardware)
        self.device = torch.device(run.device)
        self.parallel = strategy_for(run.placement)(model, self.device, hardware)
        self.groups = Groups(model, self.config.optim)
        self.optimizers = build_optimizers(task, model, self.groups)  # by name
        self.schedule = Schedule(task, run, self.optimizers, steps_per_epoch)
        self.as_built = settings.of(self.optimizers)
        self.has_train_step = defines(task, "train_step")
        self.has_l2 = bool(self.groups.penalised(model.parameters()))

        self.parallel.start(self.has_train_step)
        self.autocast = autocast_for(hardware.precision, self.device)
        is_fp16 = hardware.precision == "fp16"  # Its small gradients need scaling up.
        self.scaler = torch.amp.GradScaler(self.device.type) if is_fp16 else None

        self.micro_batches = TrainingBatches(task, model, gpu_cache, datasets)
        self.weighting, self.losses = Weighting(task), LossMeter(has_scaler=is_fp16)
        self.skipper = Skipper(model, self.config.train.skip_nonfinite)
        self.logs_norm = False  # of the gradient, in this step
        self.is_training = False  # the mode of optimizers that have one
        self.updates = 0  # so far in this step
        self.frozen: set[nn.Parameter] = set()  # by `optim.groups`, in this step

    def step(self, batches: Sequence[Batch], logs_norm: bool = False) -> None:
        """Take the run's next step, and note its losses in `self.losses`."""
        self.logs_norm = logs_norm
        self.weighting.warn_of_uncounted_padding(batches[0])
        self.set_training(True)
        self.schedule.start_step(self.progress.step, self.progress.epoch)
        self.updates = 0
        with self.groups.frozen(self.progress.epoch) as self.frozen:
            try:
                if self.has_train_step:
                    self._seed_all_ranks_alike()
                    self.task.train_step(Step(self.progress.step, partial(self._for_task, batches)))
                    self.parallel.after_train_step()
                else:
                    self.update(batches)
            except (RuntimeError, MemoryError) as error:
                if memory.is_oom(error):
                    self.micro_batches.end_attempt(batches, error, self.run.dir)
                raise

    def update(
        self, batches: Sequence[Batch], loss_fn: LossFunction | None = None, name: str | None = None
    ) -> Tensor:
        """Minimise the task's loss with all optimizers, or `loss_fn` with those of one name.

        Returns this rank's part of the mean loss.
        """
        chosen = optimizers.named(self.optimizers, name)
        parameters = optimizers.parameters_of(*chosen.values())
        if self.frozen:
            parameters = [p for p in parameters if p not in self.frozen]
        self.parallel.before_update(name)
        if self.skipper.is_on:
            self.skipper.before_update()

        means, total = self.compute_gradients(batches, loss_fn or self.loss, parameters)

        scaler, clip_norm, step = self.scaler, self.config.train.clip_norm, self.progress.step
        if scaler:
            for optimizer in chosen.values():
                scaler.unscale_(optimizer)
        if self.has_l2:
            for l2, penalised in self.groups.penalised(parameters).items():
                optimizers.add_l2_gradient(penalised, l2)
        if clip_norm or self.logs_norm or self.skipper.is_on:
            norm = self.losses.gradient_norm = optimizers.gradient_norm(parameters)
        if clip_norm:
            nn.utils.clip_grads_with_norm_(parameters, clip_norm, norm)
        # With fp16, a gradient that overflows is the scaler's to skip.
        is_skipped = self.skipper.is_on and self.skipper.skips(
            step + 1, means["loss"], None if scaler else norm
        )
        if scaler:
            optimizers.step_unless_overflowed([*chosen.values()], scaler, is_skipped)
        elif not is_skipped:
            for optimizer in chosen.values():
                optimizer.step()
        if name:
            means[f"{name}_loss"] = means["loss"]
        if not is_skipped:
            self.losses.add(step + 1, means, total)
        self.schedule.updated(chosen, step)
        self.updates += 1
        return means["loss"]

    def compute_gradients(
        self, batches: Sequence[Batch], loss_fn: LossFunction, parameters: list[nn.Parameter]
    ) -> tuple[dict[str, Tensor], float]:
        """Make the forward and backward passes. Returns this rank's losses, and their count."""
        parallel = self.parallel
        # The loss is a mean over the samples of all ranks, or over what `loss_count` counts.
        micro_batches = [*self.micro_batches.cut(batches)]
        for _ in range(len(micro_batches), parallel.passes_for(len(micro_batches))):
            micro_batches.append(micro_batches[-1]._replace(filler=True))
        counts = [self.weighting.count(batch) for batch in micro_batches]
        if self.weighting.has_loss_count:
            total = parallel.sum_count(sum(counts))
        else:
            total = sum([batch.global_size for batch in batches])

        # The seed follows from the position, so a resume draws the same dropout masks.
        position = self.progress.step, ranks.rank(), *([self.updates] if self.updates else [])
        reseed(self.config.seed, "step", *position, device=self.device.type)
        for parameter in parameters:
            parameter.grad = None

        means: dict[str, Tensor] = {}  # "loss", and any named parts
        for number, (batch, count) in enumerate(zip(micro_batches, counts, strict=True), 1):
            inputs, targets = batch.on(self.device)
            model = parallel.module_for(batch.size)
            with parallel.accumulating(is_last=number == len(micro_batches)):
                with self.autocast():
                    given = parallel.call(loss_fn, model, inputs, targets)
                losses = self.weighting.means(parallel.gather_loss(given), count)
                loss_weight = count / total if count else 0.0
                self._backward(losses["loss"], loss_weight * parallel.loss_scale)
            add_weighted(means, losses, loss_weight)
        parallel.reduce_gradients(parameters)
        for parameter in self.frozen:  # A GAN's step may have set their `requires_grad` again.
            parameter.grad = None
        return means, total

    def loss(self, model: nn.Module, inputs: Any, targets: Any) -> Loss:
        """Call the model and the loss, as the task defines them."""
        return self.task.loss(self.task.forward(model, inputs), targets)

    def _backward(self, loss: Tensor, weight: float) -> None:
        """Add the gradients of `weight * loss`."""
        if self.frozen and not loss.requires_grad:  # All that it depends on is frozen for now.
            loss = loss.detach().requires_grad_()
        if weight not in (0, 1):
            loss = loss * weight
        if self.scaler:
            loss = self.scaler.scale(loss)
        if weight:
            loss.backward()
        else:  # A mean over nothing may be NaN, yet every rank must make its backward pass.
            with self.parallel.discarding_gradients():
                loss.backward()

    def _for_task(
        self, batches: Sequence[Batch], loss_fn: LossFunction, name: str | None
    ) -> Tensor:
        """Make an update for `train_step`. It may decide by the loss, so all ranks get the same."""
        loss = self.update(batches, loss_fn, name)
        self._seed_all_ranks_alike()
        return self.parallel.sum_loss(loss)

    def _seed_all_ranks_alike(self) -> None:
        """Make a random choice of updates come out the same on each rank."""
        position = self.progress.step, self.updates
        reseed(self.config.seed, "train_step", *position, device=self.device.type)

    def set_training(self, is_training: bool) -> None:
        """Call the `train` or `eval` of schedule-free optimizers, which swap the weights."""
        if is_training != self.is_training:
            self.is_training = is_training
            for optimizer in self.optimizers.values():
                if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
                    optimizer.train() if is_training else optimizer.eval()

    def micro_batch_size(self) -> int | None:
        """Return the most samples that the next step passes through the model at a time."""
        with self.groups.frozen(self.progress.epoch):  # A frozen norm layer does not count.
            return self.micro_batches.size()

    def curves(self) -> dict[str, float]:
        """Return the rates, the skipped steps, and the value of the L2 penalty."""
        curves = self.schedule.curves()
        if self.skipper.allowed:
            curves["train/skipped_steps"] = self.skipper.total
        if not self.has_l2:
            return curves
        with self.groups.frozen(self.progress.epoch):
            penalised = self.groups.penalised(optimizers.parameters_of(*self.optimizers.values()))
            penalty = sum(optimizers.l2_penalty(members, l2) for l2, members in penalised.items())
        return curves | {"train/l2": penalty}

    def state_dict(self) -> dict[str, Any]:
        """Return the stepper's keys of last.pt."""
        states = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {
            "optimizer": states.get("", states),
            "optimizers_as_built": self.as_built,
            "skipped": self.skipper.state_dict(),
            "optimizers_in_training": self.is_training,
            "has_reentrant_checkpoints": self.parallel.has_reentrant_checkpoints,
            "schedule": self.schedule.state_dict(),
            "scaler": self.scaler.state_dict() if self.scaler else {},
            "losses": self.losses.sums,
            "micro_batch": self.micro_batch_size(),
            "micro_batch_asked": self.micro_batches.asked,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from last.pt, or from a parent's state."""
        self.parallel.has_reentrant_checkpoints = state["has_reentrant_checkpoints"]
        self.losses.sums = state["losses"]
        self.skipper.load_state_dict(state["skipped"])
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.micro_batches.load_state_dict(state)

        then = state["optimizers_as_built"]
        is_rebuilt = then is not None and repr(then) != repr(self.as_built)
        # Only a branch's state has this key. A resume goes on with the rates that it had.
        has_new_rates = "has_new_rates" in state and (state["has_new_rates"] or is_rebuilt)
        if has_new_rates and is_rebuilt and not settings.have_same_state(self.as_built, then):
            log.info("This is another optimizer than the parent's, so it starts with fresh state.")
        else:
            self._load_optimizers(state, has_new_rates)
        if has_new_rates:
            self.schedule.catch_up(state["schedule"], state["step"], state["epoch"])
        else:
            self.schedule.load_state_dict(state["schedule"])

    def _load_optimizers(self, state: dict[str, Any], has_new_rates: bool) -> None:
        # This comes first, since an optimizer that has no state yet has no weights to swap.
        self.set_training(state["optimizers_in_training"])
        is_scheduled = self.schedule.has_plateau() if has_new_rates else self.schedule.schedulers
        with_groups = bool(defines(self.task, "build_optimizer") or is_scheduled)
        for name, optimizer in self.optimizers.items():
            saved = state["optimizer"][name] if name else state["optimizer"]
            if has_new_rates and with_groups:
                groups, built = saved["param_groups"], state["optimizers_as_built"]
                now, then = self.as_built[name][1], built[name][1] if built else groups
                saved = saved | {"param_groups": list(map(settings.updated, groups, now, then))}
            optimizers.restore(optimizer, saved, with_groups)
