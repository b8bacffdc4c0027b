"""A folder from the model's own `save_pretrained`, for `from_pretrained` or peft to load."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor, nn

from engine.errors import InputError, listed
from engine.export import description
from engine.storage import files
from engine.task.base import Task
from engine.task.supervised import SupervisedHooks
from engine.training.devices.shards import checksum
from engine.training.model import untrained

DESCRIPTION = "description.json"


def write(task: Task, model: Any, folder: Path, facts: Mapping[str, Any]) -> dict[str, Any]:
    """Save the model, with the task's `tokenizer` or `processor`, and return the description."""
    _require_method(task, model)
    earlier = files.read_record(folder / DESCRIPTION, description.FORMAT_VERSION).get("files", [])
    present = [path.name for path in folder.glob("*")]
    if others := sorted(set(present) - {DESCRIPTION, *earlier}):
        raise InputError(f"-o {folder} holds {listed(others)}. Name a new or an empty folder.")
    with (
        files.writing(folder),
        tempfile.TemporaryDirectory(".partial", ".export.", folder.parent) as stage,
    ):
        (new := Path(stage, "new")).mkdir()
        for part in (getattr(task, "tokenizer", None), getattr(task, "processor", None), model):
            if hasattr(part, "save_pretrained"):
                part.save_pretrained(new)  # type: ignore[union-attr]
        if hasattr(model, "peft_config") and isinstance(task, SupervisedHooks):
            _require_all_that_was_learned(task, model, new)
        facts = {**facts, "files": sorted(path.name for path in new.iterdir())}
        files.write_record(new / DESCRIPTION, facts)
        for path in new.glob("*.safetensors"):  # The library lets only their owner read them.
            path.chmod((new / DESCRIPTION).stat().st_mode)
        with contextlib.suppress(FileNotFoundError):
            folder.rename(Path(stage, "earlier"))
        new.rename(folder)
    return facts


def _require_all_that_was_learned(task: SupervisedHooks, model: nn.Module, folder: Path) -> None:
    """Refuse an adapter that is not the whole of what training has changed."""

    def checksums(weights: Mapping[str, Any]) -> dict[str, int]:
        return {name: checksum(each) for name, each in weights.items() if isinstance(each, Tensor)}

    first = checksums(untrained(task).state_dict())
    saved = {
        n for path in folder.rglob("*.safetensors") for n in checksums(load_file(path)).values()
    }
    now = checksums(model.state_dict())
    if lost := [name for name, n in now.items() if n != first.get(name) and n not in saved]:
        raise InputError(
            f"peft saves only the adapter, and training has also changed {listed(lost)}. Export to "
            "a file, such as model.safetensors, or train with those in peft's modules_to_save."
        )


def _require_method(task: Task, model: nn.Module) -> None:
    if hasattr(model, "save_pretrained"):
        return
    parts = [name for name, part in model.named_modules() if hasattr(part, "save_pretrained")]
    own = f" Or give it one that calls self.{parts[0]}.save_pretrained(folder)." if parts else ""
    raise InputError(
        f"A folder is written by the model's save_pretrained(), which the {task.config.task} "
        f"task's {type(model).__name__} lacks. Export it to a file, such as model.pth.{own}"
    )
