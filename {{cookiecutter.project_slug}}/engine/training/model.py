"""A task's model, ready to train: seeded, with its first weights, and summarised."""

from pathlib import Path
from typing import Any

from torch import nn

from engine.run import files
from engine.training import checkpoint, inference, ranks
from engine.training.batches import Reader
from engine.training.seeding import reseed
from engine.training.summary import summarize_model
from engine.training.weights import init_from


def new_model(reader: Reader, run_dir: Path | None, saved: dict[str, Any] | None) -> nn.Module:
    task = reader.task
    checkpoint.check_plain(task.info, task.config.task)
    inputs = reader.example().inputs
    reseed(task.config.seed, "model")
    model = task.build_model()
    if not model.training:  # otherwise submodules keep their modes: a frozen one stays frozen
        model.train()
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        with inference.inferring(model):
            task.forward(model, inputs)  # lazy layers learn their sizes
    if saved and run_dir:
        inference.load_weights(model, saved["model"], run_dir)
    elif task.config.train.init_from:
        init_from(model, task.config.train.init_from)
    if run_dir and ranks.rank() == 0 and not saved:
        files.write_text(run_dir / "summary.txt", summarize_model(task, model, inputs))
    return model
