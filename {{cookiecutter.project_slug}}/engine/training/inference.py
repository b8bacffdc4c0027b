"""Evaluating and predicting: in full precision, with no graph, and each output moved to the CPU."""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from engine.errors import InputError, Interrupted, did_you_mean
from engine.hardware import budget
from engine.process import stop
from engine.training import nested, ranks
from engine.training.batches import Batch, Reader, evaluation_tickets
from engine.training.fingerprint import Fingerprint, fingerprint, refuse_other_data
from engine.training.loader import Loader
from engine.training.memory import Splitter
from engine.training.placement import tf32
from engine.training.seeding import reseed
from engine.training.task import defines

if TYPE_CHECKING:
    from engine.training.supervised import SupervisedTask

CPU = torch.device("cpu")


class Scorer:
    """A model's metrics over a whole split, whatever the batch size and the number of ranks."""

    def __init__(self, task: "SupervisedTask", model: nn.Module) -> None:
        self.task, self.model, self.device = task, model, device_of(model)
        self.splitter = Splitter("at a time in evaluation")

    def score(self, loader: Loader, split: str) -> dict[str, float]:
        """Empty if there is no such split."""
        if defines(self.task, "score"):
            return self._ask_task(split)
        if split not in loader.reader.splits:
            return {}
        size = loader.reader.size(split)
        shares = evaluation_tickets(self.task.config, size, split)
        batches = loader.load(shares[ranks.rank()])
        loss_sum, values = 0.0, defaultdict[str, list[Tensor]](list)
        ranks.share_buffers(self.model)
        with inferring(self.model):
            # Every rank goes as many rounds as the first, which has the most, to vote in each.
            for _, batch in itertools.zip_longest(shares[0], batches):
                if signum := ranks.highest(stop.requested())[0]:
                    raise Interrupted(signum)
                if batch is None:
                    continue
                reseed(self.task.config.seed, split, device=self.device.type)
                for loss, measured in self.splitter.run(self._measure, [batch]):
                    loss_sum += loss
                    for name, each in measured.items():
                        _collect(values[name], each)
        parts = ranks.gather((loss_sum, {name: torch.cat(each) for name, each in values.items()}))
        whole = {name: torch.cat([p[name] for _, p in parts if p]) for name in parts[0][1]}
        metrics = {"loss": sum(loss for loss, _ in parts) / size, **self.task.summarize(whole)}
        return {f"{split}/{name}": float(value) for name, value in metrics.items()}

    def _ask_task(self, split: str) -> dict[str, float]:
        """On the first rank. A signal need not wait for it, since it changes nothing."""
        metrics: Mapping[str, float] = {}
        if ranks.rank() == 0:
            reseed(self.task.config.seed, split, device=self.device.type)
            at_once = stop.deferred(deferring=False)
            with inferring(self.model), contextlib.suppress(Interrupted), at_once:
                stop.check()
                metrics = self.task.score(self.model, split)
        if signum := ranks.highest(stop.requested())[0]:
            raise Interrupted(signum)
        return ranks.gather({name: float(value) for name, value in metrics.items()})[0]

    def _measure(self, pieces: list[Batch]) -> list[tuple[float, dict[str, Tensor]]]:
        results = []
        for piece in pieces:
            inputs, targets = nested.to_device(piece[:2], self.device)
            outputs = self.task.forward(self.model, inputs)
            loss = self.task.loss(outputs, targets).mean().item()
            measured = self.task.measure(outputs, targets)
            for name, each in measured.items():
                if not isinstance(each, Tensor) or not each.dim():
                    raise InputError(
                        f"tasks/{self.task.config.task}: measure() must give a tensor with a value "
                        f"for each sample, and {name} is not one. Leave the mean to summarize()."
                    )
            results.append((loss * piece.size, nested.to_device(measured, CPU)))
        return results

    def check_select_metric(self, reader: Reader) -> None:
        """Find a misspelt metric now, rather than after the first epochs."""
        if defines(self.task, "score"):  # only a whole pass would tell
            return
        with inferring(self.model):
            _, measured = self.splitter.run(self._measure, [reader.example()])[0]
        try:
            with warnings.catch_warnings(action="ignore"):
                names = ["loss", *self.task.summarize(measured)]
        except Exception:  # two samples may be too few, as for an AUC; a bug will show again
            return
        metric, known = self.task.config.select.metric, [f"val/{name}" for name in names]
        if metric not in known and names[1:] != list(measured):
            # summarize() may name its metrics after the classes it sees, so ask the whole split.
            known = list(self.score(Loader(reader, 0, self.device), "val"))
        require_metric(metric, known)


def require_metric(metric: str, known: Sequence[str]) -> None:
    if metric not in known:
        raise InputError(
            f"select.metric is {metric}, but the task reports {', '.join(known) or 'nothing'}."
            + did_you_mean(metric, known)
        )


def _collect(chunks: list[Tensor], values: Tensor) -> None:
    """Thousands of small tensors between large, freed ones would fragment the heap."""
    chunks.append(values)
    while len(chunks) > 1 and len(chunks[-2]) <= len(chunks[-1]):
        chunks[-2:] = [torch.cat(chunks[-2:])]


@contextlib.contextmanager
def inferring(model: nn.Module) -> Iterator[None]:
    """Afterwards each submodule is in the mode it had, so a frozen one stays frozen."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad(), tf32(False):
            yield
    finally:
        for module, training in modes:
            module.training = training


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def rebuild(task: "SupervisedTask", weights: Mapping[str, Tensor], run_dir: Path) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        model = task.build_model()
    load_weights(model, weights, run_dir)
    return model.eval()


def load_weights(model: nn.Module, weights: Mapping[str, Tensor], run_dir: Path) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"The model's code has changed since {run_dir} was trained. {error}"
        ) from None


def evaluate(
    task: "SupervisedTask", model: nn.Module, split: str, trained_on: Fingerprint
) -> dict[str, float]:
    info = task.info
    task.info = {}
    reader = Reader(task)
    refuse_other_data(fingerprint(reader), trained_on)
    task.info = info
    workers = task.config.loader.num_workers
    if workers == "auto":  # one pass does not repay a measurement
        spare = budget.cpu_cores() // ranks.count() - 1
        workers = 0 if split in reader.in_memory else max(0, min(4, spare))
    with Loader(reader, workers, device_of(model)) as loader:
        metrics = Scorer(task, model).score(loader, split)
    if not metrics:
        raise InputError(f"The {task.config.task} task has no {split} set. Try --split val.")
    return {name: value for name, value in metrics.items() if name.startswith(f"{split}/")}


def predict(
    task: "SupervisedTask", model: nn.Module, inputs: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Lazy, so that memory does not grow with the number of inputs."""
    size = task.config.loader.eval_batch_size or task.config.loader.batch_size
    samples, splitter = iter(task.read_inputs(inputs)), Splitter("at a time")
    while chunk := list(itertools.islice(samples, size)):
        features, _ = task.collate([(sample, 0) for _, sample in chunk])
        outputs = infer(task, model, Batch(features, None, len(chunk)), splitter)
        for row, (name, _) in enumerate(chunk):
            yield {"input": name, **task.describe(nested.take(outputs, row))}


def infer(task: "SupervisedTask", model: nn.Module, batch: Batch, splitter: Splitter) -> Any:
    def forward(pieces: list[Batch]) -> list[Any]:
        inputs = (nested.to_device(piece.inputs, device_of(model)) for piece in pieces)
        return [nested.to_device(task.forward(model, each), CPU) for each in inputs]

    with inferring(model):
        return nested.concatenate(splitter.run(forward, [batch]))
