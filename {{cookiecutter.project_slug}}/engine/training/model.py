"""A task's model, ready to train: seeded, in training mode, with its first weights, and checked."""

import itertools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from engine.process import forks
from engine.run import files
from engine.training import checkpoint, inference, modes, ranks
from engine.training.batches import Reader
from engine.training.checks import check_evaluation, check_splitting
from engine.training.seeding import preserved, reseed
from engine.training.snapshot import Snapshot
from engine.training.summary import summarize_model
from engine.training.weighting import check_hooks
from engine.training.weights import init_from


def new_model(
    reader: Reader, run_dir: Path | None, saved: dict[str, Any] | None
) -> tuple[nn.Module, set[nn.Module]]:
    """Return the model on the CPU, and those of its submodules that stay in evaluation mode."""
    task = reader.task
    check_hooks(task)
    check_splitting(reader)
    checkpoint.check_storable(task.info, f"tasks/{task.config.task}: self.info")
    reseed(task.config.seed, "model")
    model = task.build_model()
    kept_in_eval = modes.start_training(model)
    modes.warn_if_left_in_eval(model, kept_in_eval)
    if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
        with preserved():
            inputs = reader.without_trace(reader.example).inputs
        with modes.inferring(model, kept_in_eval):
            task.forward(model, inputs)  # lazy layers learn their sizes
    if saved and run_dir:
        inference.load_weights(model, saved["model"], run_dir)
    elif task.config.train.init_from:
        init_from(model, task.config.train.init_from)
    return model, kept_in_eval


def check_new_model(
    reader: Reader, model: nn.Module, device: torch.device, run_dir: Path | None
) -> None:
    """Check a model that is still on the CPU, and write summary.txt. Neither leaves a trace."""
    summarising = run_dir is not None and ranks.rank() == 0

    def look(device: torch.device) -> str:
        table = summarize_model(reader.task, model, reader.example().inputs) if summarising else ""
        check_evaluation(reader, model.to(device))
        return table

    if (table := forks.in_fork(lambda: look(inference.CPU))) is None:
        # It has failed, and shows why here; or it needs the GPU, or was too slow without it.
        before = Snapshot(reader.task, model)
        before.take()
        with preserved():
            table = look(device)
        model.cpu()
        before.restore()
    if run_dir and summarising:
        files.write_text(run_dir / "summary.txt", table)
