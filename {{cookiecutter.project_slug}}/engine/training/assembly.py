"""Putting a task's data, model and optimizers together, for a run, a sweep's check or doctor.py."""

from typing import Any, NamedTuple

import torch
from torch import nn

from engine.errors import InputError
from engine.task.supervised import SupervisedHooks
from engine.training import checks
from engine.training.data import feeds, fingerprint, stream_feed
from engine.training.data.batch import Batch
from engine.training.data.datasets import Datasets
from engine.training.evaluation import Evaluator
from engine.training.model import new_model
from engine.training.run import TrainingRun, attach
from engine.training.step import Stepper


class Parts(NamedTuple):
    """These are what a task trains with. The model is on its device, in training mode."""

    feed: feeds.Feed
    fingerprint: fingerprint.Fingerprint
    model: nn.Module
    stepper: Stepper
    evaluator: Evaluator


def assemble(task: SupervisedHooks, run: TrainingRun, saved: dict[str, Any]) -> Parts:
    """Load the data and build the model, or continue with what last.pt has `saved` of them."""
    attach(task, run)
    checks.check_hooks(task, run.placement.strategy)
    datasets, device = Datasets(task), torch.device(run.device)
    sums = fingerprint.recognise(datasets, {})
    if run.on_data:
        run.on_data(sums)
    fingerprint.refuse_other_data(sums, saved.get("data", {}))
    task.info = saved.get("info", task.info)
    checks.check_task(datasets)
    model, kept_in_eval = new_model(datasets, saved.get("model"), run.dir)

    kind = stream_feed.StreamFeed if "train" in datasets.streams else feeds.IndexedFeed
    feed = (feeds.SourceFeed if datasets.source else kind)(datasets, run, saved)
    run.at.total_steps = feed.steps_per_epoch and feed.steps_per_epoch * task.config.train.epochs
    if "model" not in saved:
        checks.check_new_model(datasets, model, run)
    model.to(device)
    if task.config.hardware.channels_last:
        model.to(memory_format=torch.channels_last)
    stepper = Stepper(task, model, run, feed.steps_per_epoch)
    if stepper.schedule.has_plateau() and not datasets.has_validation:
        raise InputError('ReduceLROnPlateau goes by validation, and load_data() gave no "val" set.')
    evaluator = Evaluator(task, model, kept_in_eval, stepper.weighting)
    stepper.splitter.make_room = evaluator.splitter.make_room = feed.resident.release
    for table in feed.resident.tables.values():  # whose batches will be on the GPU, out of sight
        stepper.weighting.warn_of_uncounted_padding(Batch.whole(*table.tensors))
    return Parts(feed, sums, model, stepper, evaluator)
