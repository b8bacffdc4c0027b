"""Checkpoint files: written atomically, all on the CPU, and readable by plain `torch.load`."""

import argparse
import copy
import io
import logging
import os
import pickle
import re
import zipfile
from collections import Counter, OrderedDict, defaultdict
from functools import partial
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import InputError, refuse_newer
from engine.storage import files
from engine.training.checkpoints import migrations
from engine.training.devices import shards

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_NUMPY = "numpy array"  # the key of a dict that stands for an array, which torch.load would refuse

# What people's checkpoints often hold beside the weights. Loading none of these runs any code.
_HARMLESS: list[Any] = [argparse.Namespace, PosixPath, np.ndarray, np.dtype]
_HARMLESS += [kind for kind in vars(np.dtypes).values() if isinstance(kind, type)]
_HARMLESS += [
    (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")
    for rebuild in (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])
    for core in ("core", "_core")  # NumPy 1 and 2
    if callable(rebuild)
]


class Damaged(InputError):
    """Says that a checkpoint is not as it was written."""


def save(path: Path, state: dict[str, Any]) -> None:
    """Write a checkpoint, which replaces the old one only once it is whole."""
    state = {key: portable(value, f"{path.name}: {key}") for key, value in state.items()}
    with files.atomic_write(path) as temporary:
        dump(state, temporary)


def dump(state: dict[str, Any], path: Path) -> None:
    """Write a state that is `portable`, and wait until it is on the disk."""
    with path.open("wb") as file:
        torch.save({"format_version": FORMAT_VERSION, **state}, file)
        file.flush()
        os.fsync(file.fileno())


class ToCpu:
    """Brings tensors to the CPU, each once, however many names and checkpoints have it."""

    def __init__(self, copying: bool = False, keeping: bool = True) -> None:
        """`copying` is also for those that are there already, which training would change.

        A rank that is not `keeping` them only gives its shards.
        """
        self.copying, self.keeping = copying, keeping
        self.seen: dict[Tensor, Tensor | None] = {}

    def __call__(self, tensor: Tensor) -> Tensor | None:
        if tensor not in self.seen:
            whole = shards.whole(tensor)
            self.seen[tensor] = self._moved(whole) if self.keeping else None
        return self.seen[tensor]

    def _moved(self, tensor: Tensor) -> Tensor:
        moved = tensor.to("cpu", copy=self.copying)
        return moved.contiguous() if moved.layout == torch.strided else moved


def portable(value: Any, name: str, is_state: bool = False, to_cpu: ToCpu | None = None) -> Any:
    """Return `value` in a form that plain `torch.load` opens on any machine, or refuse it.

    A defaultdict becomes a plain dict, which will not do where it `is_state` to continue from.
    """
    if type(value) in (int, float, bool, str, type(None)):
        return value
    to_cpu = to_cpu or ToCpu()
    if isinstance(value, Tensor):
        return to_cpu(value)
    inner = partial(portable, is_state=is_state, to_cpu=to_cpu)
    if type(value) in (list, tuple):
        return type(value)(inner(item, f"{name}[{n}]") for n, item in enumerate(value))
    if is_state and isinstance(value, defaultdict):
        raise InputError(f"{name} is a defaultdict, which a checkpoint cannot hold. Give dict(it).")
    if isinstance(value, dict):
        items = {_loadable(k, name): inner(v, f"{name}[{k!r}]") for k, v in value.items()}
        items = type(value)(items) if type(value) in (Counter, OrderedDict) else items
        if hasattr(value, "_metadata"):  # a state dict, with the versions of its modules
            vars(items := OrderedDict(items)).update(_metadata=value._metadata)
        return items
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        np.save(buffer := io.BytesIO(), value)
        raw = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        return {_NUMPY: raw, "is_scalar": isinstance(value, np.generic)}
    return _loadable(value, name)


def _loadable(value: Any, name: str) -> Any:
    try:
        if type(value) not in (int, str, torch.dtype):
            torch.save(value, buffer := io.BytesIO())
            return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise InputError(
            f"{name} holds a {type(value).__name__}, which a checkpoint cannot. Use numbers, text, "
            "lists, tuples, dicts, tensors and NumPy arrays."
        ) from None
    return value


def _restored(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_restored, value))
    if isinstance(value, dict) and _NUMPY in value:
        array = np.load(io.BytesIO(value[_NUMPY].numpy()))
        return array[()] if value["is_scalar"] else array
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _restored(item)
    return value


def read(path: Path, mapped: bool = False) -> Any:
    """Open any file that `torch.save` wrote, without running code from it."""
    with torch.serialization.safe_globals(_HARMLESS):
        return _restored(torch.load(path, map_location="cpu", weights_only=True, mmap=mapped))


def refused_object(error: Exception) -> str | None:
    """Return the class or function for which `read` refused a whole file, if that is why."""
    found = re.search(r"GLOBAL (\S+)|but got <class '(.*?)'>", str(error))
    return found[1] or found[2] if found and isinstance(error, pickle.UnpicklingError) else None


def load(path: Path, mapped: bool = False) -> dict[str, Any]:
    """Read a checkpoint of ours, or say why it cannot be used.

    If it is `mapped`, the weights and moments take no memory until they are copied from the file.
    That is for the run's own process, under which nobody replaces the file.
    """
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        state: dict[str, Any] = read(path, mapped)
        version = state["format_version"]
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except MemoryError:
        raise
    except Exception as error:
        if name := refused_object(error):
            raise InputError(
                f"{path} holds a Python object ({name}), and loading that could run code. If you "
                "trust the file, allow it with torch.serialization.add_safe_globals in the task."
            ) from None
        raise Damaged(
            f"{path} is damaged ({str(error).partition(chr(10))[0]}). Restore it from a copy, or "
            "start a new run; train.init_from can take the weights of a checkpoint that is whole."
        ) from None
    refuse_newer(version, FORMAT_VERSION, path)
    for key in state.keys() - {"model", "optimizer", "ema"} if mapped else ():
        state[key] = copy.deepcopy(state[key])  # The task may keep these.
    return migrations.of_model(state)


def load_best(run_dir: Path, mapped: bool = False) -> dict[str, Any]:
    """Read a run's best.pt, or the very same model from another of its checkpoints."""
    try:
        return load(run_dir / "best.pt", mapped)
    except InputError as error:
        is_lost = isinstance(error, Damaged) or not (run_dir / "best.pt").exists()
        if not is_lost or not (run_dir / "last.pt").exists():
            raise
        problem = str(error).partition(". Restore")[0].rstrip(".")
    last = load(run_dir / "last.pt")
    if not last["best"]:
        log.warning(f"{run_dir} has not validated yet, so this is last.pt.")
        return last
    epoch = last["best"]["epoch"]
    if (kept := run_dir / f"epoch-{epoch}.pt").exists():
        return load(kept)
    if last["is_best_model"]:
        keys = ["model", "frozen", "info", "data", "epoch", "step", "total_steps"]
        keys += ["attributes", "task"]
        return {k: last[k] for k in keys if k in last} | {"metrics": last["best"]["metrics"]}
    raise Damaged(
        f"{problem}. No other checkpoint has the model of epoch {epoch}, which was the best. "
        f"Restore the file from a copy, or train it again: python train.py -c {run_dir}/config.yaml"
    )


def load_model(run_dir: Path, name: str | None) -> dict[str, Any]:
    """Read the named checkpoint of a run, or else its best, with the model as it is validated."""
    if not name:
        return load_best(run_dir)
    saved = load(run_dir / name)
    if "model" not in saved:
        raise InputError(f"{run_dir / name} holds no model.")
    weights, average = saved["model"], saved.get("ema", {})
    for key in average.keys() & weights.keys():  # In place, it reaches a tied weight's other names.
        weights[key].copy_(average[key])
    return saved


def load_last(run_dir: Path) -> dict[str, Any]:
    """Read a run's last.pt. It gives nothing if the run never reached its first checkpoint."""
    # last.pt is always written first, so a best.pt without it means that it was lost.
    if (run_dir / "last.pt").exists() or (run_dir / "best.pt").exists():
        last = load(run_dir / "last.pt", mapped=True)
        return last if last["step"] else {}  # With `train.epochs: 0`, nothing has been trained.
    return {}
