"""An order to train, as the command line or a sweep hands it to `training.session.train`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.config.layers import Layer

RUN_VARIABLE = "ENGINE_RUN_DIR"  # in the environment of whatever a run starts; doctor.py reads it
STORE_VARIABLE = "ENGINE_RANKS_FILE"  # where the tasks of a Slurm job meet as ranks


@dataclass(frozen=True)
class Job:
    layers: list[Layer]
    originals: dict[Path, bytes]
    provenance: dict[str, Any]
    requirements: str
    run_dir: Path | None = None  # None asks for a new folder under output_dir
    cores: int | None = None  # a trial's share; None is all that we may use
    sweep_dir: Path | None = None
    # The data that a sweep has prepared already, and what `Task.prepare` said of each.
    prepared: dict[str, str | None] = field(default_factory=dict)
