"""A model's repeated blocks, which activation checkpointing recomputes and FSDP shards."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from engine.errors import InputError, listed

_WITHOUT_FORWARD = nn.ModuleList | nn.ModuleDict


def find(model: nn.Module, patterns: Sequence[str], key: str) -> list[nn.Module]:
    """Return the outermost modules that the patterns of a config key name, or else the blocks."""
    if not patterns:
        found = list(_repeated(model, in_lists=True)) or list(_repeated(model, in_lists=False))
        return list(dict.fromkeys([each for each in found if list(each.children())] or found))
    names = [name for name, _ in model.named_modules() if name]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            known = listed(sorted(names, key=lambda name: name.count(".")))
            raise InputError(f"{key}: {pattern!r} matches no module. The model has {known}.")
    return list(dict.fromkeys(_matching(model, patterns, "")))


def _repeated(parent: nn.Module, in_lists: bool) -> Iterator[nn.Module]:
    """Yield the outermost modules with weights that have a sibling of their own class."""
    children = [each for each in parent.children() if list(each.parameters())]
    counts = Counter(map(type, children))
    is_list = isinstance(parent, nn.Sequential | _WITHOUT_FORWARD)
    for child in children:
        counts_here = is_list if in_lists else list(child.children())
        if counts_here and counts[type(child)] > 1 and not isinstance(child, _WITHOUT_FORWARD):
            yield child
        else:
            yield from _repeated(child, in_lists)


def _matching(parent: nn.Module, patterns: Sequence[str], prefix: str) -> Iterator[nn.Module]:
    for name, child in parent.named_children():
        if not any(fnmatchcase(prefix + name, pattern) for pattern in patterns):
            yield from _matching(child, patterns, f"{prefix}{name}.")
        elif isinstance(child, _WITHOUT_FORWARD):
            yield from _matching(child, ["*"], "")
        else:
            yield child
