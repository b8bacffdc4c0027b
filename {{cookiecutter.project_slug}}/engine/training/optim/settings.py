"""Telling what a branch has changed in its optimizers, by comparing them as they were built."""

import copy
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

Group = dict[str, Any]
Built = dict[str, tuple[str, list[Group]]]  # for each optimizer's name, its class and its groups

_NEED_MORE_STATE = ("momentum", "amsgrad", "centered")  # once they are turned on


def of(optimizers: Mapping[str, Optimizer]) -> Built:
    """Return the optimizers' classes and settings."""
    return {
        name: (type(each).__name__, [_settings(group) for group in each.param_groups])
        for name, each in optimizers.items()
    }


def _settings(group: Group) -> Group:
    return {k: copy.deepcopy(v) for k, v in group.items() if k not in ("params", "param_names")}


def have_same_state(now: Built, then: Built) -> bool:
    """Tell whether the earlier optimizers' state is of use to today's."""

    def kinds(built: Built) -> dict[str, tuple[str, set[str]]]:
        return {
            name: (kind, {key for key in _NEED_MORE_STATE for group in groups if group.get(key)})
            for name, (kind, groups) in built.items()
        }

    return kinds(now) == kinds(then)


def updated(saved: Group, now: Group, then: Group) -> Group:
    """Return a saved group with those settings that are built differently now.

    The others stay as training has left them, since some optimizers keep their state there.
    """
    changed = {key: value for key, value in now.items() if repr(value) != repr(then.get(key))}
    group = {key: value for key, value in saved.items() if key != "initial_lr"} | changed
    if "initial_lr" in saved:  # A schedule had scaled its rate, and today's starts from the first.
        group |= {key: now[key] for key in ("lr", "initial_lr") if key in now}
    elif "lr" in changed and then.get("lr"):  # What a plateau or a hook has done to it stays.
        group["lr"] = now["lr"] * (saved["lr"] / then["lr"])
    return group
