"""The state that a branch starts from, and keeping it from changing or going away meanwhile."""

import contextlib
import json
import os
import shutil
import tempfile
import zlib
from pathlib import Path

from engine.config import load
from engine.config.layers import Layer, read_layers
from engine.config.sections import Config
from engine.errors import InputError
from engine.storage import files
from engine.storage.folders import RunFolder

_BESIDE = ("best.pt", "config.yaml", ".config.yaml", "run.json", "metrics.jsonl")


def state_file(given: Path) -> Path:
    """Return the file that `train.branch_from` means, or say why there is none."""
    state = given if given.suffix == ".pt" and not given.is_dir() else given / "last.pt"
    (folder := RunFolder(state.parent)).saved_layers()  # This refuses what is no run.
    folder.require_checkpoints()
    if state.name.startswith(("best", "epoch-")):
        raise InputError(
            f"{state} holds only a model, and a branch needs last.pt or one of the state-N.pt that "
            f"train.keep_state_every_epochs keeps. For its weights, set train.init_from={state}."
        )
    if not state.is_file():
        kept = sorted(path.name for path in state.parent.glob("state-*.pt"))
        others = f" It has {', '.join(kept)}." if kept else ""
        raise InputError(f"{state.parent} has no {state.name} to branch from.{others}")
    return state


def config_layers(folder: Path) -> list[Layer]:
    """Return the config that a run has trained with, whatever has been edited since."""
    return read_layers(RunFolder(folder).config_that_ran)[0]


def branch_layers(given: Path) -> list[Layer]:
    """Return the config of a branch in which nothing is changed, for --branch."""
    state = state_file(given.absolute())
    layers = config_layers(state.parent)
    keys = [f"train.branch_from={json.dumps(str(state), ensure_ascii=False)}", "tracking.name=null"]
    if (parent := load.parse(layers).engine).data_seed is None:
        keys.append(f"data_seed={parent.seed}")  # Another seed must not change the split.
    if not _is_ours_and_inside(state, parent.output_dir):  # It has moved, or is someone else's.
        keys.append(f"output_dir={Config.model_fields['output_dir'].default}")
    return [*layers, *(Layer(key, variables=None) for key in keys)]


def _is_ours_and_inside(state: Path, output_dir: Path) -> bool:
    is_ours = not hasattr(os, "getuid") or state.stat().st_uid == os.getuid()
    return is_ours and state.resolve().is_relative_to(output_dir.resolve())


def in_sweep(given: Path, sweep_dir: Path) -> Path:
    """Return the sweep's own copy of a state, from which all its trials start."""
    pinned = sweep_dir / f"parent-{zlib.crc32(os.fsencode(given)):08x}"
    if not pinned.exists():
        with (
            files.writing(pinned),
            tempfile.TemporaryDirectory(".partial", ".", sweep_dir) as stage,
        ):
            pin(state_file(given), Path(stage, "new"))
            with contextlib.suppress(OSError):  # Another trial has been quicker.
                Path(stage, "new").rename(pinned)
    return pinned


def pin(state: Path, into: Path) -> Path:
    """Fill a new folder with a state as last.pt, and with the files that describe its run."""
    with files.writing(into):
        into.mkdir(exist_ok=True)
        link_or_copy(state, into / "last.pt")
        for name in [name for name in _BESIDE if (state.parent / name).exists()]:
            copy = link_or_copy if name == "best.pt" else shutil.copyfile
            copy(state.parent / name, into / name)
    return into


def link_or_copy(source: Path, target: Path) -> None:
    """Give a checkpoint a second name. Its run replaces such a file, and never writes into it."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:  # It is on another file system, or someone else's.
        shutil.copyfile(source, target)
