"""Looking into one update: its samples' losses, its layers' gradients, and where a NaN begins."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from engine.errors import listed
from engine.task import nested
from engine.task.supervised import LossFunction
from engine.training.data.batch import Batch
from engine.training.devices import ranks
from engine.training.devices.shards import is_finite
from engine.training.optim import optimizers
from engine.training.step import Stepper


class Sample(NamedTuple):
    """Holds what a sample gives in a pass of its own."""

    name: str
    loss: float
    gradient_norm: float
    has_finite_values: bool


def explain(
    stepper: Stepper, batches: Sequence[Batch], loss_fn: LossFunction, name: str | None
) -> list[str]:
    """Return the lines that describe an update. All ranks call this, and no weight changes."""
    model, skipper = stepper.model, stepper.skipper
    parameters = optimizers.parameters_of(*optimizers.named(stepper.optimizers, name).values())
    stepper.parallel.before_update(name)
    skipper.before_update()
    with Tracer(model) as tracer:
        means, _ = stepper.compute_gradients(batches, tracer.around(loss_fn), parameters)
    skipper.restore_buffers()
    loss, scale = sum(ranks.gather(float(means["loss"]))), _scale(stepper)
    layers = {k: norm / scale for k, norm in _layer_norms(model, parameters).items()}
    norm = math.hypot(*layers.values())
    own = [each for batch in batches for each in _samples(stepper, batch, loss_fn, parameters)]
    samples = [each for part in ranks.gather(own) for each in part]
    skipper.restore_buffers()

    update = f", in the update of {name}" if name else ""
    lines = [f"Step {stepper.progress.step + 1}, in epoch {stepper.progress.epoch + 1}{update}:"]
    lines[0] += f" the loss is {loss:.6g}, and its gradient's norm {norm:.6g}."
    if math.isfinite(loss) and math.isfinite(norm):
        return lines + _tables(samples, layers)
    if broken := [
        name for name, p in model.named_parameters() if p.requires_grad and not is_finite(p)
    ]:
        return [*lines, f"Weights that were not finite before this step: {listed(broken)}."]
    direction = "forward" if not math.isfinite(loss) else "backward"
    for found in dict.fromkeys(each.get(direction) for each in ranks.gather(tracer.first)):
        lines += [f"It first appears in the {direction} pass, in {found}."] if found else []
    return [*lines, _blame(samples)]


def _scale(stepper: Stepper) -> float:
    return stepper.scaler.get_scale() if stepper.scaler else 1.0


def _all_finite(data: Any) -> bool:
    floats = (each for each in nested.tensors(data) if each.is_floating_point())
    return all(is_finite(each.to_dense()) for each in floats)


class Tracer(contextlib.ExitStack):
    """Finds the module in which a value first is not finite, in each direction."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.first: dict[str, str] = {}
        self.names = ["the task's loss or forward()"]  # of the modules that are running
        self.nodes: set[Any] = set()  # of autograd's graph, that have a hook
        self.has_nan = False
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                label = f"{name or 'the model'} ({type(module).__name__})"
                self.enter_context(module.register_forward_pre_hook(partial(self._enter, label)))
                self.enter_context(module.register_forward_hook(self._leave))

    def around(self, loss_fn: LossFunction) -> LossFunction:
        """Return the loss function, with its own operations traced too."""

        def traced(model: nn.Module, inputs: Any, targets: Any) -> Any:
            self._see(loss := loss_fn(model, inputs, targets))
            return loss

        return traced

    def _enter(self, label: str, _: nn.Module, inputs: Any) -> None:
        self._follow(inputs)
        self.names.append(label)

    def _leave(self, _: nn.Module, inputs: Any, outputs: Any) -> None:
        self._see(outputs, "" if _all_finite(inputs) else ", whose inputs are not finite either")
        self.names.pop()

    def _see(self, values: Any, remark: str = "") -> None:
        self._follow(values)
        if self.has_nan or _all_finite(values):
            return
        # An infinity may be an overflow or only a mask, so the first NaN is named beside it.
        self.has_nan = any(each.to_dense().isnan().any() for each in nested.tensors(values))
        here = self.names[-1] + remark
        if "forward" not in self.first:
            self.first["forward"] = here
        elif self.has_nan:
            self.first["forward"] += f" as an infinity. The first NaN is in {here}"

    def _follow(self, values: Any) -> None:
        """Ascribe the new operations that have led to these values to the running module."""
        pending = [each.grad_fn for each in nested.tensors(values)]
        while pending:
            if (node := pending.pop()) is not None and node not in self.nodes:
                self.nodes.add(node)
                label = f"{self.names[-1]}, at {node.name()}"
                self.enter_context(node.register_hook(partial(self._on_backward, label)))
                pending += [earlier for earlier, _ in node.next_functions]

    def _on_backward(self, label: str, *gradients: Any) -> None:
        if "backward" not in self.first and not _all_finite(gradients):
            self.first["backward"] = label


def _layer_norms(model: nn.Module, parameters: list[nn.Parameter]) -> dict[str, float]:
    layers, updated = defaultdict(list), set(parameters)
    for name, parameter in model.named_parameters():
        if parameter in updated and parameter.grad is not None:
            layers[name.rpartition(".")[0] or "the model"].append(parameter)
    return {name: float(optimizers.gradient_norm(own)) for name, own in layers.items()}


def _samples(
    stepper: Stepper, batch: Batch, loss_fn: LossFunction, parameters: list[nn.Parameter]
) -> Iterator[Sample]:
    """Pass each sample through the model alone, with norm layers on their running statistics."""
    cutter, model = stepper.micro_batches, stepper.model
    if batch.filler or not (batch.size == 1 or cutter.can_be_cut(batch)):
        return
    learning = [norm for norm in cutter.norms if norm.training and norm.running_mean is not None]
    for place, sample in enumerate(batch.split(1, 1, cutter.sample_lists(batch))):
        if not (count := stepper.weighting.count(sample)):
            continue
        model.zero_grad()
        has_finite_values = _all_finite(sample[:2])
        with ranks.alone(), contextlib.ExitStack() as modes:
            for norm in learning:
                modes.callback(norm.eval().train)
            with stepper.autocast():
                given = loss_fn(model, *sample.on(stepper.device))
            loss: Tensor = stepper.weighting.means(given, count)["loss"]
            if loss.requires_grad:
                loss.backward()
        size = float(optimizers.gradient_norm(parameters))
        yield Sample(_name(stepper, batch, place), loss.item(), size, has_finite_values)


def _name(stepper: Stepper, batch: Batch, place: int) -> str:
    """Return a sample's index in the train set, and in any data set that this is a subset of."""
    if batch.rows is None or not stepper.micro_batches.datasets:
        rank = f" on rank {ranks.rank()}" if ranks.world_size() > 1 else ""
        return f"number {place} of its batch{rank}"
    dataset = stepper.micro_batches.datasets.splits["train"]
    index = inner = int(batch.rows[place])
    if not isinstance(dataset, Subset):
        return str(index)
    while isinstance(dataset, Subset):
        inner, dataset = int(dataset.indices[inner]), dataset.dataset
    return f"{index} ({inner} before the split)"


def _blame(samples: list[Sample]) -> str:
    guilty = [each for each in samples if not math.isfinite(each.loss + each.gradient_norm)]
    if not samples:
        return "The batch cannot be cut between its samples, so they were not tried one by one."
    if not guilty:
        return "No sample causes it alone. It takes the whole batch, or this step's random draws."
    broken = [each.name for each in guilty if not each.has_finite_values]
    if len(guilty) == len(samples) > 1 and not broken:
        return "Every sample of the batch causes it, so look at the model and at optim.lr."
    line = f"Samples of the train set that cause it: {', '.join(each.name for each in guilty)}."
    return line + (f" The data itself is not finite in {listed(broken)}." if broken else "")


def _tables(samples: list[Sample], layers: dict[str, float]) -> list[str]:
    lines = [
        "",
        "Each sample alone, the highest loss first:",
        f"{'loss':>12} {'grad norm':>12}  sample",
    ]
    for each in sorted(samples, key=lambda each: -each.loss):
        lines.append(f"{each.loss:12.6g} {each.gradient_norm:12.6g}  {each.name}")
    lines = lines if samples else ["", _blame(samples)]
    lines += ["", "Each layer, in the model's order:", f"{'grad norm':>12}  layer"]
    return lines + [f"{norm:12.6g}  {name}" for name, norm in layers.items()]
