"""The state that lies in plain attributes, of the task, its modules and its data sets.

A resume builds all of these anew, so a checkpoint needs only the attributes that have changed since
they were built. Where it cannot hold one, it keeps a checksum, which shows whether the task's own
`load_state_dict` has brought the value back.
"""

import contextlib
import copy
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.task.supervised import SupervisedHooks
from engine.training.checkpoints import checksums, migrations, plain_values
from engine.training.checkpoints.checksums import Key

SMALL = 2**16  # elements of a value whose first content is kept, so that it can be put back


class Attributes:
    """Remembers the attributes as they are now, and saves and restores what changes from here."""

    def __init__(
        self,
        task: SupervisedHooks,
        model: nn.Module,
        data: Mapping[str, object] = {},
        changed: Collection[Key] = (),
    ) -> None:
        """Those in `changed` are no longer as they were built."""
        self.model, self.data = model, data
        self.owners: dict[str, object] = {"task": task, **dict(model.named_modules(prefix="model"))}
        seen = set(model.modules())
        for name, module in checksums.modules_of(task).items():
            self.owners.update(module.named_modules(seen, f"task.{name}"))
        self.built = self._present()
        self.first_versions = {k: v for k, v in self.versions().items() if k not in changed}
        self.copies = {}
        for key, value in self.built.items():
            with contextlib.suppress(plain_values.NotPlain):
                if type(value) not in checksums.SCALARS and _size(value) <= SMALL:
                    self.copies[key] = copy.deepcopy(plain_values.encoded(value))

    def _present(self) -> dict[Key, Any]:
        """Return the attributes, but for the model's parts and what its state dict holds."""
        saved = [*self.model.state_dict(keep_vars=True).values(), *self.model.modules()]
        left_out = {id(each) for each in saved if isinstance(each, Tensor | nn.Module)}
        found = checksums.attributes_of(self.owners)
        return {key: value for key, value in found.items() if id(value) not in left_out}

    def versions(self) -> dict[Key, object]:
        """Return, for each attribute, something that changes with its value."""
        return {key: checksums.version(value) for key, value in self._present().items()}

    def _changed(self) -> dict[Key, Any]:
        return {
            key: value
            for key, value in self._present().items()
            if checksums.version(value) != self.first_versions.get(key)
            or checksums.is_iterator(value)
            or _is_other_tensor(value, self.built[key])
        }

    def state_dict(self, of_the_data: Collection[Key] = ()) -> dict[str, Any]:
        """Return what has changed, and the named attributes of the data sets."""
        state: dict[str, Any] = {"values": {}, "in_place": [], "checksums": {}}
        data = {k: v for k, v in checksums.attributes_of(self.data).items() if k in of_the_data}
        for key, value in (self._changed() | data).items():
            try:
                state["values"][key] = plain_values.encoded(value)
            except plain_values.NotPlain:
                state["checksums"][key] = checksums.checksum(value)
            if key in data or value is self.built.get(key):
                state["in_place"].append(key)
        return state

    def load_state_dict(self, state: Mapping[str, Any], but: Collection[Key] = ()) -> None:
        """Give the attributes their saved values, and the rest those that they were built with."""
        device = next(self.model.parameters(), torch.empty(0)).device
        for key, value in self._changed().items():
            if key in state["values"] or key in state["checksums"] or key in but:
                continue
            if key in self.copies:
                plain_values.fill(self.built[key], plain_values.decoded(self.copies[key], device))
            if key not in self.built:
                delattr(self.owners[key[0]], key[1])
            elif value is not self.built[key]:
                setattr(self.owners[key[0]], key[1], self.built[key])
        owners = {**self.owners, **self.data}
        for (owner, name), stored in state["values"].items():
            if owner in owners and (owner, name) not in but:
                value, target = (
                    plain_values.decoded(stored, device),
                    getattr(owners[owner], name, 0),
                )
                in_place = (owner, name) in state["in_place"] or isinstance(target, nn.Parameter)
                if not (in_place and plain_values.fill(target, value)):
                    setattr(owners[owner], name, value)

    def reset(self) -> None:
        """Give all attributes the values that they were built with."""
        self.load_state_dict(migrations.NO_ATTRIBUTES)

    def unmade(self, state: Mapping[str, Any]) -> dict[Key, int]:
        """Return the checksums of the attributes that could not be saved, and are not there yet."""
        present = checksums.attributes_of({**self.owners, **self.data})
        return {key: sum for key, sum in state["checksums"].items() if present.get(key) is None}

    def lost(self, state: Mapping[str, Any]) -> list[str]:
        """Return the attributes that could not be saved, and that differ from what they were."""
        present = checksums.attributes_of({**self.owners, **self.data})
        then = state["checksums"].items()
        return [".".join(key) for key, sum in then if checksums.checksum(present.get(key)) != sum]


def restore_task(task: SupervisedHooks, attributes: Attributes, saved: Mapping[str, Any]) -> None:
    """Give the task and its modules the state in a checkpoint."""
    attributes.load_state_dict(saved["attributes"])
    if "task" in saved:
        task.load_state_dict(copy.deepcopy(saved["task"]))  # The task may keep it, and change it.


def _is_other_tensor(value: Any, built: Any) -> bool:
    """Compare a new tensor with the first in full, since a checksum skips most of a large one."""
    are_two = value is not built and isinstance(value, Tensor) and isinstance(built, Tensor)
    return are_two and value.layout == torch.strided and not value.cpu().equal(built.cpu())


def _size(value: Any) -> int:
    if isinstance(value, Tensor | np.ndarray):
        return int(np.prod(value.shape))
    if isinstance(value, dict | list | tuple | set):
        items = value.values() if isinstance(value, dict) else value
        return SMALL + 1 if len(value) > checksums.THOROUGH else sum(map(_size, items))
    return 1
