"""Layers -> a config, and a config -> the YAML that is saved."""

import logging
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from engine.config import syntax
from engine.config.declared import declared_config, task_names
from engine.config.layers import Layer, merge
from engine.config.sections import FORMAT_VERSION, Config, natural_mode
from engine.config.validate import Validator
from engine.errors import InputError, did_you_mean, refuse_newer

log = logging.getLogger(__name__)
C = TypeVar("C", bound=Config)


def check_engine_keys(layers: Sequence[Layer]) -> Config:
    """The quick check, without the task's code. The result holds the engine's sections only."""
    problems: list[str] = []
    tree = merge(layers, problems)
    if (version := tree.children.get("format_version")) and isinstance(version.data(), int):
        refuse_newer(version.data(), FORMAT_VERSION, version.place)
    task, known = tree.children.get("task"), task_names()
    if task and task.value not in known:
        problems.append(
            f"{task.place}: there is no task {task.text()} in tasks/, only {', '.join(known)}."
            + did_you_mean(task.text(), known)
        )
    engine_keys = {key: node for key, node in tree.children.items() if key in Config.model_fields}
    if (select := engine_keys.get("select")) and select.children:  # the task may know the mode
        engine_keys["select"] = replace(
            select, value={"mode": syntax.Node("min", "")} | select.children
        )
    engine = Validator(Config)
    config: Config = engine.validate(replace(tree, value=engine_keys))
    found = engine.problems
    # Once the task is imported, its real class is as quick, and it comes next.
    worth_a_look = found or problems or f"tasks.{config.task}" not in sys.modules
    if task and task.value in known and worth_a_look and (declared := declared_config(task.value)):
        whole = Validator(declared)
        whole.validate(tree)
        # Alone, mistakes in the task's sections wait for the real class: it has the validators.
        misspelt_section = tree.children.keys() - declared.model_fields.keys()
        found = whole.problems if found or problems or misspelt_section else []
    _raise_if_any(problems + (found or engine.problems))
    return config


def resolve(layers: Sequence[Layer], config_type: type[C], onto: syntax.Node | None = None) -> C:
    problems: list[str] = []
    validator = Validator(config_type)
    config: C = validator.validate(merge(layers, problems, onto))
    _raise_if_any(problems + validator.problems)
    return config


def _raise_if_any(problems: list[str]) -> None:
    if problems:
        raise InputError("\n".join(dict.fromkeys(problems)))


def check_saves(config: Config) -> None:
    """A run whose config.yaml did not load back could be neither resumed nor evaluated."""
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
    if (
        schedule.name == "cosine"
        and (schedule.epochs or epochs) < epochs
        and not schedule.final_factor
    ):
        log.warning(
            f"The cosine schedule ends with epoch {schedule.epochs}, and later epochs learn at a "
            "rate of nearly 0. For a longer schedule, start a new run."
        )
    select = config.select
    if natural_mode(select.metric) not in (None, select.mode):
        log.warning(f"select.mode is {select.mode}, which prefers a worse {select.metric}.")


def to_yaml(config: Config) -> str:
    data = config.model_dump(mode="json")
    first = [key for key in ("format_version", "task", "seed", "output_dir") if key in data]
    own = [key for key in data if key not in Config.model_fields]
    return syntax.dump({key: data[key] for key in [*first, *own, *data]})
