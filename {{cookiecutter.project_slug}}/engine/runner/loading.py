"""Importing a task only after its GPUs have been chosen, since an import can start their driver."""

from pathlib import Path

from engine.config.load import Parsed
from engine.config.sections import Config, Hardware
from engine.process.calls import call
from engine.process.launcher import Launcher
from engine.process.request import under_torchrun
from engine.runner.decide import decide
from engine.storage.folders import RunFolder
from engine.task.discovery import importing_quickly, load_config
from engine.training.devices import claims
from engine.training.devices.choosing import torch_build


def reserve_gpus(parsed: Parsed) -> bool:
    """Hide every GPU but those that the config will take. Tell whether enough had room."""
    if under_torchrun():  # Its ranks take the cards in order.
        return True
    return claims.reserve(parsed.engine.hardware, torch_build())


def load_at_once(parsed: Parsed) -> Config:
    """Import the task and validate its config, for a command that never waits for a GPU."""
    reserve_gpus(parsed)
    return load_config(parsed)


def load_when_free(parsed: Parsed, run_dir: Path | None = None) -> Config:
    """Do the same, but first wait for room if the config says so."""
    if not reserve_gpus(parsed) and parsed.engine.hardware.wait_seconds:
        with Launcher() as launcher:  # A mistake must not come out only after hours of waiting.
            needed = call(launcher, f"{__name__}:{hardware_needed.__name__}", parsed, run_dir)
        if needed and needed.device not in ("cpu", "mps"):
            claims.claim(needed, torch_build())
    with importing_quickly(freeze=True):
        return load_config(parsed)


def hardware_needed(parsed: Parsed, run_dir: Path | None) -> Hardware | None:
    """Return what the run will ask for, with the task's defaults, unless it needs no GPU."""
    decision = decide(RunFolder(run_dir.resolve()) if run_dir else None, load_config(parsed))
    is_on_cpu = decision.resolved.get("device") == "cpu"
    return None if decision.action == "complete" or is_on_cpu else decision.config.hardware
