"""What may differ between a saved config and the one that continues it."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from engine.config.migrations import BEFORE_VERSION_2
from engine.config.sections import Config, Decay, Schedule, TimedSchedule
from engine.config.syntax import scalar
from engine.errors import InputError

MOVABLE = ("hardware.*", "slurm.*", "tracking.*", "loader.num_workers", "data.path")
Changes = dict[str, tuple[Any, Any]]


def flatten(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        name = prefix + key
        flat |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


def as_typed(data: Mapping[str, Any], keys: Iterable[str]) -> dict[str, str]:
    """Return what to type after KEY= for each of these keys that a config's data has."""
    flat, found = flatten(data), {}
    for key in keys:
        inner = {k.removeprefix(f"{key}."): v for k, v in flat.items() if k.startswith(f"{key}.")}
        if key in flat or inner:
            value = flat.get(key, inner)
            is_word = isinstance(value, str) and re.fullmatch(r"[\w./-]+", value)
            found[key] = value if is_word and scalar(value) == value else json.dumps(value)
    return found


def diff(old: Config | Mapping[str, Any], new: Config | Mapping[str, Any]) -> Changes:
    before, after = (
        flatten(each.model_dump(mode="json") if isinstance(each, Config) else each)
        for each in (old, new)
    )
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def refuse_changes(changes: Changes, allowed: Iterable[str], place: object, advice: str) -> None:
    refused = [key for key in changes if not any(fnmatchcase(key, each) for each in allowed)]
    if refused:
        lines = [f"  {key}: {changes[key][0]} -> {changes[key][1]}" for key in refused]
        raise InputError("\n".join([f"{place} was made with another config:", *lines, advice]))


def continued(saved: Config, wanted: Config, place: object) -> Config:
    """Return the config with which a run goes on, and refuse a change that alters its course."""
    kept: dict[str, Any] = {"output_dir": saved.output_dir, "sweep": saved.sweep}
    labels = wanted.tracking.labels(dict(saved.tracking))
    kept["tracking"] = wanted.tracking.model_copy(update=labels)
    raised = wanted.train.epochs > saved.train.epochs
    old, new = saved.schedule, wanted.schedule
    allowed = [*MOVABLE, "train.epochs"] if raised else [*MOVABLE]
    if isinstance(old, TimedSchedule) and isinstance(new, TimedSchedule) and new.epochs is None:
        # Writing the first horizon into the config keeps config.yaml a recipe for this very run.
        horizon = old.epochs or (saved.train.epochs if raised else 0) or None
        kept["schedule"] = new.model_copy(update={"epochs": horizon})
        allowed.append("schedule.epochs")
    config = _with_migrated_keys(saved, wanted.model_copy(update=kept))
    advice = f"A resume can change {', '.join(MOVABLE)} and raise train.epochs. For anything else"
    refuse_changes(diff(saved, config), allowed, place, f"{advice}, start a new run.")
    end = config.schedule.epochs if isinstance(config.schedule, Decay) else None
    if raised and end and end < config.train.epochs and ends_at_zero(new):
        keys = ["schedule.name=wsd", f"train.epochs={config.train.epochs}"]
        raise InputError(
            f"The {new.name} schedule of {place} ends with epoch {end}, so further epochs would "
            "learn at a rate of nearly 0. To go on at the full rate, and let it fall again: "
            + shlex.join(["python", "train.py", "--branch", str(place), *keys])
        )
    return config


def ends_at_zero(schedule: Schedule) -> bool:
    """Tell whether nothing is learned after the schedule's end."""
    falls = isinstance(schedule, Decay) and getattr(schedule, "decay_epochs", None) != 0
    return falls and not getattr(schedule, "final_factor", 0)


def _with_migrated_keys(saved: Config, wanted: Config) -> Config:
    """Keep the values that a migration may have given the run, unless the user has set others."""
    of_shipped_tasks = "data.rules", "data.directed", "data.bits"
    for key in [*BEFORE_VERSION_2, *of_shipped_tasks]:
        name, _, field = key.rpartition(".")
        old: Any = getattr(saved, name, None) if name else saved
        new: Any = getattr(wanted, name, None) if name else wanted
        if hasattr(old, field) and hasattr(new, field) and field not in new.model_fields_set:
            new = new.model_copy(update={field: getattr(old, field)})
            wanted = wanted.model_copy(update={name: new}) if name else new
    return wanted
