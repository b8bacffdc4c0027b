"""Training batches that depend on the model, as in self-play, and so cannot be a data set."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn


class BatchSource(ABC):
    """Makes training batches in the training process, on one rank. Give it as "train"."""

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of batches in an epoch."""

    @abstractmethod
    def example(self) -> Any:
        """Return the inputs of two samples, for the model's summary."""

    @abstractmethod
    def start(self, model: nn.Module) -> None:
        """Receive the model that will be trained, on its device, before any call below."""

    @abstractmethod
    def next_batch(self, number: int) -> tuple[Any, Any]:
        """Return the `(inputs, targets)` of the run's batch `number`, counted from 0.

        `random`, NumPy and torch are seeded for it, so a checkpoint needs no random state.
        """

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return all else that later batches depend on, in the types that `info` can hold."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` returned."""
