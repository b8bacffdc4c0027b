"""The general kind of task, and the `Run` that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from engine.config.sections import Config
from engine.errors import InputError


class Run(ABC):
    """Tells `Task.fit` where to train and to save, and takes its curves."""

    device: str
    """"cpu", "cuda:0", ...: chosen for this process."""
    threads: int
    """The CPU threads that this process may use."""

    @property
    @abstractmethod
    def dir(self) -> Path:
        """The run folder. Save the model here."""

    @property
    @abstractmethod
    def step(self) -> int:
        """The optimizer steps that a `SupervisedTask` has finished."""

    @property
    @abstractmethod
    def epoch(self) -> int:
        """The epochs that it has finished, with their validation."""

    @property
    @abstractmethod
    def total_steps(self) -> int:
        """The steps of its whole run. They are known once the model has been built."""

    @abstractmethod
    def log(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Add a point to the curves, such as `{"val/rmse": 2.9}`. Pruning reads them too."""

    @abstractmethod
    def log_image(self, name: str, image: Any) -> None:
        """Show an image or a batch of them in TensorBoard, with values from 0 to 1 or as uint8."""

    @abstractmethod
    def log_text(self, name: str, text: str) -> None:
        """Show a text in TensorBoard."""


class Task(ABC):
    """Subclass this for a training procedure of your own. For a network, see `SupervisedTask`.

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
        """Do work after `fit` that a sweep's losers can do without, and return further metrics.

        For a winner it runs later, in another process, with the `metrics` that `fit` gave.
        """
        return {}

    def load_model(self, run_dir: Path) -> Any:
        """Return the best model that `fit` saved, on the CPU."""
        raise InputError(f"The {self.config.task} task does not define load_model().")

    def evaluate(self, model: Any, split: str) -> Mapping[str, float]:
        """Return the metrics of `model` on "val" or "test", named `split/name`."""
        raise InputError(f"The {self.config.task} task does not define evaluate().")

    def predict(self, model: Any, inputs: Sequence[str]) -> Iterable[Mapping[str, Any]]:
        """Return the rows of predict.py's CSV, for the INPUT arguments that it was given."""
        raise InputError(f"The {self.config.task} task does not define predict().")

    def values_of(self, key: str) -> tuple[str, Sequence[str]]:
        """Return, for `sweep.for_each`, the key that picks one value and the values in the data.

        With no values there is one search.
        """
        raise InputError(
            f"sweep.for_each is {key}, and the {self.config.task} task finds no values of that in "
            f"its data. Name them in the space: {key}=a,b"
        )

    def combine(self, key: str, models: Mapping[str, Any]) -> Any:
        """Make one model for `predict` from the best one for each value of a `sweep.for_each`."""
        raise InputError(
            f"This sweep has a winner for each {key}. Give one of the folders in its best.csv."
        )


def defines(task: Task, method: str) -> bool:
    """Tell whether the task has its own version of a method, rather than one from `engine`."""
    found = getattr(task, method)
    return callable(found) and not getattr(found, "__module__", "").startswith("engine.")
