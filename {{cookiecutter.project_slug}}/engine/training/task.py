"""The general kind of task, what it is given, and how `task:` finds it."""

import gc
import importlib
import inspect
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from engine.config.layers import Layer
from engine.config.load import check_engine_keys, resolve
from engine.config.sections import Config
from engine.errors import InputError
from engine.run.metrics import MetricsLog

if TYPE_CHECKING:
    from engine.training.placement import Placement


@dataclass(frozen=True)
class Run:
    """What `Task.fit` is given."""

    dir: Path
    """The run folder. Save the model here."""
    device: str
    """"cpu", "cuda:0", ...: chosen for this process."""
    threads: int
    """The CPU threads that this process may use."""

    _placement: "Placement"
    _metrics: MetricsLog | None  # None on all ranks but the first

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        """Add a point to the curves, such as `{"val/rmse": 2.9}`. Pruning reads them too."""
        if self._metrics:
            self._metrics.append({"step": int(step)} | {k: float(v) for k, v in metrics.items()})


class Task(ABC):
    """A task with a training procedure of its own. For a network, see `SupervisedTask`.

    Annotate `config` with your subclass of `Config` to declare your own keys.
    """

    config: Config

    def __init__(self, config: Config) -> None:
        self.config = config

    def prepare(self) -> str | None:
        """Download, convert or check the data, if that is still to do.

        It runs under a lock before a run or an evaluation, and before a sweep's first trial once
        for each `data` section. That may be in another process, so leave its results on disk.

        It may return a checksum of the data. Then it runs before each trial too, and data with
        another checksum is refused in the same sweep, in a resume and in an evaluation.
        """
        return None

    @abstractmethod
    def fit(self, run: Run) -> Mapping[str, float]:
        """Train, and return the final metrics, `select.metric` among them."""

    def finish(self, run: Run, metrics: Mapping[str, float]) -> Mapping[str, float]:
        """Work after `fit` that a sweep's losers can do without. Returns further metrics.

        For a winner it runs later, in another process, with the `metrics` that `fit` gave.
        """
        return {}

    def load_model(self, run_dir: Path) -> Any:
        """The best model that `fit` saved, on the CPU."""
        raise InputError(f"The {self.config.task} task does not define load_model().")

    def evaluate(self, model: Any, split: str) -> Mapping[str, float]:
        """The metrics of `model` on "val" or "test", named `split/name`."""
        raise InputError(f"The {self.config.task} task does not define evaluate().")

    def predict(self, model: Any, inputs: Sequence[str]) -> Iterable[Mapping[str, Any]]:
        """Rows of predict.py's CSV, for the INPUT arguments that it was given."""
        raise InputError(f"The {self.config.task} task does not define predict().")

    def values_of(self, key: str) -> tuple[str, Sequence[str]]:
        """For `sweep.for_each`, from the data: the key that picks one value, and the values.

        With no values there is one search.
        """
        raise InputError(
            f"sweep.for_each is {key}, and the {self.config.task} task finds no values of that in "
            f"its data. Name them in the space: {key}=a,b"
        )

    def combine(self, key: str, models: Mapping[str, Any]) -> Any:
        """A model for `predict`, from the best one for each value of a `sweep.for_each`."""
        raise InputError(
            f"This sweep has a winner for each {key}. Give one of the folders in its best.csv."
        )


def defines(task: Task, method: str) -> bool:
    """Whether the task has its own version of a method."""
    found = vars(task).get(method, getattr(type(task), method))
    is_ours = method not in vars(task) and getattr(found, "__module__", "").startswith("engine.")
    return callable(found) and not is_ours


def find_task(name: str) -> type[Task]:
    """The one task class that `tasks/<name>` defines or, as a package, exports."""
    # A task's `torch.cuda.is_available()` must not start CUDA before a card has been chosen.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    collecting = gc.isenabled()
    gc.disable()  # collections find nothing while torch is imported, and slow it down
    try:
        module = importlib.import_module(f"tasks.{name}")
    finally:
        if collecting:
            gc.enable()
    found = {
        each
        for each in vars(module).values()
        if inspect.isclass(each)
        and issubclass(each, Task)
        and f"{each.__module__}.".startswith(f"tasks.{name}.")
    }
    leaves = [each for each in found if not any(each in other.__mro__[1:] for other in found)]
    if len(leaves) != 1:
        names = ", ".join(sorted(each.__name__ for each in leaves)) or "none"
        raise InputError(f"tasks/{name} must define one subclass of Task; it defines {names}.")
    if missing := sorted(leaves[0].__abstractmethods__):
        raise InputError(f"tasks/{name}: {leaves[0].__name__} must define {', '.join(missing)}.")
    return leaves[0]


def config_type(task: type[Task]) -> type[Config]:
    declared: type[Config] = get_type_hints(task)["config"]
    if declared is Config:
        classes = filter(inspect.isclass, vars(sys.modules[task.__module__]).values())
        if own := [c.__name__ for c in classes if issubclass(c, Config) and c is not Config]:
            raise InputError(f"{task.__name__} needs the line `config: {own[-1]}` to use it.")
    return declared


def load_task(layers: Sequence[Layer]) -> Task:
    task = find_task(check_engine_keys(layers).task)
    return task(resolve(layers, config_type(task)))
