"""One export, from the run folder to the checked file in its place."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from engine.config.layers import Layer
from engine.config.project import is_script
from engine.errors import InputError
from engine.export import description, formats, inputs, pretrained, program, weights
from engine.runner.saved_run import open_run
from engine.storage import files
from engine.storage.folders import RunFolder
from engine.task.supervised import SupervisedHooks

log = logging.getLogger(__name__)


def export_run(
    folder: RunFolder, layers: list[Layer], output: Path, given: Sequence[str], is_folder: bool
) -> dict[str, Any]:
    """Write a run's best model to `output`, and return the description that goes with it."""
    if output.suffix == ".onnx" and not is_folder:
        formats.import_onnx()
    task, model = open_run(folder, layers)
    name = task.config.task
    if is_script(name):
        raise InputError(
            f"{folder.path} ran an outside program, and only that can read the model that it "
            "saved. Export the model with the program's own code."
        )
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The {name} task's model is no torch module, so it cannot be exported. Its own files "
            f"are in {folder.path}, such as LightGBM's model.txt for lightgbm.Booster. To predict "
            "with the task's preprocessing, use predict.py or engine.load_run."
        )
    facts = description.of_run(task, folder)
    if is_folder:
        facts = pretrained.write(task, model, output.resolve(), facts)
        log.info(f"Wrote {output}, with the model's own save_pretrained().")
        return facts
    # A part that build_model() has compiled is traced, and checked, as the plain code that it is.
    with _staged(output) as path, torch.compiler.set_stance("force_eager"):
        if output.suffix in weights.SUFFIXES:
            facts |= description.of_inputs(inputs.at_hand(task, folder, given))
            weights.write(weights.of_run(task, model, folder), path, facts)
            checked = "It holds the run's weights, bit for bit"
        elif isinstance(task, SupervisedHooks):
            examples = inputs.find(task, model, folder, given)
            facts, checked = program.write(task, model, examples, path, facts)
        else:
            raise InputError(
                f"The {name} task is no SupervisedTask, so it has no forward() to export. "
                "Export its weights, as .safetensors or .pth."
            )
        written = [str(output.with_name(file.name)) for file in sorted(path.parent.iterdir())]
    log.info(f"Wrote {' and '.join(written)}. {checked}.")
    return facts


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[Path]:
    """Give a path of the same name in a hidden folder, whose files move out if the block succeeds.

    It is a folder because a large ONNX model has a second file, which the first names.
    """
    with (
        files.writing(output),
        tempfile.TemporaryDirectory(".partial", ".export.", output.parent) as stage,
    ):
        yield Path(stage, output.name)
        for file in sorted(Path(stage).iterdir(), reverse=True):  # the model itself goes last
            with files.atomic_write(output.with_name(file.name)) as partial:
                file.replace(partial)
