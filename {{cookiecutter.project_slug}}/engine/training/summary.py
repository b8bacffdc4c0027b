"""summary.txt: torchinfo's table, from a copy of the model on the CPU."""

import copy
from typing import TYPE_CHECKING, Any

import torch
import torchinfo
from torch import nn

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask


def summarize_model(task: "SupervisedTask", model: nn.Module, inputs: Any) -> str:
    """Never fails: a table is not worth a run. `model` is still on the CPU."""
    try:
        twin = copy.deepcopy(model).eval()  # torchinfo changes the modes of submodules
        calls = []  # what the model itself is called with, after the task's forward()
        hook = twin.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            task.forward(twin, inputs)
            hook.remove()
            args, kwargs = calls[0]
            data, kwargs = (args, kwargs) if args else (kwargs, {})
            table = torchinfo.summary(twin, input_data=data, device="cpu", verbose=0, **kwargs)
        return f"{table}\n"
    except Exception as error:
        count = sum(parameter.numel() for parameter in model.parameters())
        return f"{model}\n\nTotal params: {count:,}\ntorchinfo could not trace it: {error}\n"
