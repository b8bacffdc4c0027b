"""Bare weights, as safetensors or as a state dict that torch.save wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from engine.errors import InputError, RunError, listed
from engine.export.description import KEY
from engine.storage import files
from engine.storage.folders import RunFolder
from engine.task.base import Task, defines
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import checkpoint
from engine.training.model import whole_weights

SUFFIXES = (".safetensors", ".pth")


def of_run(task: Task, model: nn.Module, folder: RunFolder) -> dict[str, Any]:
    """Return the state dict that a new model from `build_model` takes."""
    if defines(task, "load_model"):
        return model.state_dict()
    # Not the model's own, since in evaluation mode an adapter may have merged itself.
    assert isinstance(task, SupervisedHooks)
    state: dict[str, Any] = whole_weights(
        task, checkpoint.load_model(folder.path, folder.checkpoint), model
    )
    return state


def write(state: dict[str, Any], path: Path, facts: Mapping[str, Any]) -> None:
    """Write the weights with their description, and compare what the file then gives."""
    if path.suffix == ".pth":  # a state dict has no room for the description
        with path.open("wb") as file:
            torch.save(state, file)
        files.write_record(path.with_name(f"{path.name}.json"), dict(facts))
        found = checkpoint.read(path)
    else:
        _write_safetensors(state, path, facts)
        found = safetensors.torch.load_file(path)
    tensors = [key for key, value in state.items() if isinstance(value, Tensor)]
    if wrong := [key for key in tensors if not torch.equal(_bits(found[key]), _bits(state[key]))]:
        raise RunError(f"{path.name} came back with other values in {listed(wrong)}. Try again.")


def _write_safetensors(state: dict[str, Any], path: Path, facts: Mapping[str, Any]) -> None:
    if other := [k for k, v in state.items() if getattr(v, "layout", None) != torch.strided]:
        raise InputError(
            f"safetensors holds dense tensors only, and so not the model's {listed(other)}. "
            "Export it as .pth."
        )
    # It refuses tensors that share memory, so tied weights get a copy under each of their names.
    copies = {k: v.clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    path.touch()
    mode = path.stat().st_mode  # the library would make the file readable by its owner only
    try:
        safetensors.torch.save_file(copies, path, {"format": "pt", KEY: files.to_json(facts)})
    except safetensors.SafetensorError as error:
        raise RunError(f"Cannot write {path.name}: {error}") from None
    path.chmod(mode)


def _bits(tensor: Tensor) -> Tensor:
    tensor = (
        tensor if tensor.layout == torch.strided else tensor.to_sparse_coo().coalesce().values()
    )
    return tensor.reshape(-1).contiguous().view(torch.uint8)
