"""Tensors inside the containers that batches and outputs come in: moving, cutting and joining."""

import copy
import dataclasses
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from engine.errors import InputError

_DENSE = (torch.strided, None)  # the layouts of a dense tensor and of an array
Place = tuple[Any, ...]  # the keys that lead to a part of some data


def map_leaves(
    function: Callable[[Any], Any], data: Any, is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """Rebuild `data` with `function` applied to everything in it that is no container."""
    if isinstance(data, Tensor | PackedSequence) or _is_column(data):
        return function(data)
    if not isinstance(data, dict) and is_leaf(data):
        return function(data)
    if isinstance(data, list | tuple):
        items = [map_leaves(function, item, is_leaf) for item in data]
        return data._make(items) if hasattr(data, "_make") else type(data)(items)
    if isinstance(data, Mapping):
        return _refilled(data, {key: map_leaves(function, data[key], is_leaf) for key in data})
    if names := _field_names(data):
        twin = copy.copy(data)
        for name in names:  # past the guard of a frozen dataclass
            object.__setattr__(twin, name, map_leaves(function, getattr(data, name), is_leaf))
        return twin
    return function(data)


def _is_column(data: Any) -> bool:
    """Recognise a list of texts, numbers or dicts of those, or a tuple of texts, with any gaps."""
    if type(data) is tuple:
        return {type(item) for item in data} - {type(None)} in ({str}, {np.str_})
    if type(data) is not list or not data:
        return False
    values = (value for item in data for value in (item.values() if type(item) is dict else [item]))
    return all(isinstance(value, str | int | float | None) for value in values)


def _refilled(mapping: Any, items: dict[Any, Any]) -> Any:
    """Return a mapping of the same kind, such as a tokenizer's output, that holds `items`."""
    if isinstance(mapping, dict):
        is_plain = type(mapping).__module__ in ("builtins", "collections")
        return items if is_plain else type(mapping)(items)
    if not isinstance(mapping, MutableMapping):
        is_same = all(items[key] is mapping[key] for key in items)
        return mapping if is_same else type(mapping)(items)
    twin = copy.copy(mapping)
    for name, value in getattr(mapping, "__dict__", {}).items():
        if type(value) is dict:  # where it keeps its items, which the copy must not share
            vars(twin)[name] = dict(value)
    for key, value in items.items():
        twin[key] = value
    return twin


def _field_names(data: Any) -> list[str]:
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        return list(getattr(data, "__dict__", None) or (f.name for f in dataclasses.fields(data)))
    return list(vars(data)) if isinstance(data, SimpleNamespace) else []


def items_of(data: Any) -> dict[Any, Any] | None:
    """Return a container's items by key, field or position, or None for what is no container."""
    if isinstance(data, Tensor | PackedSequence) or _is_column(data):
        return None
    if isinstance(data, list | tuple):
        return dict(zip(getattr(data, "_fields", range(len(data))), data, strict=True))
    if isinstance(data, Mapping):
        return dict(data)
    return {name: getattr(data, name) for name in _field_names(data)} or None


def leaves(data: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """Return everything in `data` that is no container."""
    found: list[Any] = []
    map_leaves(lambda leaf: found.append(leaf) or leaf, data, is_leaf)  # type: ignore[func-returns-value]
    return found


def lists_of(data: Any, length: int, place: Place = ()) -> dict[Place, Any]:
    """Return the lists and tuples in `data` that have this length.

    One with an item for each sample, such as a detector's images, has the batch's length at two
    batch sizes. At one size that may be chance, as with a pair of views in a batch of two.
    """
    found = {place: data} if type(data) in (list, tuple) and len(data) == length else {}
    for key, item in (items_of(data) or {}).items():
        found |= lists_of(item, length, (*place, key))
    return found


def is_one_of(lists: Collection[Any]) -> Callable[[Any], bool]:
    """Return a test for these very objects, which makes leaves of them."""
    identities = set(map(id, lists))
    return lambda each: id(each) in identities


def tensors(data: Any) -> Iterator[Tensor]:
    """Yield the tensors in `data`."""
    return (leaf for leaf in leaves(data) if isinstance(leaf, Tensor))


def to_device(data: Any, device: torch.device, clone: bool = False) -> Any:
    """Return a copy on the device. Containers are always new, so a task may edit them.

    With `clone`, so are the tensors that are there already.
    """
    # A copy towards the CPU must block, or the result is read before it has arrived.
    non_blocking = device.type == "cuda"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=non_blocking, copy=clone)
        if not hasattr(leaf, "to"):
            return leaf
        twin = copy.copy(leaf)  # PyG's `to` changes the object, which a data set may still hold
        is_async = non_blocking and _takes_non_blocking(twin)
        moved = twin.to(device, non_blocking=True) if is_async else twin.to(device)
        return twin if moved is None else moved

    return map_leaves(move, data, is_leaf=_moves_itself)


def _moves_itself(data: Any) -> bool:
    return hasattr(data, "to") and not isinstance(data, list | tuple)


def _takes_non_blocking(leaf: Any) -> bool:
    if isinstance(leaf, PackedSequence):
        return True
    return inspect.ismethod(leaf.to) and "non_blocking" in inspect.signature(leaf.to).parameters


def row_count(leaf: Any) -> int | None:
    """Return how many samples a leaf could be cut into, or None if it cannot be cut."""
    if isinstance(leaf, Tensor | np.ndarray):
        return leaf.shape[0] if leaf.ndim and getattr(leaf, "layout", None) in _DENSE else None
    if isinstance(leaf, PackedSequence):
        return int(leaf.batch_sizes[0])
    if _is_graph_batch(leaf):
        return int(leaf.num_graphs)
    return len(leaf) if type(leaf) in (list, tuple) else None


def sample_count(data: Any) -> int:
    """Return the size of a batch that nobody has counted: the rows of its first part with any."""
    return next(filter(None, map(row_count, leaves(data))), 1)


def holds_lists(data: Any) -> bool:
    """Tell whether there is a list of tensors or containers in `data`."""
    found = leaves(data, lambda each: type(each) is list)
    return any(type(each) is list and not _is_column(each) for each in found)


def as_pair(given: Any, method: str | None) -> tuple[Any, Any]:
    """Refuse a method's batch, or a sample, that is no pair. A dict of two would give its keys."""
    size = f" of {len(given)}" if isinstance(given, tuple | list) else ""
    if size == " of 2":
        return given[0], given[1]
    form = f"a {type(given).__name__}{size}"
    raise InputError(
        f"The task's {method} must give (inputs, targets), not {form}. Either may be a tuple, a "
        "dict or a dataclass, and targets None."
        if method
        else f"In this task a sample must be (inputs, target), not {form}. Or define collate(), "
        "to make a batch's (inputs, targets)."
    )


def has_rows(data: Any, rows: int, sample_lists: Collection[Any] = ()) -> bool:
    """Tell whether every leaf has one row for each sample, so that it can be cut between them."""
    found = leaves(data, is_one_of(sample_lists))
    return all(isinstance(leaf, str | None) or row_count(leaf) == rows for leaf in found)


def take(data: Any, rows: slice | int, sample_lists: Collection[Any] = ()) -> Any:
    """Cut some samples, or one, out of data that `has_rows`."""

    def cut(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            chosen: Any = unpack_sequence(leaf)[rows]
            is_sorted = leaf.sorted_indices is None
            return chosen if isinstance(rows, int) else pack_sequence(chosen, is_sorted)
        if _is_graph_batch(leaf) and isinstance(rows, slice):
            followed = [key[:-6] for key in leaf.keys() if key.endswith("_batch")]  # noqa: SIM118
            return type(leaf).from_data_list(leaf[rows], follow_batch=followed)
        return leaf if isinstance(leaf, str | None) else leaf[rows]

    return map_leaves(cut, data, is_one_of(sample_lists))


def _is_graph_batch(leaf: Any) -> bool:
    """Recognise a PyG `Batch` that can be taken apart, as it got no attributes afterwards."""
    slices = getattr(leaf, "_slice_dict", None)
    if not slices or not hasattr(leaf, "from_data_list"):
        return False
    own = (key for key in leaf.keys() if key.rpartition("_")[2] not in ("batch", "ptr"))  # noqa: SIM118
    return all(key in slices or key == "num_nodes" for key in own)


def concatenate(pieces: list[Any]) -> Any:
    """Join pieces whose leaves are tensors with rows, lists of texts, or None."""
    if len(pieces) == 1:
        return pieces[0]
    joined = map(_join, zip(*map(leaves, pieces), strict=True))
    return map_leaves(lambda _: next(joined), pieces[0])


def _join(parts: tuple[Any, ...]) -> Any:
    if isinstance(parts[0], Tensor) and parts[0].dim():
        return torch.cat(parts)
    if _is_column(parts[0]):
        return [*itertools.chain(*parts)]
    if isinstance(parts[0], str | None):
        return parts[0]
    raise TypeError(f"Outputs that were computed in pieces cannot be joined: {parts[0]!r:.200}")
