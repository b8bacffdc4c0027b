"""Where the inputs come from that a model is traced and checked with."""

import contextlib
import copy
import itertools
import logging
from collections.abc import Sequence

import torch
from torch import nn

from engine.errors import InputError, describe
from engine.storage.folders import RunFolder
from engine.task import nested
from engine.task.base import Task, defines
from engine.task.discovery import new_task
from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import checkpoint
from engine.training.data import example, fingerprint
from engine.training.data.datasets import Datasets
from engine.training.data.example import Examples
from engine.training.devices.choosing import Placement
from engine.training.run import silent_run

log = logging.getLogger(__name__)


def find(
    task: SupervisedHooks, model: nn.Module, folder: RunFolder, given: Sequence[str]
) -> Examples:
    """Return batches of the INPUT arguments, or made-up ones, or else some of the run's data."""
    examples = at_hand(task, folder, given)
    if given or examples and example.shapes_suffice(examples) and _accepts(task, model, examples):
        return examples
    try:
        return _from_data(task, folder)
    except InputError:
        if not examples:
            raise
        log.info("The data is not at hand, so the file is checked on made-up inputs.")
        return examples


def _accepts(task: SupervisedHooks, model: nn.Module, examples: Examples) -> bool:
    with contextlib.suppress(Exception), torch.no_grad():
        outputs = task.forward(model, copy.deepcopy(examples[max(examples)]))
        return not any(each.isnan().any() for each in nested.tensors(outputs))
    return False


def at_hand(task: Task, folder: RunFolder, given: Sequence[str]) -> Examples:
    """Return the batches that take no data to make, if there are any."""
    if not isinstance(task, SupervisedHooks):
        return {}
    if not given:
        try:
            return example.load(folder.path)
        except checkpoint.Damaged:
            log.warning(f"{folder.path / example.FILE} is damaged, so it is not used.")
            return {}
    most = max(example.SIZES)
    samples = [(sample, 0) for _, sample in itertools.islice(task.read_inputs(given), most)]
    if not samples:
        raise InputError(f"There is no sample in {', '.join(given)}.")
    batches = {size: task.collate((samples * most)[:size]) for size in example.SIZES}
    return {size: nested.as_pair(batch, "collate()")[0] for size, batch in batches.items()}


def _from_data(task: SupervisedHooks, folder: RunFolder) -> Examples:
    log.info("A few samples are read from the run's data, to trace and to check the model.")
    trained_on = checkpoint.load_best(folder.path)["data"]
    reader = new_task(task.config)  # load_data must not change the task that is exported
    assert isinstance(reader, SupervisedHooks)
    reader.run = silent_run(folder.path, Placement("cpu"))
    try:
        datasets = Datasets(reader)
        fingerprint.recognise(datasets, trained_on)
        return example.read_examples(datasets)
    except Exception as error:
        by_hand = "name a sample as for predict.py (export.py DIR INPUT -o FILE), "
        raise InputError(
            f"The data gave no example input. {describe(error).partition(chr(10))[0]}\nPut the "
            f"run's data back where it was, {by_hand if defines(task, 'read_inputs') else ''}"
            "or export the bare weights, as .safetensors or .pth."
        ) from None
