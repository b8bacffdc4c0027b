"""Importing a task only after its GPUs have been chosen, since an import can start their driver."""

from collections.abc import Sequence
from pathlib import Path

from engine.config.layers import Layer
from engine.config.load import check_engine_keys
from engine.config.sections import Config, Hardware
from engine.process.calls import call
from engine.process.launcher import Launcher
from engine.process.request import under_torchrun
from engine.runner.decide import decide
from engine.storage.folders import RunFolder
from engine.task.discovery import importing_quickly, load_config
from engine.training.devices import claims
from engine.training.devices.choosing import torch_build


def reserve_gpus(layers: Sequence[Layer]) -> bool:
    """Hide every GPU but those that the config will take. Tell whether enough had room."""
    if under_torchrun():  # whose ranks take the cards in order
        return True
    return claims.reserve(check_engine_keys(layers).hardware, torch_build())


def load_at_once(layers: Sequence[Layer]) -> Config:
    """Import the task and validate its config, for a command that never waits for a GPU."""
    reserve_gpus(layers)
    return load_config(layers)


def load_when_free(layers: Sequence[Layer], run_dir: Path | None = None) -> Config:
    """Do the same, but first wait for room if the config says so."""
    if not reserve_gpus(layers) and check_engine_keys(layers).hardware.wait_seconds:
        with Launcher() as launcher:  # a mistake must not come out only after hours of waiting
            needed = call(launcher, f"{__name__}:{hardware_needed.__name__}", layers, run_dir)
        if needed and needed.device not in ("cpu", "mps"):
            claims.claim(needed, torch_build())
    with importing_quickly(freeze=True):
        return load_config(layers)


def hardware_needed(layers: Sequence[Layer], run_dir: Path | None) -> Hardware | None:
    """Return what the run will ask for, with the task's defaults, unless it needs no GPU."""
    decision = decide(RunFolder(run_dir.resolve()) if run_dir else None, load_config(layers))
    is_on_cpu = decision.resolved.get("device") == "cpu"
    return None if decision.action == "complete" or is_on_cpu else decision.config.hardware
