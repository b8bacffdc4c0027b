"""What a command is to do with a run folder: start, resume, extend or finish it, or nothing."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Literal

from engine.config import changes, load
from engine.config.sections import Config
from engine.errors import InputError, refuse_all
from engine.storage import parents
from engine.storage.folders import RunFolder


@dataclass(frozen=True)
class Decision:
    """This is the verdict of `decide`. "finish" is for a trial whose `Task.finish` has not run."""

    action: Literal["start", "resume", "extend", "finish", "complete"]
    config: Config  # to run with
    saved: Config | None = None  # in the folder now
    resolved: dict[str, Any] = field(default_factory=dict)  # what each `auto` is to become again
    checksum: str | None = None  # of the data that the run has learned from
    owner: tuple[str | None, int | None] = (None, None)  # as the folder was when this was decided


def decide(folder: RunFolder | None, wanted: Config) -> Decision:
    """Compare the wanted config with the folder, and refuse a change that a resume cannot make."""
    if folder is None or not folder.config_file.exists():
        owner = folder.owner() if folder else (None, None)
        return Decision("start", wanted, resolved=_threads_of_parent(wanted), owner=owner)
    owner, layers, record = folder.owner(), folder.saved_layers(), folder.record()
    refuse_all([folder.config_edits()])
    stored = load.parse(layers)
    tasks = changes.diff({"task": stored.engine.task}, {"task": wanted.task})
    changes.refuse_changes(tasks, [], folder.path, "Choose another folder.")
    saved = stored.resolve(type(wanted))
    config = changes.continued(saved, wanted, folder.path)
    is_longer = config.train.epochs > saved.train.epochs
    if folder.status() == "completed" and not is_longer:
        action: Any = "complete" if folder.is_finished() else "finish"
        return Decision(action, config, saved, checksum=record.get("data"))

    folder.require_checkpoints()
    # An `auto` becomes what it was, unless the user has since asked for something else.
    old, new, resolved = saved.hardware, config.hardware, dict(record.get("resolved", {}))
    if old.device != new.device:
        resolved = {}
    elif (old.devices, old.strategy) != (new.devices, new.strategy):
        resolved = {key: resolved[key] for key in resolved.keys() & {"device"}}
    elif old.threads != new.threads:
        resolved.pop("threads", None)
    checksum = record.get("data") if (folder.path / "last.pt").exists() else None
    return Decision("extend" if is_longer else "resume", config, saved, resolved, checksum, owner)


def _threads_of_parent(config: Config) -> dict[str, Any]:
    """Return the threads of a branch's parent, since another number would round differently."""
    if source := config.train.branch_from:
        with contextlib.suppress(InputError, KeyError):  # Its start will say what is wrong.
            resolved = RunFolder(parents.state_file(source).parent).record()["resolved"]
            if resolved["device"] == "cpu" and resolved["devices"] == config.hardware.devices:
                return {"threads": resolved["threads"]}
    return {}
