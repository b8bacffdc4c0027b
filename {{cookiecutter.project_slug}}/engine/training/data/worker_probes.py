"""Whether a loader worker would give the batches that the training process itself gives."""

import inspect
import pickle
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset

from engine.process import forks
from engine.task.base import defines
from engine.training.data.datasets import Datasets
from engine.training.data.fingerprint import sums_of
from engine.training.run import Position

FOLLOWS_THE_RUN = "the batches depend on the step or the task's state, which a worker cannot see"
UNPICKLABLE = "a worker cannot hand over a batch that does not pickle"


def why_no_workers(datasets: Datasets, split: str) -> str:
    """Read a small batch twice in a fork, as a worker would, and return what speaks against one."""

    def look() -> str:
        has_read_the_state = _watch_state(datasets.task)
        first = sums_of("batch", batch := datasets.head(split, 2))
        if has_read_the_state():
            return FOLLOWS_THE_RUN
        try:
            pickle.dumps(batch)
        except Exception:  # a worker would lose such a batch, and the run would wait for ever
            return UNPICKLABLE
        is_same = split in datasets.streams or sums_of("batch", datasets.head(split, 2)) == first
        return "" if is_same else "the data set has a random generator or other state of its own"

    if split in datasets.in_memory or split not in datasets.splits or not forks.SUPPORTED:
        return ""
    why = forks.in_fork(look, patient=True) if datasets.can_fork else None
    return "the data set cannot be read in a forked process" if why is None else why


def _watch_state(task: Any) -> Callable[[], bool]:
    """Return what tells whether the step, the epoch or the task's state has been read since."""
    read, position = _watch(task), getattr(getattr(task, "run", None), "at", None)
    moments = _watch(position) if isinstance(position, Position) else set()
    if defines(task, "state_dict"):
        read.clear()
        task.state_dict()
    values = {name: getattr(task, name, None) for name in set(read) - {"config", "info", "run"}}
    state = {k for k, v in values.items() if not k.startswith("__") and not inspect.ismethod(v)}
    is_in_the_data = any(isinstance(values[name], Dataset) for name in state)
    read.clear()
    moments.clear()
    return lambda: is_in_the_data or bool(read & state or moments & {"step", "epoch"})


def _watch(thing: Any) -> set[str]:
    """Collect the names of the attributes that are read from now on. This is for a fork alone."""
    names = set[str]()

    def get(watched: object, name: str) -> Any:
        names.add(name)
        return object.__getattribute__(watched, name)

    thing.__class__ = type(type(thing).__name__, (type(thing),), {"__getattribute__": get})
    return names
