"""The JSON that goes with an exported file: its classes, and the form of its inputs and outputs."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from engine.errors import InputError
from engine.export.forward import Tensors, named_leaves
from engine.runner.saved_run import metrics_of
from engine.storage.folders import RunFolder
from engine.task.base import Task
from engine.task.supervised import SupervisedHooks
from engine.training.data.example import Examples

KEY = "description"  # its name in a file's metadata
FORMAT_VERSION = 1


def of_run(task: Task, folder: RunFolder) -> dict[str, Any]:
    """Describe what every format has in common. `info` may be private, so it stays out."""
    facts = {"format_version": FORMAT_VERSION, "task": task.config.task}
    facts["metrics"] = metrics_of(task, folder)
    if not isinstance(task, SupervisedHooks):
        return facts
    try:
        notes = _as_json(dict(task.export_notes()))
    except (TypeError, ValueError) as error:
        place = f"tasks/{task.config.task}: export_notes()"
        raise InputError(f"{place} must give a dict for JSON. {error}") from None
    classes = {"classes": notes.pop("classes")} if "classes" in notes else {}
    return facts | classes | {"notes": notes}


def _as_json(data: dict[str, Any]) -> Any:
    def as_list(value: Any) -> Any:
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            raise TypeError(f"It holds a {type(value).__name__}.")
        return np.asarray(value).tolist()

    return json.loads(json.dumps(data, default=as_list))


def of_inputs(examples: Examples) -> dict[str, Any]:
    """Describe the inputs of `forward` from the examples alone, for a file of bare weights."""
    batches = [named_leaves(inputs, "input") for inputs in examples.values()]
    tensors = [{k: v for k, v in each.items() if isinstance(v, Tensor)} for each in batches]
    if not tensors or any(each.keys() != tensors[0].keys() for each in tensors):
        return {}
    return {"inputs": forms(tensors, {"batch": list(examples)})}


def forms(batches: Sequence[Tensors], axes: Mapping[str, Sequence[int]]) -> list[dict[str, Any]]:
    """Give each tensor's name, dtype and shape, from batches in which the `axes` had these sizes.

    A dimension is the name of the axis that it follows, a number if it is fixed, or else None.
    """

    def dimension(sizes: tuple[int, ...]) -> str | int | None:
        if len(set(sizes)) == 1:
            return sizes[0]
        return next((name for name, own in axes.items() if tuple(own) == sizes), None)

    def shape(name: str) -> list[str | int | None]:
        first = batches[0][name]  # a squeeze() may leave another batch with fewer dimensions
        rows = [each[name].shape for each in batches]
        return [dimension(sizes) for sizes in zip(*(_padded(r, first) for r in rows), strict=True)]

    return [
        {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape(name)}
        for name, tensor in batches[0].items()
    ]


def _padded(shape: Sequence[int], like: Tensor) -> list[int]:
    return [*[1] * (like.dim() - len(shape)), *shape][: like.dim()]
