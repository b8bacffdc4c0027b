"""Tensors inside tuples, lists and dicts, as batches and checkpoints hold them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """A list of strings is one leaf: that is how a batch holds a text for each sample."""
    if isinstance(data, dict):
        mapped = {key: map_leaves(function, value) for key, value in data.items()}
        return (
            mapped if type(data).__module__ in ("builtins", "collections") else type(data)(mapped)
        )
    if isinstance(data, list | tuple) and not (data and isinstance(data[0], str)):
        items = [map_leaves(function, item) for item in data]
        return data._make(items) if hasattr(data, "_make") else type(data)(items)
    return function(data)


def leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from leaves(item)
    else:
        yield data


def to_device(data: Any, device: torch.device) -> Any:
    # A copy towards the CPU must block, or the result is read before it has arrived.
    early = device.type == "cuda"
    return map_leaves(lambda x: x.to(device, non_blocking=early) if hasattr(x, "to") else x, data)


def has_rows(data: Any, rows: int) -> bool:
    """Whether it can be cut between samples."""
    return all(
        leaf.shape[:1] == (rows,) if isinstance(leaf, Tensor) else isinstance(leaf, str | None)
        for leaf in leaves(data)
    )


def take(data: Any, rows: slice | int) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf[rows], data)


def concatenate(pieces: list[Any]) -> Any:
    """The reverse of cutting with `take`."""
    if len(pieces) == 1:
        return pieces[0]
    found: list[list[Any]] = [[] for _ in pieces]
    for piece, own in zip(pieces, found, strict=True):
        map_leaves(own.append, piece)
    joined = map(_join, zip(*found, strict=True))
    return map_leaves(lambda _: next(joined), pieces[0])


def _join(parts: tuple[Any, ...]) -> Any:
    """Of one leaf: tensors, lists of texts, or None."""
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    return [*itertools.chain(*parts)] if parts[0] else parts[0]
