"""The kind of task that supplies data, a model, a loss and metrics, and leaves the loop to us."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from engine.config.sections import Config
from engine.errors import InputError
from engine.training import checkpoint, inference, loop, nested, prediction
from engine.training.batches import Batch, form_of, is_pair
from engine.training.memory import Splitter
from engine.training.placement import tf32
from engine.training.source import BatchSource
from engine.training.task import Run, Task

_CANNOT_STACK = ("default_collate", "equal size", "not resizable", "KeyError")


class SupervisedTask(Task):
    """Define the three abstract methods. The others have defaults."""

    info: dict[str, Any]
    """What `load_data` learns and the model or predictions need, such as the class names.

    It travels in every checkpoint, so keep to numbers, text, lists, dicts, tensors and arrays.
    """

    splittable: bool = True
    """False where the samples of a batch interact, as in a contrastive loss.

    The engine then never cuts a batch, so running out of memory is an error.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.info = {}
        self._splitter = Splitter("at a time in infer()")

    @abstractmethod
    def load_data(self) -> Mapping[str, Dataset[Any] | BatchSource]:
        """The "train", "val" and, if there is one, "test" sets of `(inputs, target)` samples."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """A new model on the CPU, from `self.config` and `self.info` alone."""

    @abstractmethod
    def loss(self, outputs: Any, targets: Any) -> Tensor:
        """The loss of each sample, or their plain mean. For other means, see `loss_count`."""

    def loss_count(self, inputs: Any, targets: Any) -> float | Tensor:
        """Override it where `loss` is a mean over other things than samples, such as real tokens.

        It gives their number in a batch that is still on the CPU. Pieces, accumulated batches,
        ranks and evaluation are weighted by it, and an unreduced loss is summed and divided by it.
        """
        return Batch.whole(inputs, targets).size

    def measure(self, outputs: Any, targets: Any) -> Mapping[str, Tensor]:
        """For each name, one value per sample of an evaluation batch."""
        return {}

    def summarize(self, values: Mapping[str, Tensor]) -> Mapping[str, float]:
        """A split's metrics from all that `measure` gave. Override it for RMSE, AUC and so on."""
        return {name: each.double().mean().item() for name, each in values.items()}

    def score(self, model: nn.Module, split: str) -> Mapping[str, float]:
        """Override it where "val" and "test" are no sets of samples: graphs, games.

        Returns metrics named `split/name`, or none if there is no such split. Those of "val" may
        include the test metrics, which stay unseen until the best model's are reported.
        """
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> tuple[Any, Any]:
        """Samples -> `(inputs, targets)` of a batch."""
        if not is_pair(samples[0]):
            raise InputError(
                f"tasks/{self.config.task}: a sample must be (inputs, target), not "
                f"{form_of(samples[0])}. Or define collate(), to make a batch's (inputs, targets)."
            )
        try:
            inputs, targets = default_collate(samples)
        except (TypeError, RuntimeError, KeyError) as error:
            if not any(sign in repr(error) for sign in _CANNOT_STACK):
                raise
            raise InputError(
                f"tasks/{self.config.task}: torch cannot stack these samples, so define collate() "
                f"to make a batch's (inputs, targets). {type(error).__name__}: {error}"
            ) from None
        return inputs, targets

    def augment(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """Change a training batch, in the loader. `random`, NumPy and torch are seeded for it."""
        return inputs, targets

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        """Call the model, with the batch on its device. `model` may be a DDP wrapper."""
        return model(inputs)

    def read_inputs(self, inputs: Sequence[str]) -> Iterable[tuple[str, Any]]:
        """For predict.py: its INPUT arguments -> a name and the model inputs of each sample."""
        raise InputError(
            f"The {self.config.task} task does not define read_inputs(), which turns the inputs "
            "into samples. docs/tasks.md has an example."
        )

    def describe(self, output: Any) -> Mapping[str, Any]:
        """For predict.py: the model's output for one sample, on the CPU -> CSV columns."""
        values = [value for each in nested.tensors(output) for value in each.flatten().tolist()]
        return {f"output_{index}": value for index, value in enumerate(values)}

    def infer(self, model: nn.Module, inputs: Any) -> Any:
        """To call, not to override: `forward` in evaluation mode, with the outputs on the CPU.

        It keeps no gradients, and takes the samples in pieces if memory runs out.
        """
        self._splitter.splittable = self.splittable
        return prediction.infer(self, model, Batch.whole(inputs), self._splitter)

    # The engine's side of `Task`.

    def fit(self, run: Run) -> Mapping[str, float]:
        with tf32(self.config.hardware.tf32):
            return loop.Trainer(self, run).fit()

    def load_model(self, run_dir: Path) -> nn.Module:
        saved = checkpoint.load_best(run_dir)
        self.info, self._fingerprint = saved["info"], saved["data"]
        return inference.rebuild(self, saved["model"], run_dir)

    def evaluate(self, model: nn.Module, split: str) -> Mapping[str, float]:
        return inference.evaluate(self, model, split, self._fingerprint)

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[Mapping[str, Any]]:
        return prediction.predict(self, model, inputs)
