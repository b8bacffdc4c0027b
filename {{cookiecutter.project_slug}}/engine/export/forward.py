"""The task's `forward` as a module from named tensors to named tensors, which is what is traced."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from engine.errors import listed
from engine.export.failures import NotExportable
from engine.task import nested
from engine.task.supervised import SupervisedHooks

Tensors = dict[str, Tensor]


class Forward(nn.Module):
    """Puts its arguments into the containers of an `example`, and calls the task's `forward`."""

    def __init__(self, task: SupervisedHooks, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model, self.training = model, False  # eval() would call the model's own again
        self.outputs_for = lambda tensors: task.forward(self.model, _refilled(example, tensors))

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(nested.tensors(self.outputs_for(tensors)))
        return outputs[0] if len(outputs) == 1 else outputs


def _refilled(example: Any, tensors: tuple[Tensor, ...]) -> Any:
    each = iter(tensors)
    return nested.map_leaves(lambda leaf: None if leaf is None else next(each), example)


def named_leaves(data: Any, default: str, path: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Name what `data` holds by its keys, or else as `default`, `default_0`, `default_1`, ..."""
    if (items := nested.items_of(data)) is None:
        words = path if path and isinstance(path[0], str) else (default, *path)
        return {} if data is None else {re.sub(r"\W", "_", "_".join(map(str, words))): data}
    found: dict[str, Any] = {}
    for key, item in items.items():
        for name, leaf in named_leaves(item, default, (*path, key)).items():
            while name in found:
                name += "_"
            found[name] = leaf
    return found


def input_tensors(inputs: Any) -> Tensors:
    """Name the tensors of a batch's inputs. Anything else would become a constant in the file."""
    found = named_leaves(inputs, "input")
    if other := [f"{k} is a {type(v).__name__}" for k, v in found.items() if _is_other(v)]:
        raise NotExportable(
            f"the file could take only dense tensors, and of the inputs, {listed(other)}. Have "
            "collate() give tensors, and build anything else from them in forward()"
        )
    return found


def _is_other(leaf: Any) -> bool:
    return not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested
