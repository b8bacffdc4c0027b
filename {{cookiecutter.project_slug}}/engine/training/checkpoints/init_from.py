"""`train.init_from`: weights that other code saved, with whatever wrappers it used."""

import contextlib
import hashlib
import logging
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engine.errors import InputError, listed, refuse_newer
from engine.training.checkpoints import checkpoint, frozen

log = logging.getLogger(__name__)

_SAVE_ALONE = "Save the weights alone, with torch.save(model.state_dict(), path)."


def init_from(model: nn.Module, path: Path) -> None:
    """Load every tensor of the file that fits the model, and report the rest."""
    own = model.state_dict()
    given = {_unwrapped(key, own): value for key, value in _read(path, model).items()}
    if prefix := _common_prefix(given, own, path):
        given = {key.replace("_orig_mod.", "").removeprefix(prefix): v for key, v in given.items()}
    fitting = _fitting(given, own)
    mismatches = {
        "not in the file": [key for key in own if key not in given],
        "not in the model": [key for key in given if key not in own],
        "of another shape": [key for key in given if key in own and key not in fitting],
    }
    report = "".join(f"\n  {kind}: {listed(keys)}" for kind, keys in mismatches.items() if keys)
    if not fitting:
        raise InputError(f"train.init_from: nothing in {path} fits the model.{report}")
    if (share := _share_found(model, fitting)) < 0.5:
        raise InputError(
            f"train.init_from: {path} has only {share:.0%} of the model's weights, apart from its "
            f"last layer. To start from so few, load them in build_model().{report}"
        )
    own.update(fitting)  # `own` also carries the modules' versions, which some insist on
    model.load_state_dict(own)
    source = f"{path}, without the prefix {prefix!r}" if prefix else path
    loaded = f"Loaded {len(fitting)} of the model's {len(own)} tensors from {source}.{report}"
    log.log(logging.WARNING if report else logging.INFO, loaded)


def _share_found(model: nn.Module, found: Collection[str]) -> float:
    """Return the share of the parameters' elements that were found. The last layer may be new."""
    named = list(model.named_parameters(remove_duplicate=False))
    head = named[-1][0].rpartition(".")[0] if named else ""
    body = {p for name, p in named if name.rpartition(".")[0] != head}
    loaded = body & {p for name, p in named if name in found}
    return sum(p.numel() for p in loaded) / sum(p.numel() for p in body) if body else 1.0


def _fitting(given: Mapping[str, Tensor], own: Mapping[str, Any]) -> dict[str, Tensor]:
    return {k: v for k, v in given.items() if v.shape == getattr(own.get(k), "shape", None)}


def _common_prefix(given: Mapping[str, Tensor], own: Mapping[str, Any], path: Path) -> str:
    """Return the prefix, such as Lightning's `net.`, without which the most tensors fit."""
    fits = Counter[str]()
    for key, value in given.items():
        parts = key.replace("_orig_mod.", "").split(".")
        for cut in range(1, len(parts)):
            fits[".".join([*parts[:cut], ""])] += len(_fitting({".".join(parts[cut:]): value}, own))
    best = [prefix for prefix, count in fits.items() if count and count == max(fits.values())]
    if not best or fits[best[0]] <= len(_fitting(given, own)):
        return ""
    if len(best) > 1:
        raise InputError(
            f"train.init_from: {path} holds several models that fit ({listed(best)}). "
            "Save the one that you mean in a file of its own."
        )
    return best[0]


def _file(path: Path) -> Path:
    return path / "best.pt" if path.is_dir() else path


def checksum(path: Path) -> str | None:
    """Return the SHA-256 of the file that `train.init_from` means, if it can be read."""
    with contextlib.suppress(OSError), _file(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def _read(path: Path, model: nn.Module) -> dict[str, Tensor]:
    path = _file(path)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"train.init_from: cannot read {path}: {error.strerror}.") from None
    try:
        if start[8:9] == b"{":  # a safetensors file, whatever its name
            from safetensors.torch import load_file

            return load_file(path)
        saved = checkpoint.read(path)
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        raise InputError(f"train.init_from: {path} {_why_refused(path, start, error)}") from None
    if not isinstance(saved, dict):
        raise InputError(f"train.init_from: {path} holds no state dict. {_SAVE_ALONE}")
    if {"format_version", "model"} <= saved.keys():
        refuse_newer(saved["format_version"], checkpoint.FORMAT_VERSION, path)
        names = model.state_dict().keys()
        left_out = {name: sum for name, sum in saved.get("frozen", {}).items() if name in names}
        saved = {"model": frozen.whole_weights(saved | {"frozen": left_out}, model)}
    for name in ("model", "state_dict", "model_state_dict", "net"):
        if isinstance(saved.get(name), dict):
            saved = saved[name]
    if not (tensors := {str(k): v for k, v in saved.items() if isinstance(v, Tensor)}):
        raise InputError(
            f"train.init_from: {path} holds {listed(list(map(str, saved))) or 'nothing'}, and no "
            f"tensors, bare or under model, state_dict, model_state_dict or net. {_SAVE_ALONE}"
        )
    return tensors


def _why_refused(path: Path, start: bytes, error: Exception) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Fetch them with: git lfs pull"
    if "TorchScript" in str(error):
        return f"is a TorchScript archive. Open it with torch.jit.load. {_SAVE_ALONE}"
    if name := checkpoint.refused_object(error):
        return f"holds a Python object ({name}), and loading that could run code. {_SAVE_ALONE}"
    if "Unsupported operand" in str(error) and start.startswith((b"PK", b"\x80")):
        return f"has a pickle protocol that torch cannot load safely. {_SAVE_ALONE}"
    is_ours = start.startswith((b"PK", b"\x80")) or start[8:9] == b"{"
    if not start or (is_ours and not zipfile.is_zipfile(path)):
        return "is cut short or damaged. Copy or download it again."
    return "is not a file that torch.save or safetensors wrote, or it is damaged."


def _unwrapped(key: str, own: Collection[str]) -> str:
    """Strip wrappers' prefixes. They nest in any order, and a real submodule may be `module`."""
    bare = key.replace("_orig_mod.", "")
    while bare not in own and bare.startswith("module."):
        bare = bare.removeprefix("module.")
    return bare if bare in own else key
