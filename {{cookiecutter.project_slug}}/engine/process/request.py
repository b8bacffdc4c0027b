"""What passes between the runner and those who start it, who must not import it and its torch."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.config.layers import Layer
from engine.config.sections import Select

RUN_VARIABLE = "ENGINE_RUN_DIR"  # in the environment of whatever a run starts; doctor.py reads it
STORE_VARIABLE = "ENGINE_RANKS_FILE"  # where the tasks of a Slurm job meet as ranks


def under_torchrun() -> bool:
    """Tell whether torchrun, or a Slurm job of several nodes, started this process as a rank."""
    needed = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR")
    return STORE_VARIABLE in os.environ or all(name in os.environ for name in needed)


def is_other_rank() -> bool:
    """Tell whether to stay quiet, since torchrun has started the same command on rank 0."""
    return under_torchrun() and os.environ["RANK"] != "0"


@dataclass(frozen=True)
class RunRequest:
    """Asks `runner.train` for one run."""

    layers: list[Layer]
    originals: dict[Path, bytes]
    provenance: dict[str, Any]
    requirements: str
    sources: dict[str, bytes]  # the code to save; none for a process that runs from a saved copy
    run_dir: Path | None = None  # None asks for a new folder under output_dir
    cores: int | None = None  # a trial's share; None is all that we may use
    sweep_dir: Path | None = None
    # The data that a sweep has prepared already, and what `Task.prepare` said of each.
    prepared: dict[str, str | None] = field(default_factory=dict)
    first_data: dict[str, Any] = field(default_factory=dict)  # as in runner/shared_data.py
    init_checksums: dict[str, str | None] = field(default_factory=dict)  # by `train.init_from`
    # In successive halving, it pauses after so many validations unless it has beaten that score.
    rungs: dict[int, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class SweepCheck:
    """Holds what `runner.checks.check_sweep` tells a sweep's driver."""

    first_config: str  # as YAML
    select: Select
    prepared: dict[str, str | None]  # as in `RunRequest`
    checksum: str | None
    skipped: dict[str, str]  # the groups whose data the task refused, and why
    gpus: int  # that have room
    devices: int  # the most that a trial needs
    cores: int  # likewise
    validates_every: int | None  # epochs; None for a task that cannot pause and go on
    eval_batch_size: int | None  # for all trials, where their batch sizes differ
    init_checksums: dict[str, str | None]  # as in `RunRequest`
