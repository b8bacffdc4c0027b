"""The engine's public names. Every name that is not listed here is private and may change.

They load on first use, so `import engine` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.config.sections import Config, Section, Select
    from engine.errors import InputError
    from engine.process.isolation import isolated
    from engine.training.loaded import load_run
    from engine.training.source import BatchSource
    from engine.training.supervised import SupervisedTask
    from engine.training.task import Run, Task

__all__ = [
    "BatchSource",
    "Config",
    "InputError",
    "Run",
    "Section",
    "Select",
    "SupervisedTask",
    "Task",
    "isolated",
    "load_run",
]

_MODULES = {
    "BatchSource": "training.source",
    "Config": "config.sections",
    "InputError": "errors",
    "Run": "training.task",
    "Section": "config.sections",
    "Select": "config.sections",
    "SupervisedTask": "training.supervised",
    "Task": "training.task",
    "isolated": "process.isolation",
    "load_run": "training.loaded",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'engine' has no attribute {name!r}")
    return getattr(import_module(f"engine.{_MODULES[name]}"), name)
