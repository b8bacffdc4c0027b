"""`SupervisedTask`, which joins the hooks of task/supervised.py to the loop."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine.errors import listed
from engine.task.base import Run
from engine.task.supervised import SupervisedHooks
from engine.training import evaluation, loop, prediction
from engine.training.checkpoints import checkpoint
from engine.training.checkpoints.attributes import Attributes, restore_task
from engine.training.data import seeding
from engine.training.data.datasets import Datasets
from engine.training.data.micro_batches import InferenceBatches
from engine.training.devices.choosing import Placement
from engine.training.devices.precision import tf32
from engine.training.model import device_of, rebuild
from engine.training.optim import optimizers
from engine.training.optim.groups import Groups
from engine.training.run import TrainingRun, progress_in, silent_run

log = logging.getLogger(__name__)


class SupervisedTask(SupervisedHooks):
    """A task that leaves training to the engine. Override the methods of `SupervisedHooks`."""

    _inference_batches: InferenceBatches | None = None  # It remembers the size that fits.
    _checkpoint: str | None = None  # the file that a command has named in place of best.pt
    _has_other_data = False  # evaluate.py was told to score other data than the run's.

    def __getstate__(self) -> dict[str, Any]:
        """Leave the model out of a pickled task, which `datasets.map` or a process pool makes."""
        return {k: v for k, v in vars(self).items() if k not in ("_groups", "_inference_batches")}

    def build_optimizer(self, model: nn.Module) -> Optimizer | Mapping[str, Any]:
        """Build the `optim` section's optimizer. An override can call this for a model's part."""
        optim = self.config.optim
        groups = vars(self).get("_groups") or Groups(model, optim)
        return optimizers.from_config(model, optim, groups)

    def infer(self, model: nn.Module, inputs: Any, *, training_precision: bool = False) -> Any:
        """Call `forward` in evaluation mode without gradients, and return outputs on the CPU.

        It is there to call, not to override. It cuts the batch as evaluation does, if memory
        runs out. With `training_precision`, it follows `hardware.precision` and `tf32`.
        """
        if not self._inference_batches or self._inference_batches.model is not model:
            self._inference_batches = InferenceBatches(self, model, None)
        return prediction.infer(self, model, inputs, self._inference_batches, training_precision)

    def fit(self, run: Run) -> Mapping[str, float]:
        """Train with the shared loop, and return the best model's metrics."""
        assert isinstance(run, TrainingRun)
        with tf32(self.config.hardware.tf32):
            return loop.Trainer(self, run).fit()

    def load_model(self, run_dir: Path) -> nn.Module:
        """Rebuild the model in best.pt, and take `self.info` and the task's state from there."""
        saved = checkpoint.load_model(run_dir, self._checkpoint)
        self.info = saved["info"]
        self.run = replace(silent_run(run_dir, Placement("cpu")), progress=progress_in(saved))
        model = rebuild(self, saved, run_dir)
        self._saved = {key: saved[key] for key in saved.keys() - {"model", "optimizer", "ema"}}
        self._restore_state(model)
        return model

    def _restore_state(self, model: nn.Module) -> None:
        """Load the state that the model was scored with, on the device where the model is now."""
        assert isinstance(self.run, TrainingRun)
        self.run = replace(self.run, device=str(device_of(model)))
        attributes = Attributes(self, model)
        try:
            restore_task(self, attributes, self._saved)
        except AttributeError:  # It may want to tell its data sets, which are not loaded.
            if lost := attributes.lost(self._saved["attributes"]):
                log.info(f"Loading the data, which load_state_dict() may need for {listed(lost)}.")
                info, self.info = self.info, {}
                with seeding.preserved():
                    Datasets(self)
                self.info = info
                restore_task(self, Attributes(self, model), self._saved)

    def evaluate(self, model: nn.Module, split: str) -> Mapping[str, float]:
        """Score a model from `load_model` on a split of the data that it was trained with."""
        assert isinstance(self.run, TrainingRun)
        self.run = replace(self.run, device=str(device_of(model)))
        return evaluation.evaluate(self, model, split, self._saved, self._has_other_data)

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[Mapping[str, Any]]:
        """Yield what `describe` makes of each sample from `read_inputs`."""
        if device_of(model) != torch.device(self.run.device):
            self._restore_state(model)
        return prediction.predict(self, model, inputs)
