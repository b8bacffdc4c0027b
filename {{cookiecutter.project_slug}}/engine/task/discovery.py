"""How `task:` in a config finds the task's class, and with it the class of its config."""

import contextlib
import gc
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from typing import get_type_hints

from engine.config.load import Parsed
from engine.config.project import task_module
from engine.config.sections import Config
from engine.errors import InputError
from engine.task.base import Task

RECIPE_PACKAGES = ["pandas", "peft", "pycocotools", "sacrebleu", "timm", "torch_geometric"]
RECIPE_PACKAGES += ["torchvision", "transformers"]


@contextlib.contextmanager
def importing_quickly(freeze: bool = False) -> Iterator[None]:
    """Pause the garbage collector, which finds nothing while torch is imported and slows it.

    With `freeze`, later collections skip all that exists by then. That is for the start of a
    command: in a caller's process, it would keep the caller's garbage alive.
    """
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if collecting:
            gc.enable()


def find_task(name: str) -> type[Task]:
    """Import `tasks/<name>`, and return the one task class that it defines or exports."""
    # A task's `torch.cuda.is_available()` must not start CUDA before a GPU has been chosen.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # which is read as the hub is imported
    try:
        with importing_quickly():
            module = importlib.import_module(task_module(name))
    except ModuleNotFoundError as error:
        if error.name not in RECIPE_PACKAGES:
            raise
        raise InputError(f"The {name} task needs: pip install {error.name}") from None
    found = {
        each
        for each in vars(module).values()
        if inspect.isclass(each)
        and issubclass(each, Task)
        and f"{each.__module__}.".startswith(f"{module.__name__}.")
    }
    leaves = [each for each in found if not any(each in other.__mro__[1:] for other in found)]
    if len(leaves) != 1:
        names = ", ".join(sorted(each.__name__ for each in leaves)) or "none"
        raise InputError(f"tasks/{name} must define one subclass of Task; it defines {names}.")
    if missing := sorted(leaves[0].__abstractmethods__):
        raise InputError(f"tasks/{name}: {leaves[0].__name__} must define {', '.join(missing)}.")
    return leaves[0]


def config_type(task: type[Task]) -> type[Config]:
    """Return the class that a task's `config` is annotated with."""
    declared: type[Config] = get_type_hints(task)["config"]
    if declared is Config:
        classes = filter(inspect.isclass, vars(sys.modules[task.__module__]).values())
        if own := [c.__name__ for c in classes if issubclass(c, Config) and c is not Config]:
            raise InputError(f"{task.__name__} needs the line `config: {own[-1]}` to use it.")
    return declared


def load_config(parsed: Parsed) -> Config:
    """Import the task that a config names, and validate it against that task's config class."""
    return parsed.resolve(config_type(find_task(parsed.engine.task)))


def new_task(config: Config) -> Task:
    """Construct the task of a config."""
    return find_task(config.task)(config)
