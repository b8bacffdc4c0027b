"""`SupervisedTask`, which joins the hooks of task/supervised.py to the loop."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from engine.task.base import Run
from engine.task.supervised import SupervisedHooks
from engine.training import checkpoint, evaluation, loop, optimizers, prediction
from engine.training.devices.choosing import Placement, tf32
from engine.training.groups import Groups
from engine.training.model import device_of, rebuild
from engine.training.run import TrainingRun, attach, position_in, silent_run
from engine.training.splitting import Splitter


class SupervisedTask(SupervisedHooks):
    """A task that leaves training to the engine. Override the methods of `SupervisedHooks`."""

    def build_optimizer(self, model: nn.Module) -> Optimizer | Mapping[str, Any]:
        """Build the `optim` section's optimizer. An override can call this for a model's part."""
        optim = self.config.optim.model_copy()  # so all of its keys count as read
        groups = vars(self).get("_groups") or Groups(model, optim)
        return optimizers.from_config(model, optim, groups)

    def infer(self, model: nn.Module, inputs: Any, *, training_precision: bool = False) -> Any:
        """Call `forward` in evaluation mode without gradients, and return outputs on the CPU.

        It is there to call, not to override. It takes the samples in pieces if memory runs out.
        With `training_precision`, it follows `hardware.precision` and `tf32` as a step does.
        """
        return prediction.infer(self, model, inputs, self._splitter, training_precision)

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter("at a time in infer()", splittable=self.splittable)

    def fit(self, run: Run) -> Mapping[str, float]:
        """Train with the shared loop, and return the best model's metrics."""
        assert isinstance(run, TrainingRun)
        with tf32(self.config.hardware.tf32):
            return loop.Trainer(self, run).fit()

    def load_model(self, run_dir: Path) -> nn.Module:
        """Rebuild the model in best.pt, and take `self.info` from there."""
        saved = checkpoint.load_best(run_dir)
        self.info, self._fingerprint = saved["info"], saved["data"]
        attach(self, replace(silent_run(run_dir, Placement("cpu")), at=position_in(saved)))
        return rebuild(self, saved["model"], run_dir)

    def evaluate(self, model: nn.Module, split: str) -> Mapping[str, float]:
        """Score a model from `load_model` on a split of the data that it was trained with."""
        if isinstance(self.run, TrainingRun):
            self.run = replace(self.run, device=str(device_of(model)))
        return evaluation.evaluate(self, model, split, self._fingerprint)

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[Mapping[str, Any]]:
        """Yield what `describe` makes of each sample from `read_inputs`."""
        return prediction.predict(self, model, inputs)
