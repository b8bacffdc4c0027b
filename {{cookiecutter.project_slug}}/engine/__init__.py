"""The engine's public names. Every name that is not listed here is private and may change.

They load on first use, so `import engine` does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from engine.config.sections import Config, Section, Select
    from engine.errors import InputError
    from engine.process.isolation import isolated
    from engine.runner.saved_run import load_run
    from engine.storage.files import atomic_write
    from engine.task.base import Run, Task
    from engine.task.source import BatchSource
    from engine.training.supervised import SupervisedTask

__all__ = ["BatchSource", "Config", "InputError", "Run", "Section", "Select", "SupervisedTask"]
__all__ += ["Task", "atomic_write", "isolated", "load_run"]

_MODULES = {
    "config.sections": ["Config", "Section", "Select"],
    "errors": ["InputError"],
    "process.isolation": ["isolated"],
    "runner.saved_run": ["load_run"],
    "storage.files": ["atomic_write"],
    "task.base": ["Run", "Task"],
    "task.source": ["BatchSource"],
    "training.supervised": ["SupervisedTask"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"engine.{module}"), name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
