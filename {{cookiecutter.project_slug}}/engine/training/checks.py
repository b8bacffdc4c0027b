"""Mistakes in a task that can be found before training, without a trace on what will train."""

import contextlib
import copy
import itertools
import logging
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import torchinfo
from torch import Tensor, nn

from engine.errors import InputError
from engine.process import forks
from engine.storage import files
from engine.task import nested
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import checkpoint, checksums
from engine.training.checkpoints.attributes import Attributes
from engine.training.data import batch, example, micro_batches, seeding
from engine.training.data.datasets import Datasets
from engine.training.data.loader import Loader
from engine.training.data.measures import Sums
from engine.training.devices import ranks
from engine.training.evaluation import Evaluator, require_metric
from engine.training.model import device_of, inferring
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)

SUMMARY = "summary.txt"
LARGE = 50_000_000  # parameters, whose forward passes would keep a GPU waiting for the CPU


def check_hooks(task: SupervisedHooks, strategy: str) -> None:
    """Refuse hooks that are missing, or that the engine cannot combine with the config."""
    place, has_train_step = f"tasks/{task.config.task}", defines(task, "train_step")
    if defines(task, "state_dict") != defines(task, "load_state_dict"):
        raise InputError(f"{place}: define both state_dict and load_state_dict.")
    if not has_train_step and not defines(task, "loss"):
        raise InputError(f"{place}: {type(task).__name__} must define loss.")
    if has_train_step and (task.config.hardware.compile or strategy == "dp"):
        raise InputError(
            f"{place}: train_step() gets the bare model, so hardware.compile and strategy dp "
            "cannot wrap it. Use ddp, or call .compile() on the model's parts in build_model()."
        )


def check_task(datasets: Datasets) -> None:
    """Check what the task declares once it has its data, and compare that with the config."""
    task, config, name = datasets.task, datasets.task.config, datasets.task.config.task
    checkpoint.portable(task.info, f"tasks/{name}: self.info")  # refuses what would not load
    if config.train.patience:
        require_validation(datasets, "train.patience")
    if config.schedule.name == "plateau":
        require_validation(datasets, "schedule.name: plateau")
    if (
        config.loader.drop_last
        and not task.splittable
        and config.loader.batch_size % ranks.world_size()
    ):
        raise InputError(
            f"With loader.drop_last, each of the {ranks.world_size()} ranks is to get as many "
            "samples, so make loader.batch_size a multiple of that."
        )
    if task.splittable is not False:
        return
    limit = config.hardware.micro_batch
    each = math.ceil(config.loader.batch_size / ranks.world_size())
    if limit != "auto" and (limit < each or datasets.source):
        raise InputError(
            f"hardware.micro_batch would cut batches, and tasks/{config.task} has splittable = "
            "False. Set it to auto, and lower loader.batch_size if memory is short."
        )
    if ranks.world_size() > 1:
        log.warning(
            f"The task has splittable = False, and each rank computes its loss on {each} of a "
            f"batch's {config.loader.batch_size} samples. Unless it gathers them from all ranks, "
            "that is another loss than one device's."
        )


def require_validation(datasets: Datasets, what: str) -> None:
    """Refuse something that goes by validation in a task without any."""
    if not datasets.has_validation:
        raise InputError(f'{what} goes by validation, and load_data() gave no "val" set.')


def check_new_model(datasets: Datasets, model: nn.Module, run: TrainingRun) -> None:
    """Try the evaluation of a model, in a fork if it is on the CPU, and write what describes it."""
    task, is_writer = datasets.task, run.curves.is_writer

    def look(in_fork: bool) -> tuple[str, example.Examples]:
        with ranks.alone(in_fork):
            table = summarize_model(task, model, datasets.example()) if is_writer else ""
            _check_evaluation(datasets, model)
            _check_loss(datasets, model)
            return table, example.to_store(datasets) if is_writer else {}

    needs_gpu = run.device != "cpu" and _count(model) > LARGE
    is_whole = run.placement.strategy != "fsdp"
    if needs_gpu and not is_whole:  # It may fit on no card, so its first validation is the check.
        seen: Any = _outline(model), datasets.without_trace(lambda: example.to_store(datasets))
    else:
        seen = None if needs_gpu else forks.in_fork(lambda: look(in_fork=True))
    if seen is None:  # It has failed, and shows why here; or it needs the GPU, or was too slow.
        model.to(run.device if is_whole else "cpu")
        attributes, buffers = Attributes(task, model), copy.deepcopy(dict(model.named_buffers()))
        with seeding.preserved(), run.curves.muted():
            seen = look(in_fork=False)
        attributes.reset()
        model.load_state_dict(buffers, strict=False)
    table, batches = seen
    if is_writer:
        files.write_text(run.dir / SUMMARY, table)
    if batches and is_writer:
        checkpoint.save(run.dir / example.FILE, {"batches": batches})


def _check_loss(datasets: Datasets, model: nn.Module) -> None:
    """Refuse a loss that compares each output with every target, as [n, 1] and [n] broadcast."""
    task, example = datasets.task, datasets.example()
    if not defines(task, "loss") or not isinstance(example.targets, Tensor):
        return
    inputs, targets = example.on(device_of(model))

    def could_broadcast(leaf: Any) -> bool:
        if not isinstance(leaf, Tensor) or not leaf.dim() or not targets.dim():
            return False
        has_extra_axis = abs(leaf.dim() - targets.dim()) == 1
        return bool(has_extra_axis and leaf.squeeze().shape == targets.squeeze().shape)

    def four_rows(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or not leaf.dim() or not leaf.is_floating_point():
            return leaf
        fixed = torch.Generator().manual_seed(0)
        return torch.rand(4, *leaf.shape[1:], generator=fixed).to(leaf)

    def loss(outputs: Any, labels: list[int]) -> float:
        rows = torch.stack([torch.full_like(targets[0], label) for label in labels])
        given = task.loss(nested.map_leaves(four_rows, outputs), rows)
        return float((given if isinstance(given, Tensor) else given["loss"]).mean())

    def ignores_the_pairing(outputs: Any) -> bool:
        """Tell whether the loss depends on the targets, but not on which sample has which."""
        try:
            orders = [0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]
            paired, swapped, other = (loss(outputs, labels) for labels in orders)
        except Exception:  # It does not take made-up values.
            return False
        is_same = math.isfinite(paired) and math.isclose(paired, swapped, rel_tol=1e-5)
        return is_same and not math.isclose(paired, other, rel_tol=1e-5)

    with inferring(model):
        outputs = task.forward(model, inputs)
        suspect = next(filter(could_broadcast, nested.leaves(outputs)), None)
        if suspect is not None and ignores_the_pairing(outputs):
            shapes = f"Outputs of {list(suspect.shape)} meet targets of {list(targets.shape)}."
            raise _broadcast(shapes)


@contextlib.contextmanager
def refusing_broadcasts() -> Iterator[None]:
    """Stop at that same mistake in a loss of torch's, which would only warn."""
    rows, rest = r"\[([2-9]|\d\d+)", r"((?:, \d+)*)\]"
    sizes = rf"{rows}{rest}.*\[\1, 1\2\]|{rows}, 1{rest}.*\[\3\4\]"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", rf"Using a target size .*?(?:{sizes})", UserWarning)
        try:
            yield
        except UserWarning as error:
            if not str(error).startswith("Using a target size"):
                raise
            raise _broadcast(f"{str(error).partition('. ')[0]}.") from None


def _broadcast(shapes: str) -> InputError:
    return InputError(
        "The loss broadcasts: it compares each sample's output with all of the batch's targets, so "
        f"the model would learn their mean. {shapes} Give them one shape, as with squeeze(1)."
    )


def refuse_weights_outside(task: SupervisedHooks, model: nn.Module) -> None:
    """Refuse weights on the task that the last step gave gradients, and that nothing updates."""
    own = set(model.parameters())
    for (_, name), value in checksums.attributes_of({"task": task}).items():
        items = value.values() if isinstance(value, dict) else value
        for each in (
            itertools.islice(items, 100) if isinstance(value, dict | list | tuple) else [value]
        ):
            weights = each.parameters() if isinstance(each, nn.Module) else [each]
            outside = (w for w in weights if isinstance(w, nn.Parameter) and w not in own)
            if any(weight.grad is not None for weight in outside):
                raise InputError(
                    f"tasks/{task.config.task}: self.{name} has weights that would never learn. "
                    "Make it a part of the model that build_model() returns, and call it in that "
                    "model's forward(). If it is to stay fixed, call .requires_grad_(False) on it."
                )


def _check_evaluation(datasets: Datasets, model: nn.Module) -> None:
    """Evaluate a few samples, to find a faulty `measure` or a misspelt metric."""
    task = datasets.task
    evaluator = Evaluator(Loader(datasets, 0, device_of(model)), model)
    is_asked = task.config.hardware.micro_batch != "auto"
    if is_asked and not evaluator.micro_batches.can_be_cut(datasets.example()):
        log.warning(f"hardware.micro_batch has no effect: {micro_batches.UNCUT}.")
    if "val" not in datasets.splits:
        return
    step = task.config.loader.eval_batch_size or task.config.loader.batch_size

    def measured(split: str, batches: Iterable[batch.Batch | None]) -> Sums:
        sums = Sums(task.config.task)
        for each in filter(None, batches):
            evaluator.measure(split, 0, each, sums)
        return sums

    def rows(split: str, starts: Iterable[int], count: int) -> Iterator[batch.Batch]:
        everything = np.arange(datasets.size(split))
        return (datasets[batch.BatchIndices(split, 0, everything[n : n + count])] for n in starts)

    def whole(split: str) -> Sums:
        if split in datasets.streams:
            return measured(split, (each for each, _ in datasets.reader(split, is_divided=True)))
        return measured(split, rows(split, range(0, datasets.size(split), step), step))

    with inferring(model):
        few = measured("val", [datasets.head("val", step if task.splittable is False else 2)])
        if not few.losses and ranks.world_size() == 1:
            raise InputError("The val set is empty.")
        is_padded = any(getattr(each, "ndim", 1) > 1 for each in few.values().values())
        if is_padded and task.splittable is not False and "val" not in datasets.streams:
            try:  # do the values' lengths follow the batch's padding?
                size = datasets.size("val")
                starts = {min(start, max(0, size - 2)) for start in (0, 2, size // 2, size)}
                measured("val", rows("val", starts, 2))
            except InputError:  # they do, so only the real batches can tell
                for split in sorted(datasets.splits.keys() - {"train"}):
                    whole(split)
        names = None
        # Two samples may be too few, as for an AUC. A real bug will show again.
        excused = [Exception] if defines(task, "summarize") else []
        with contextlib.suppress(*excused), warnings.catch_warnings(action="ignore"):
            names = list(task.summarize(few.values())) if few.losses else None
        if names is None or defines(task, "score"):  # Only a whole pass would tell its names.
            return
        metric, known = task.config.select.metric, evaluator.loss_names(few, names) + names
        if metric.removeprefix("val/") not in known:
            if names != list(few.values()):  # they may be named after the classes that were seen
                known = list(evaluator.summarize(whole("val")))
            require_metric(metric, [f"val/{name}" for name in known])


def summarize_model(task: SupervisedHooks, model: nn.Module, example: batch.Batch) -> str:
    """Return torchinfo's table. It never fails for want of one."""

    class Called(Exception):
        pass

    def stop_at_call(_: nn.Module, *call: Any) -> None:
        raise Called(*call)

    device = device_of(model)
    with inferring(model):  # It also restores the submodules' modes, which torchinfo changes.
        try:
            try:  # The task's `forward` shows what the model itself is called with.
                with model.register_forward_pre_hook(stop_at_call, with_kwargs=True):
                    task.forward(model, example.on(device)[0])
                raise ValueError("forward() does not call the model as a whole")
            except Called as call:
                args, kwargs = call.args
            data, kwargs = (args, kwargs) if args else (kwargs, {})
            return (
                f"{torchinfo.summary(model, input_data=data, device=device, verbose=0, **kwargs)}\n"
            )
        except Exception as error:
            return f"{_outline(model)}torchinfo could not trace it: {error}\n"


def _outline(model: nn.Module) -> str:
    return f"{model}\n\nTotal params: {_count(model):,}\n"


def _count(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
