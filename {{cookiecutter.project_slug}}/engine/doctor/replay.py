"""Training a run again, outside of its folder, up to a step that is then looked into."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from engine.config import changes
from engine.config.layers import Layer
from engine.config.load import parse
from engine.doctor import suspects
from engine.errors import InputError
from engine.runner.loading import load_when_free
from engine.runner.prepare import prepare
from engine.runner.spawn import on_each_rank
from engine.storage import parents
from engine.storage.folders import RunFolder
from engine.storage.scratch import temporary_folder
from engine.task.discovery import new_task
from engine.task.supervised import LossFunction, SupervisedHooks
from engine.training.checkpoints import checkpoint
from engine.training.data import micro_batches
from engine.training.data.batch import Batch
from engine.training.devices import memory
from engine.training.devices.choosing import activate_device, choose_devices
from engine.training.devices.precision import tf32
from engine.training.loop import Trainer
from engine.training.losses import Diverged
from engine.training.run import silent_run
from engine.training.step import Stepper

log = logging.getLogger(__name__)


class Explained(BaseException):
    """Ends the replay with its findings. Like a signal, it passes a task's `except Exception`."""


class Inspector(Stepper):
    """Explains the `wanted` step, or else the first that is not finite, before it is applied."""

    wanted: int | None = None
    findings: list[str]

    def step(self, batches: Sequence[Batch], logs_norm: bool = False) -> None:
        """Take a step, and end the replay if any of its updates has been explained."""
        self.findings, self.skipper.is_on = [], True
        self.skipper.allowed = self.skipper.allowed if self.wanted else 0
        super().step(batches, logs_norm)
        if self.findings:
            raise Explained("\n".join(self.findings))

    def update(
        self, batches: Sequence[Batch], loss_fn: LossFunction | None = None, name: str | None = None
    ) -> Tensor:
        """Make an update, unless it is not finite."""
        if self.progress.step + 1 == self.wanted:
            self.findings += suspects.explain(self, batches, loss_fn or self.loss, name)
        try:
            return super().update(batches, loss_fn, name)
        except Diverged:
            if self.progress.step + 1 != self.wanted:
                self.findings += suspects.explain(self, batches, loss_fn or self.loss, name)
            raise Explained("\n".join(self.findings)) from None


def replay(folder: RunFolder, layers: list[Layer], step: int | None, keys: Sequence[str]) -> str:
    """Return what is to be said of a run's `step`, or of its first one that is not finite."""
    record = folder.record()
    if not step and record.get("status") != "failed":
        raise InputError(
            f"{folder.path} has not failed. For a spike or a skipped step, add --step N."
        )
    stored = parse(layers)
    config = load_when_free(parse([*layers, *map(Layer, keys)]))
    changed = changes.diff(stored.resolve(type(config)), config)
    advice = f"A replay can change {', '.join(changes.MOVABLE)} only."
    changes.refuse_changes(changed, changes.MOVABLE, folder.path, advice)
    if not isinstance(task := new_task(config), SupervisedHooks):
        raise InputError(f"The {config.task} task trains in its own way, so it has no replay.")
    prepare(task, record.get("data"))

    # Each rank has the whole model, uncompiled, so that its layers can be seen one by one.
    config = config.model_copy(
        update={"hardware": config.hardware.model_copy(update={"compile": False})}
    )
    resolved = {} if any(key.startswith("hardware") for key in keys) else record.get("resolved", {})
    placement = choose_devices(config.hardware, earlier=resolved)
    placement = replace(placement, strategy=placement.strategy.replace("fsdp", "ddp"))
    if placement.devices != record.get("resolved", {}).get("devices"):
        log.warning("The run had another number of devices, so its random draws were others.")

    def on_this_rank() -> str:
        task, device = new_task(config), activate_device(placement, config)
        assert isinstance(task, SupervisedHooks)
        run = replace(silent_run(scratch, placement), device=str(device))
        with memory.explained(), tf32(config.hardware.tf32):
            trainer = Trainer(task, run, Inspector)
            assert isinstance(trainer.stepper, Inspector)
            trainer.stepper.wanted = step
            trainer.start()
            try:
                with trainer.feed.loader:
                    trainer.train()
            except Explained as found:
                return str(found)
            except Diverged as error:
                return f"{error} The gradients were finite, so the optimizer or a hook did it."
        if step:
            raise InputError(f"The run ends with step {run.step}, before step {step}.")
        return f"The replay has come to the run's end, and all {run.step} steps were finite."

    with temporary_folder() as scratch:
        _take_state(folder, step, scratch)
        return on_each_rank(placement, config, on_this_rank)


def _take_state(folder: RunFolder, step: int | None, scratch: Path) -> None:
    """Put the newest state from before the step into the scratch folder, if there is one."""
    paths = [*folder.path.glob("last.pt"), *folder.path.glob("state-*.pt")]
    steps = {path: checkpoint.read(path, mapped=True)["step"] for path in paths}
    if earlier := [path for path in paths if not step or steps[path] < step]:
        parents.pin(max(earlier, key=steps.__getitem__), scratch)
    elif parent := folder.record().get("parent"):
        source = Path(parent["run"], parent["state"])
        is_there = (
            source.exists() and checkpoint.read(source, mapped=True)["step"] == parent["step"]
        )
        if not is_there or (step or 0) <= parent["step"]:
            raise InputError(
                f"No state from before step {step} is left. This branch began after step "
                f"{parent['step']} of {source}."
            )
    if not step and (folder.path / micro_batches.FILE).exists():
        shutil.copy(folder.path / micro_batches.FILE, scratch)
