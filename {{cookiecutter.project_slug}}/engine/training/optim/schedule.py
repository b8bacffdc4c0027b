"""The learning rate of each step: the `schedule` section's, or that of the task's schedulers."""

import logging
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer, Rprop
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau

from engine.config.sections import Config, Constant, Decay, Plateau, Stepwise, TimedSchedule, Wsd
from engine.errors import InputError
from engine.task.base import Run, defines
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import checkpoint
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)


class RateFactor:
    """Computes the `schedule` section's factor from the position, and a plateau's count."""

    def __init__(self, config: Config, steps_per_epoch: int | None, step_offset: int = 0) -> None:
        shape = self.shape = config.schedule
        self.step_offset = step_offset
        if not steps_per_epoch and (shape.warmup_epochs or isinstance(shape, Decay)):
            raise InputError(
                "This schedule needs the length of an epoch, which the stream does not tell. "
                "Set train.steps_per_epoch."
            )
        self.warmup_steps = shape.warmup_steps or round(
            shape.warmup_epochs * (steps_per_epoch or 0)
        )
        self.epochs = self.steps = math.inf  # after these, it holds its last value
        if isinstance(shape, TimedSchedule):
            self.epochs = shape.epochs or config.train.epochs
            self.steps = self.epochs * (steps_per_epoch or math.inf)
        self.decay_start: float = self.warmup_steps
        if isinstance(shape, Wsd):
            epochs = self.epochs / 5 if shape.decay_epochs is None else shape.decay_epochs
            if self.epochs and epochs > self.epochs:
                raise InputError(f"schedule.decay_epochs is more than the {self.epochs} epochs.")
            start = self.steps - round(epochs * (steps_per_epoch or 0))
            self.decay_start = max(self.warmup_steps, start)
        self.reductions = 0

    def at(self, step: int, epoch: int) -> float:
        """Return the factor for a step and its epoch, both counted from 0."""
        shape, step = self.shape, int(min(step - self.step_offset, self.steps - 1))
        warm = step + self.step_offset if shape.warmup_steps else step
        factor = min(1.0, (warm + 1) / self.warmup_steps) if self.warmup_steps else 1.0
        if isinstance(shape, Decay) and step >= self.decay_start:
            done = (step - self.decay_start) / (self.steps - self.decay_start)
            left = (1 + math.cos(math.pi * done)) / 2 if shape.name == "cosine" else 1 - done
            factor = shape.final_factor + (1 - shape.final_factor) * left
        elif isinstance(shape, Stepwise):
            factor *= shape.factor ** (int(min(epoch, self.epochs - 1)) // shape.every_epochs)
        elif isinstance(shape, Plateau):
            factor *= shape.factor**self.reductions
        return factor


class Schedule:
    """Sets the rates of all optimizers, as a factor on the first rate of each parameter group."""

    def __init__(
        self,
        task: SupervisedHooks,
        run: TrainingRun,
        optimizers: Mapping[str, Optimizer],
        steps: int | None,
    ) -> None:
        """`steps` is the length of an epoch, if that is known."""
        self.optimizers = optimizers
        self.schedulers = _build_schedulers(task, run, optimizers)
        self.factor = RateFactor(task.config, steps, run.progress.step_offset)
        # A flat schedule leaves the rates alone, for a task that sets them by hand.
        is_flat = self.factor.shape.name == "constant" and not self.factor.warmup_steps
        self.scaled = (
            [] if is_flat else [v for k, v in optimizers.items() if k not in self.schedulers]
        )
        if any(isinstance(each, Rprop) for each in self.scaled):
            raise InputError("Rprop adapts its own step sizes, so no schedule can change them.")
        self.ended: set[str] = set()  # the schedulers that have run out
        self.rates: list[Any] = []  # of each group, in the latest step

    def start_step(self, step: int, epoch: int) -> None:
        """Set the rates for a step."""
        for optimizer in self.scaled:
            factor = self.factor.at(step, epoch)
            for group in optimizer.param_groups:
                group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self.rates = [g.get("lr") for each in self.optimizers.values() for g in each.param_groups]

    def has_plateau(self) -> bool:
        """Tell whether a scheduler of the task's goes by validation."""
        return any(isinstance(each, ReduceLROnPlateau) for each in self.schedulers.values())

    def updated(self, names: Iterable[str], step: int) -> None:
        """Step the task's schedulers for the optimizers that have just made an update."""
        for name in names:
            scheduler = self.schedulers.get(name)
            if scheduler is None or isinstance(scheduler, ReduceLROnPlateau):
                continue
            is_cycle = isinstance(scheduler, OneCycleLR)
            if hasattr(scheduler, "step_update"):  # as timm's have
                scheduler.step_update(step + 1)
            elif not is_cycle or scheduler.last_epoch < scheduler.total_steps:
                scheduler.step()
            elif name not in self.ended:  # A further step would raise.
                self.ended.add(name)
                log.warning(
                    "There are more updates than OneCycleLR has steps. Its last rate stays."
                )

    def epoch_ended(self, epochs: int, score: float | None) -> None:
        """Tell timm's schedulers how many epochs are finished. Their `step` takes that."""
        for scheduler in self.schedulers.values():
            if hasattr(scheduler, "step_update"):
                scheduler.step(epochs, score)

    def validated(self, score: float, validations_since_best: int) -> None:
        """Reduce the rates if a plateau has lasted long enough."""
        shape, stale = self.factor.shape, validations_since_best
        if isinstance(shape, Plateau) and stale and stale % shape.patience == 0:
            self.factor.reductions += 1
        for scheduler in self.schedulers.values():
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(score)

    def curves(self) -> dict[str, float]:
        """Return the latest rates: the first group's as train/lr, and each under its own name."""
        rates = {
            k: float(lr)
            for k, lr in zip(self._labels(), self.rates, strict=False)
            if lr is not None
        }
        first = {"train/lr": next(iter(rates.values()))} if rates else {}
        return first | {f"train/lr/{label}": lr for label, lr in rates.items() if label}

    def _labels(self) -> Iterator[str]:
        for name, optimizer in self.optimizers.items():
            for number, group in enumerate(optimizer.param_groups):
                own = group.get("name", number if optimizer.param_groups[1:] else "")
                yield f"{name}/{own}".strip("/")

    def state_dict(self) -> dict[str, Any]:
        """Return what does not follow from the position."""
        schedulers = {name: each.state_dict() for name, each in self.schedulers.items()}
        return {"reductions": self.factor.reductions, "rates": self.rates, "schedulers": schedulers}

    def catch_up(self, state: dict[str, Any], step: int, epoch: int) -> None:
        """Bring new schedulers to a branch's position, as if they had been there from the start."""
        self.factor.reductions = state["reductions"]
        with warnings.catch_warnings(action="ignore"):  # of steps without an optimizer's
            for name, scheduler in self.schedulers.items():
                saved = state["schedulers"].get(name, {})
                if isinstance(scheduler, ReduceLROnPlateau) and "num_bad_epochs" in saved:
                    counts = "best", "num_bad_epochs", "cooldown_counter", "last_epoch"
                    vars(scheduler).update({key: saved[key] for key in counts})
                for number in range(saved.get("last_epoch", step)):
                    self.updated([name], number)
        self.epoch_ended(epoch, None)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved state."""
        self.factor.reductions, self.rates = state["reductions"], state["rates"]
        for name, scheduler in self.schedulers.items():
            length = getattr(scheduler, "total_steps", None)  # OneCycleLR fails beyond it
            scheduler.load_state_dict(state["schedulers"][name])
            if length and length != scheduler.total_steps:
                raise InputError(f"{type(scheduler).__name__} cannot be extended. Start a new run.")


def _build_schedulers(task: SupervisedHooks, run: Run, optimizers: Any) -> dict[str, Any]:
    if not defines(task, "build_scheduler"):
        return {}
    given = {k: task.build_scheduler(each, run.total_steps) for k, each in optimizers.items()}
    built = {name: each for name, each in given.items() if each is not None}
    place, mode = f"tasks/{task.config.task}: build_scheduler()", task.config.select.mode
    for scheduler in built.values():
        if not all(hasattr(scheduler, name) for name in ("step", "state_dict")):
            raise InputError(f"{place} must give a scheduler of torch or timm, or None.")
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != mode:
            raise InputError(
                f"{place}: ReduceLROnPlateau gets select.metric, so set mode={mode!r}."
            )
        checkpoint.portable(scheduler.state_dict(), f"{place}: its state_dict()")
    if len(built) == len(optimizers) and task.config.schedule != Constant():
        log.warning(f"{place} sets the rates, so the engine does not apply the schedule section.")
    return built
