"""Turning layers into a config, and a config into the YAML that is saved."""

import difflib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from engine.config import annotations, direction, project, syntax
from engine.config.layers import Layer, merge
from engine.config.sections import FORMAT_VERSION, Config, Decay, Tracking
from engine.config.validate import validate
from engine.errors import InputError, did_you_mean, refuse_newer

log = logging.getLogger(__name__)
C = TypeVar("C", bound=Config)

RENAME_TRACKING = (
    "The engine has a section called tracking. A task's own needs another name: rename it in the "
    "config class and the YAML files, and in config.yaml and .config.yaml of runs that you keep."
)


def check_engine_keys(layers: Sequence[Layer]) -> Config:
    """Validate the engine's own sections, which is quick since it does not import the task."""
    problems: list[str] = []
    tree = merge(layers, problems)
    if (version := tree.children.get("format_version")) and isinstance(version.data(), int):
        refuse_newer(version.data(), FORMAT_VERSION, version.place)
    task, known = tree.children.get("task"), project.task_names()
    if task and task.value not in [*known, *project.task_names("recipes"), "script"]:
        problems.append(
            f"{task.place}: there is no task {task.text()} in tasks/, only {', '.join(known)}."
            + did_you_mean(task.text(), [*known, "script"])
        )
    if (tracking := tree.children.get("tracking")) and _may_be_the_tasks_own(tracking):
        problems.append(f"{tracking.place}: {RENAME_TRACKING}")
    keys = {k: v for k, v in tree.children.items() if k in Config.model_fields or _is_typo(k, v)}
    return validate(replace(tree, value=keys), Config, problems)


def _is_typo(key: str, node: syntax.Node) -> bool:
    """Tell a misspelt engine section, such as `optm: {lr: 1}`, from one that the task declares."""
    meant = difflib.get_close_matches(key, Config.model_fields, n=1, cutoff=0.8)
    inner = {f"{name}.{child}" for name in meant for child in node.children}
    if not inner or not inner <= set(annotations.dotted_keys(Config)):
        return False
    return not _any_task_has(rb"\b%s\b" % re.escape(os.fsencode(key)))


def _may_be_the_tasks_own(tracking: syntax.Node) -> bool:
    data = tracking.data()
    fits = data is None or isinstance(data, dict) and data.keys() <= Tracking.model_fields.keys()
    return not fits and _any_task_has(rb"(?m)^\s+tracking *:")


def _any_task_has(pattern: bytes) -> bool:
    packages = [root / package for root in project.roots() for package in ("tasks", "recipes")]
    sources = [path for package in packages for path in package.rglob("*.py")]
    return any(re.search(pattern, path.read_bytes()) for path in sources)


def resolve(layers: Sequence[Layer], config_type: type[C], onto: syntax.Node | None = None) -> C:
    problems: list[str] = []
    config = validate(tree := merge(layers, problems, onto), config_type, problems)
    if "mode" not in config.select.model_fields_set and not direction.natural_mode(
        config.select.metric
    ):
        raise InputError(
            f"{tree.children.get('select', tree).place}: set select.mode to min or max. The name "
            f"{config.select.metric} does not tell whether lower or higher is better."
        )
    return config


def check_saves(config: Config) -> None:
    """Refuse a config that would not load back, as its run could not be resumed or evaluated."""
    try:
        resolve([Layer(to_yaml(config), "config.yaml", is_file=True)], type(config))
    except InputError as error:
        raise InputError(
            f"tasks/{config.task} declares a type or a default that YAML cannot hold:\n{error}"
        ) from None


def warn_of_surprises(config: Config) -> None:
    if config.optim.l2 and config.optim.weight_decay:
        log.warning("optim.l2 and optim.weight_decay are both set, so weights are penalised twice.")
    schedule, epochs = config.schedule, config.train.epochs
    end = schedule.epochs if isinstance(schedule, Decay) and not schedule.final_factor else None
    if end and end < epochs:
        log.warning(
            f"The {schedule.name} schedule ends with epoch {end}, and later epochs learn "
            "at a rate of nearly 0. For a longer schedule, start a new run."
        )
    select = config.select
    if direction.natural_mode(select.metric) not in (None, select.mode):
        log.warning(f"select.mode is {select.mode}, which prefers a worse {select.metric}.")


def to_yaml(config: Config) -> str:
    data = config.model_dump(mode="json")
    first = [key for key in ("format_version", "task", "seed", "output_dir") if key in data]
    own = [key for key in data if key not in Config.model_fields]
    return syntax.dump({key: data[key] for key in [*first, *own, *data]})
