"""Checkpoint files: written atomically, all on the CPU, and readable by plain `torch.load`."""

import io
import logging
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.errors import InputError, refuse_newer
from engine.run import files
from engine.training import nested

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def save(path: Path, state: dict[str, Any]) -> None:
    on_cpu = nested.map_leaves(_portable, state)
    on_cpu["model"] = OrderedDict(on_cpu["model"])
    on_cpu["model"]._metadata = getattr(state["model"], "_metadata", None)  # the modules' versions
    with files.replacing(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **on_cpu}, file)


def _portable(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.cpu().contiguous() if leaf.layout == torch.strided else leaf.cpu()


def load(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = state["format_version"]
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is damaged ({str(error).partition(chr(10))[0]}). Restore it from a copy, or "
            "start a new run; train.init_from can take the weights of a checkpoint that is whole."
        ) from None
    refuse_newer(version, FORMAT_VERSION, path)
    return state


def load_best(run_dir: Path) -> dict[str, Any]:
    if not (run_dir / "best.pt").exists() and (run_dir / "last.pt").exists():
        log.warning(f"{run_dir} has no best.pt yet, so this is last.pt.")
        return load(run_dir / "last.pt")
    return load(run_dir / "best.pt")


def load_last(run_dir: Path) -> dict[str, Any] | None:
    """None for a run that never reached its first checkpoint."""
    # last.pt is always written first, so a best.pt without it means that it was lost.
    if (run_dir / "last.pt").exists() or (run_dir / "best.pt").exists():
        return load(run_dir / "last.pt")
    return None


def check_plain(info: dict[str, Any], task: str) -> None:
    """Find out before training, not at the first resume, that a checkpoint would not load."""
    try:
        torch.save(info, buffer := io.BytesIO())
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise InputError(
            f"tasks/{task}: self.info may hold only numbers, text, lists, dicts and tensors. "
            "Convert paths and NumPy values."
        ) from None
