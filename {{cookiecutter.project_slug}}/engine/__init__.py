"""The engine's public names. Every name that is not listed here is private and may change.

They load on first use, so `import engine` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.config.sections import Config, Section, Select
    from engine.errors import InputError
    from engine.process.isolation import isolated
    from engine.runner.notebook import train
    from engine.runner.saved_run import load_run
    from engine.storage.files import atomic_write
    from engine.task.base import Run, Task
    from engine.task.source import BatchSource
    from engine.task.supervised import Step
    from engine.training.supervised import SupervisedTask

__all__ = ["BatchSource", "Config", "InputError", "Run", "Section", "Select", "Step"]
__all__ += ["SupervisedTask", "Task", "atomic_write", "isolated", "load_run", "train"]

_MODULES = {
    **dict.fromkeys(["Config", "Section", "Select"], "config.sections"),
    **dict.fromkeys(["Run", "Task"], "task.base"),
    "BatchSource": "task.source",
    "InputError": "errors",
    "Step": "task.supervised",
    "SupervisedTask": "training.supervised",
    "atomic_write": "storage.files",
    "isolated": "process.isolation",
    "load_run": "runner.saved_run",
    "train": "runner.notebook",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(import_module(f"engine.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
