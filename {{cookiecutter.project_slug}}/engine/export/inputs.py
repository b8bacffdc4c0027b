"""Where the inputs come from that a model is traced and checked with."""

import itertools
import logging
from collections.abc import Sequence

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


def find(task: SupervisedHooks, folder: RunFolder, given: Sequence[str]) -> Examples:
    """Return batches of the INPUT arguments, or else of the run's example.pt, or of its data."""
    return at_hand(task, folder, given) or _from_data(task, folder)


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
    log.info(f"The run has no {example.FILE} to use, so a few samples are read from its data.")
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
