"""The hooks of a `SupervisedTask`: you supply data, a model, a loss and metrics.

For each training step, the engine calls these in order:

    dataset[i], collate, augment      in the loader, on the CPU (but see `augment_on_device`)
    train_step                        which by default makes one update, in training/step.py:
        loss_count                        on the CPU
        forward, loss                     on the device, and then backward and optimizer.step
    after_step

For each evaluation batch it calls `collate`, `loss_count`, `forward`, `loss`, and `measure` or
`measure_batch`. It then calls `summarize` for the whole split, `score` and `after_validation`.

`forward` and `loss` may run on parts of a batch, so change the task's state in the `after_` hooks.
Checkpoints keep the attributes that hold plain values, and whatever `state_dict` returns.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset, default_collate

from engine.config.sections import Config
from engine.errors import InputError
from engine.task import nested, source
from engine.task.base import Run, Task

_CANNOT_STACK = ("default_collate", "equal size", "not resizable", "KeyError")

Loss = Tensor | Mapping[str, Any]
Measured = Mapping[str, Any]  # For each name, it holds a tensor or a list of any objects.
LossFunction = Callable[[Any, Any, Any], Loss]  # of the model, the inputs and the targets


@dataclass
class Step:
    """Lets `train_step` learn from one step's batches."""

    number: int
    """The steps before this one, as in `run.step`."""
    _update: Callable[[LossFunction, str | None], Tensor]

    def update(self, loss_fn: LossFunction, optimizer_name: str | None = None) -> Tensor:
        """Minimise `loss_fn(model, inputs, targets)` with the named optimizer, or with all.

        The engine does the backward pass and the optimizer's step. Returns the mean loss.
        """
        return self._update(loss_fn, optimizer_name)


class SupervisedHooks(Task):
    """Subclass `engine.SupervisedTask`, and define `load_data`, `build_model` and `loss`."""

    info: dict[str, Any]
    """What `load_data` learns and the model or predictions need, such as the class names.

    It travels in every checkpoint, so keep to numbers, text, lists, dicts, tensors and arrays.
    """

    run: Run
    """The run folder, the step and epoch numbers, and the means to log."""

    splittable: bool | None = None
    """Says whether a batch may be cut into micro-batches.

    True: no sample's loss depends on the others, so the engine may cut when memory runs out.
    False: the samples interact, as in a contrastive loss, so a batch is never cut.
    By default, a batch is cut only as `hardware.micro_batch` says.
    """

    augment_on_device: bool = False
    """Set this to True beside an `augment` that works on any device, to have it run on the GPU."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.info = {}

    @abstractmethod
    def load_data(self) -> Mapping[str, Dataset[Any] | source.BatchSource]:
        """Return the "train" and any "val" and "test" sets of `(inputs, target)` samples."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return a new model on the CPU, built from `self.config` and `self.info` alone."""

    def loss(self, outputs: Any, targets: Any) -> Loss:
        """Return the loss of each sample, or their mean. For other means, see `loss_count`.

        Of a mapping, "loss" is minimised and the other values are logged.
        """
        raise InputError(f"tasks/{self.config.task}: {type(self).__name__} must define loss.")

    def loss_count(self, inputs: Any, targets: Any) -> float | Tensor:
        """Return how many things `loss` is the mean of, such as the tokens that are no padding.

        Micro-batches, accumulated batches, ranks and evaluation are weighted by it. An unreduced
        loss is then summed and divided by it, so it must be zero at the padding.
        """
        return nested.sample_count((inputs, targets))

    def measure(self, outputs: Any, targets: Any) -> Measured:
        """Return, for each name, a tensor or a list with a value for each sample of a batch."""
        return {}

    def measure_batch(self, model: nn.Module, inputs: Any, targets: Any) -> Measured:
        """Do the same with the bare model and the batch at hand, as for `model.generate`."""
        return self.measure(self.forward(model, inputs), targets)

    def summarize(self, values: Measured) -> Mapping[str, float]:
        """Turn a split's measured values, in the order of its samples, into its metrics."""
        try:
            numbers = {k: torch.as_tensor(v, dtype=torch.float64) for k, v in values.items()}
        except (TypeError, ValueError):
            raise InputError(
                f"tasks/{self.config.task}: not all measured values are numbers, so they have no "
                "mean. Define summarize(), to turn them into metrics."
            ) from None
        return {name: each.mean().item() for name, each in numbers.items()}

    def score(self, model: nn.Module, split: str) -> Mapping[str, float]:
        """Compute metrics that come from no set of samples, as for a graph or a game.

        They join those of the split's data set, if it has one. Name them `split/name`, and return
        none if there is no such split. Those of "val" may include the test metrics, which stay
        unseen until the best model's are reported.
        """
        raise NotImplementedError

    def collate(self, samples: list[Any]) -> tuple[Any, Any]:
        """Turn a list of samples into the `(inputs, targets)` of a batch."""
        nested.as_pair(samples[0], None)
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
        """Change a training batch. `random`, NumPy and torch are seeded for it."""
        return inputs, targets

    def forward(self, model: nn.Module, inputs: Any) -> Any:
        """Call the model, with the batch on its device. `model` may be inside a DDP wrapper."""
        return model(inputs)

    def sample_order(self, epoch: int) -> Iterable[int]:
        """Return the training indices of a pass over the data. By default they are shuffled."""
        raise NotImplementedError

    @abstractmethod
    def build_optimizer(self, model: nn.Module) -> Optimizer | Mapping[str, Any]:
        """Return an optimizer, or several by name. By default they follow the `optim` section."""

    def build_scheduler(self, optimizer: Optimizer, total_steps: int) -> Any:
        """Return a scheduler of torch's or timm's, or None for the `schedule` section's."""
        return None

    def train_step(self, step: Step) -> None:
        """Make the step's updates. All ranks must make the same ones, in the same order."""
        step.update(lambda model, inputs, targets: self.loss(self.forward(model, inputs), targets))

    def after_step(self, model: nn.Module) -> None:
        """React to a finished step, without gradients. It is called exactly once for each."""

    def after_validation(self, model: nn.Module, metrics: Mapping[str, float]) -> None:
        """React to an epoch's metrics, exactly once. The model is in evaluation mode."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state inside the task's own objects, in the types that `info` can hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from what `state_dict` returned. Its tensors are on the CPU."""

    def read_inputs(self, inputs: Sequence[str]) -> Iterable[tuple[str, Any]]:
        """Turn predict.py's INPUT arguments into a name and the model inputs of each sample."""
        raise InputError(
            f"The {self.config.task} task does not define read_inputs(), which turns the inputs "
            "into samples. docs/tasks.md has an example."
        )

    def describe(self, output: Any) -> Mapping[str, Any]:
        """Turn the model's output for one sample, on the CPU, into predict.py's CSV columns."""
        values = [value for each in nested.tensors(output) for value in each.flatten().tolist()]
        return {f"output_{index}": value for index, value in enumerate(values)}

    def export_notes(self) -> Mapping[str, Any]:
        """Tell an exported file's user how to make the inputs of `forward`, in JSON's types."""
        return {"inputs": "They are made as in the task's read_inputs() and collate()."}
