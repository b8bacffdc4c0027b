"""example.pt: the form of a few batches' inputs, with which export.py does without the data.

It holds shapes and types, and no value, since people share run folders.
"""

import contextlib
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from engine.task import nested
from engine.training.checkpoints import checkpoint
from engine.training.data.datasets import Datasets

FILE = "example.pt"
SIZES = (5, 2, 1)
MAX_SAMPLE_BYTES = 8 * 2**20

Examples = dict[int, Any]  # the inputs of a batch, for each of the SIZES


def read_examples(datasets: Datasets, sizes: Sequence[int] = SIZES) -> Examples:
    """Make the batches from the first samples, of the validation set if that has several."""
    has_val = "val" in datasets.streams or len(datasets.splits.get("val", ())) > 1
    if has_val or not datasets.source:
        batches = (datasets.head("val" if has_val else "train", size) for size in sizes)
        return {batch.size: batch.inputs for batch in batches if batch}
    pair = datasets.source.example()
    if not nested.has_rows(pair, 2):
        return {2: pair}
    return {size: nested.take(nested.concatenate([pair] * size), slice(size)) for size in sizes}


def to_store(datasets: Datasets) -> Examples:
    """Return the content of example.pt, or nothing if the inputs are large or not just tensors."""
    with contextlib.suppress(Exception):  # a run must not fail for the sake of an export
        one = nested.leaves(read_examples(datasets, [1]))  # it can be most of a large graph
        if sum(leaf.nbytes for leaf in one if leaf is not None) <= MAX_SAMPLE_BYTES:
            return {size: _encoded(inputs) for size, inputs in read_examples(datasets).items()}
    return {}


def load(run_dir: Path) -> Examples:
    """Make batches of the form in example.pt. It gives nothing if that or its classes are gone."""
    if (run_dir / FILE).exists():
        batches = checkpoint.load(run_dir / FILE)["batches"]
        with contextlib.suppress(KeyError, AttributeError, TypeError):
            return {size: _decoded(stored) for size, stored in batches.items()}
    return {}


def _encoded(data: Any) -> Any:
    """Turn each container into its class's name and its items, which plain torch.load opens."""
    if data is None:
        return None
    if isinstance(data, Tensor) and not data.is_nested and data.layout == torch.strided:
        return [data.dtype, *data.shape]
    if (items := nested.items_of(data)) is None or not all(type(k) in (str, int) for k in items):
        raise TypeError(type(data))
    kind = dict if type(data).__module__ == "collections" else type(data)
    return kind.__module__, kind.__qualname__, {key: _encoded(items[key]) for key in items}


def _made_up(dtype: torch.dtype, shape: list[int]) -> Tensor:
    fixed = torch.Generator().manual_seed(0)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.rand(shape, generator=fixed).to(dtype)
    if dtype == torch.uint8:
        return torch.randint(256, shape, generator=fixed, dtype=dtype)
    return torch.ones(shape, dtype=dtype)  # One is a valid token, length and mask.


def shapes_suffice(examples: Examples) -> bool:
    """Tell whether made-up values do as well as real ones. Tokens and masks steer the code."""
    return all(t.is_floating_point() or t.dtype == torch.uint8 for t in nested.tensors(examples))


def _decoded(stored: Any) -> Any:
    """Rebuild containers only, and only of modules that the task has imported itself."""
    if isinstance(stored, list):
        return _made_up(stored[0], stored[1:])
    if not isinstance(stored, tuple):
        return stored
    module, name, encoded = stored
    kind: Any = functools.reduce(getattr, name.split("."), sys.modules[module])
    items = {key: _decoded(item) for key, item in encoded.items()}
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(items.values())
    if issubclass(kind, Mapping):
        return kind(items)
    if kind is SimpleNamespace:
        return kind(**items)
    if not hasattr(kind, "__dataclass_fields__"):
        raise TypeError(kind)
    data = object.__new__(kind)  # its __post_init__ has run already
    for field, item in items.items():
        object.__setattr__(data, field, item)
    return data
