"""Checking the optimizers that a task builds itself, against its model and its config."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from engine.config import changes
from engine.errors import InputError, listed
from engine.task.base import defines
from engine.task.supervised import SupervisedHooks
from engine.training.devices import shards
from engine.training.optim import optimizers
from engine.training.optim.groups import Groups

log = logging.getLogger(__name__)


def build_optimizers(task: SupervisedHooks, model: nn.Module, groups: Groups) -> dict[str, Any]:
    """Return the task's optimizers by name. A single one has the name ""."""
    if not task.config.train.epochs:
        return {}
    if not any(p.requires_grad for p in model.parameters()):
        raise InputError("The model has no parameter to train.")
    if groups.penalised(optimizers.sparse_tables(model)):
        raise InputError("Sparse gradients cannot have an l2 penalty. Set sparse=False.")
    if defines(task, "build_optimizer"):
        built = _of_task(task, model, groups)
    else:
        built = _by_name(optimizers.from_config(model, task.config.optim, groups))
    is_factored = any("adafactor" in type(each).__name__.lower() for each in built.values())
    if is_factored and any(map(shards.is_sharded, model.parameters())):
        raise InputError("FSDP cannot shard Adafactor's moments of rows and columns. Use adamw.")
    return built


def _of_task(task: SupervisedHooks, model: nn.Module, groups: Groups) -> dict[str, Any]:
    vars(task)["_groups"] = groups  # for `super().build_optimizer`
    built = _by_name(task.build_optimizer(model))
    place = f"tasks/{task.config.task}: build_optimizer()"
    if not built or not all(isinstance(each, Optimizer) for each in built.values()):
        raise InputError(f"{place} must give an optimizer, or a dict of them.")
    if any(isinstance(each, LBFGS) for each in built.values()):
        raise InputError(f"{place}: LBFGS needs a closure, which the shared loop does not give.")
    updated = set(optimizers.parameters_of(*built.values()))
    if not updated <= set(model.parameters()):
        raise InputError(
            f"{place} has a parameter that is not the model's. Make it part of the model, so that "
            "it is moved, saved and shared between ranks."
        )
    if left := [n for n, p in model.named_parameters() if p.requires_grad and p not in updated]:
        log.warning(f"{place} leaves out {listed(left)}, which will not learn.")
    if idle := list(_idle_keys(built.values(), groups)):
        log.warning(f"The optimizer from {place} does not have the value of {', '.join(idle)}.")
    return built


def _by_name(built: Any) -> dict[str, Any]:
    """Flatten a task's dict. A pair such as Muon's gets dotted names, as in `generator.muon`."""
    return changes.flatten(dict(built)) if isinstance(built, Mapping) else {"": built}


def _idle_keys(built: Collection[Optimizer], groups: Groups) -> Iterator[str]:
    """Yield the keys of `optim` that are set, and whose values no parameter group has."""
    config = groups.config
    classes = [kind.__name__.lower() for each in built for kind in type(each).__mro__]
    if config.name != "adam" and not any(config.name in name for name in classes):
        yield "optim.name"
    found = [group for each in built for group in each.param_groups]
    given = config.model_dump(exclude_defaults=True)
    wanted = {"lr": config.lr, "weight_decay": config.weight_decay} | optimizers.options_of(config)
    rates = [config.lr * group.lr_factor for group in config.groups.values()]
    for key, value in wanted.items():
        values = [value, *rates] if key == "lr" else [value]
        if key in {*given, *config.args} and not any(g.get(key) in values for g in found):
            yield f"optim.args.{key}" if key in config.args else f"optim.{key}"
    for name, group in config.groups.items():
        own = [g for g in found if set(g["params"]) & set(groups.members[name])]
        rate = config.lr * group.lr_factor
        if group.lr_factor != 1 and not any(g.get("lr") == rate for g in own):
            yield f"optim.groups.{name}.lr_factor"
        decay = group.weight_decay
        if decay is not None and not any(g.get("weight_decay") == decay for g in own):
            yield f"optim.groups.{name}.weight_decay"
