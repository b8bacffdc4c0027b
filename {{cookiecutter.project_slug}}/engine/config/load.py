"""Turning layers into a config, and a config into the YAML that is saved."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from engine.config import direction, project, secrets, syntax
from engine.config.changes import ends_at_zero
from engine.config.layers import Layer, merge
from engine.config.sections import FORMAT_VERSION, Config, Decay
from engine.config.validate import validate
from engine.errors import InputError, did_you_mean, refuse_newer

log = logging.getLogger(__name__)
C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Parsed:
    """Holds a config that is read and merged, and checked as far as that needs no task."""

    layers: Sequence[Layer]
    tree: syntax.Node
    engine: Config  # the engine's own sections, without the task's defaults

    def resolve(self, config_type: type[C]) -> C:
        """Validate all of it, against the task's config class."""
        return resolve([], config_type, onto=self.tree)

    def warn_of_dropped_keys(self) -> None:
        """Name the keys of a file that the optimizer does not take, since its name has changed."""
        optim, written = self.engine.optim, self.tree.children.get("optim")
        for key, node in written.children.items() if written else ():
            if key not in type(optim).model_fields and not node.saved:
                log.warning(f"{node.place}: {optim.name} takes no {key}, so that is left out.")


def parse(layers: Sequence[Layer]) -> Parsed:
    """Validate the engine's own sections, which is quick since it does not import the task."""
    problems: list[str] = []
    tree = merge(layers, problems)
    secrets.remember(tree.data())
    if (version := tree.children.get("format_version")) and isinstance(version.data(), int):
        refuse_newer(version.data(), FORMAT_VERSION, version.place)
    task, known = tree.children.get("task"), project.task_names()
    if task and task.value not in [*known, *project.task_names("recipes"), "script"]:
        problems.append(
            f"{task.place}: there is no task {task.text()} in tasks/, only {', '.join(known)}."
            + did_you_mean(task.text(), [*known, "script"])
        )
    keys = {key: node for key, node in tree.children.items() if key in Config.model_fields}
    return Parsed(layers, tree, validate(replace(tree, value=keys), Config, problems))


def resolve(layers: Sequence[Layer], config_type: type[C], onto: syntax.Node | None = None) -> C:
    problems: list[str] = []
    tree = merge(layers, problems, onto)
    config = validate(tree, config_type, problems)
    secrets.remember(config.model_dump(mode="json", warnings=False))  # with the task's defaults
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
    if config.optim.name in ("adamw", "muon") and not config.optim.weight_decay:
        log.info(
            f"{config.optim.name} has no weight decay here, unlike torch's. See optim.weight_decay."
        )
    schedule, epochs = config.schedule, config.train.epochs
    end = schedule.epochs if isinstance(schedule, Decay) and ends_at_zero(schedule) else None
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
    first = [
        key for key in ("format_version", "task", "seed", "data_seed", "output_dir") if key in data
    ]
    own = [key for key in data if key not in Config.model_fields]
    return syntax.dump({key: data[key] for key in [*first, *own, *data]})
