"""The learning rate of each step."""

import math

from engine.config.sections import Config, TimedSchedule


class RateSchedule:
    """Computes the rate from the step's number, so it has no state but a plateau's count."""

    def __init__(self, config: Config, steps_per_epoch: int) -> None:
        self.lr, self.shape = config.optim.lr, config.schedule
        self.steps_per_epoch = steps_per_epoch
        self.warmup_steps = round(self.shape.warmup_epochs * steps_per_epoch)
        self.last_step = math.inf
        if isinstance(self.shape, TimedSchedule):
            self.last_step = (self.shape.epochs or config.train.epochs) * steps_per_epoch - 1
        self.reductions = 0

    def rate(self, step: int) -> float:
        """Return the rate for the optimizer step of this number, counted from 0."""
        shape, step = self.shape, int(min(step, self.last_step))
        factor = min(1.0, (step + 1) / self.warmup_steps) if self.warmup_steps else 1.0
        if shape.name == "cosine" and step >= self.warmup_steps:
            done = (step - self.warmup_steps) / (self.last_step + 1 - self.warmup_steps)
            final = shape.final_factor
            factor = final + (1 - final) * (1 + math.cos(math.pi * done)) / 2
        elif shape.name == "step":
            factor *= shape.factor ** (step // self.steps_per_epoch // shape.every_epochs)
        elif shape.name == "plateau":
            factor *= shape.factor**self.reductions
        return self.lr * factor

    def validated(self, validations_since_best: int) -> None:
        """Count a reduction if the plateau has lasted long enough."""
        shape, stale = self.shape, validations_since_best
        if shape.name == "plateau" and stale and stale % shape.patience == 0:
            self.reductions += 1
