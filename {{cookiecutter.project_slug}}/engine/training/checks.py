"""Mistakes in a task that can be found before training, on a copy that training never sees."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterable

import numpy as np
from torch import nn

from engine.errors import InputError
from engine.training import ranks
from engine.training.batches import Reader, Ticket
from engine.training.inference import Scorer, Sums, require_metric
from engine.training.memory import UNCUT
from engine.training.modes import inferring
from engine.training.task import defines

log = logging.getLogger(__name__)


def check_splitting(reader: Reader) -> None:
    """Compare what the task allows with what the config asks for."""
    config = reader.task.config
    if reader.task.splittable:
        return
    limit, each = config.hardware.micro_batch, math.ceil(config.loader.batch_size / ranks.count())
    if limit != "auto" and (limit < each or reader.source):
        raise InputError(
            f"hardware.micro_batch would cut batches, and tasks/{config.task} has splittable = "
            "False. Set it to auto, and lower loader.batch_size if memory is short."
        )
    if ranks.count() > 1:
        log.warning(
            f"The task has splittable = False, and each rank computes its loss on {each} of a "
            f"batch's {config.loader.batch_size} samples. That is another loss than one device's."
        )


def check_evaluation(reader: Reader, model: nn.Module) -> None:
    """Evaluate a few samples, to find a faulty `measure` or a misspelt metric."""
    task = reader.task
    if task.config.hardware.micro_batch != "auto" and not reader.example().can_be_cut():
        log.warning(f"hardware.micro_batch has no effect: {UNCUT}.")
    if defines(task, "score"):  # only a whole pass would tell
        return
    scorer, size = Scorer(task, model), reader.size("val")

    def measured(split: str, batches: Iterable[range]) -> Sums:
        sums = Sums(task.config.task)
        for ticket in (Ticket(split, 0, np.array(rows)) for rows in batches):
            scorer.measure(ticket, reader[ticket], sums)
        return sums

    def whole(split: str) -> Sums:
        rows = range(reader.size(split))
        step = task.config.loader.eval_batch_size or task.config.loader.batch_size
        return measured(split, (rows[start : start + step] for start in rows[::step]))

    with inferring(model):
        values = measured("val", [range(min(2, size))]).values()
        if any(each.dim() > 1 for each in values.values()):
            try:  # do the values' lengths follow the batch's padding?
                starts = {min(start, max(0, size - 2)) for start in (0, 2, size // 2, size)}
                measured("val", [range(size)[start : start + 2] for start in starts])
            except InputError:  # they do, so only the real batches can tell
                for split in sorted(reader.splits.keys() - {"train"}):
                    whole(split)
        names = None
        # Two samples may be too few, as for an AUC. A real bug will show again.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            names = list(task.summarize(values))
        metric = task.config.select.metric
        if names is not None and metric.removeprefix("val/") not in ["loss", *names]:
            if names != list(values):  # they may be named after the classes that were seen
                names = list(task.summarize(whole("val").values()))
            require_metric(metric, [f"val/{name}" for name in ["loss", *names]])
