"""`train.init_from`: weights that other code saved, with whatever wrappers it used."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, refuse_newer
from engine.training.checkpoint import FORMAT_VERSION

log = logging.getLogger(__name__)


def init_from(model: nn.Module, path: Path) -> None:
    own = model.state_dict()
    given = {_unwrapped(key, own): value for key, value in _read(path).items()}
    fitting = {
        k: v for k, v in given.items() if k in own and v.shape == getattr(own[k], "shape", None)
    }
    mismatches = {
        "not in the file": [key for key in own if key not in given],
        "not in the model": [key for key in given if key not in own],
        "of another shape": [key for key in given if key in own and key not in fitting],
    }
    report = "".join(f"\n  {kind}: {_some(keys)}" for kind, keys in mismatches.items() if keys)
    if not fitting:
        raise InputError(f"train.init_from: nothing in {path} fits the model.{report}")
    own.update(fitting)  # `own` also carries the modules' versions, which some insist on
    model.load_state_dict(own)
    level = logging.WARNING if report else logging.INFO
    log.log(level, f"Loaded {len(fitting)} of the model's {len(own)} tensors from {path}.{report}")


def _read(path: Path) -> dict[str, Tensor]:
    path = path / "best.pt" if path.is_dir() else path
    try:
        saved: Any = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"train.init_from: cannot read {path}: {error.strerror}.") from None
    except Exception:
        raise InputError(
            f"train.init_from: {path} is damaged, or holds objects whose loading could run code. "
            "Save the weights alone, with torch.save(model.state_dict(), path)."
        ) from None
    if not isinstance(saved, dict):
        raise InputError(f"train.init_from: {path} holds no state dict.")
    if {"format_version", "model"} <= saved.keys():
        refuse_newer(saved["format_version"], FORMAT_VERSION, path)
    for name in ("model", "state_dict", "model_state_dict", "net"):
        if isinstance(saved.get(name), dict):
            saved = saved[name]
    return {str(key): value for key, value in saved.items() if isinstance(value, Tensor)}


def _unwrapped(key: str, own: Collection[str]) -> str:
    """Wrappers nest in any order, and a real submodule may be called `module` too."""
    bare = key.replace("_orig_mod.", "")
    while bare not in own and bare.startswith("module."):
        bare = bare.removeprefix("module.")
    return bare if bare in own else key


def _some(keys: list[str]) -> str:
    return ", ".join(keys[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")
