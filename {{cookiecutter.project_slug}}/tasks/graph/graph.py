"""A graph with its labels and splits, and its form in the cache."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from tasks._files.cache import digest
from tasks.graph.adjacency import Adjacency, Csr

SPLITS = ("train", "val", "test")
NO_SPLIT = -1


@dataclass
class Graph:
    x: Tensor  # [nodes, features]
    labels: Tensor  # [nodes] of class numbers, or [nodes, labels] of 0 and 1; -1 where unknown
    split: Tensor  # [nodes], a position in SPLITS or NO_SPLIT
    adjacency: Adjacency
    names: list[str]  # of the classes or the labels
    ids: list[str] | None = None  # the user's names for the nodes; None numbers them
    encoding: list[dict[str, Any]] = field(default_factory=list)  # how columns became features
    digest: str = ""
    summary: str = ""  # how the files were read, for the log of each run
    notes: list[str] = field(default_factory=list)  # warnings, likewise

    def nodes(self, split: str) -> Tensor:
        return (self.split == SPLITS.index(split)).nonzero().flatten()

    def to_cache(self) -> dict[str, Any]:
        incoming, outgoing, loops, _, loop_weights = self.adjacency
        flat = {**vars(self), "loops": loops, "loop_weights": loop_weights, **incoming._asdict()}
        del flat["adjacency"]
        if outgoing:
            flat |= {f"out_{name}": value for name, value in outgoing._asdict().items()}
        # Half precision, since another machine may round a feature's last bit the other way.
        exact = [self.x.to(torch.float16), self.labels, self.split, loops, *incoming]
        exact = [each for each in (*exact, loop_weights) if each is not None]
        return flat | {"digest": digest(*exact, self.names, self.ids)}

    @classmethod
    def from_cache(cls, flat: dict[str, Any]) -> Self:
        incoming = Csr(*(flat[name] for name in Csr._fields))
        is_directed = "out_nodes" in flat
        outgoing = Csr(*(flat[f"out_{name}"] for name in Csr._fields)) if is_directed else None
        adjacency = Adjacency(incoming, outgoing, flat["loops"], loop_weights=flat["loop_weights"])
        own = {name: flat[name] for name in cls.__dataclass_fields__ if name in flat}
        return cls(adjacency=adjacency, **own)


def split_codes(nodes: int, *members: Any) -> Tensor:
    """From the numbers, or the mask, of each split's nodes."""
    codes = torch.full((nodes,), NO_SPLIT, dtype=torch.int8)
    for code, each in enumerate(members):
        codes[torch.as_tensor(each)] = code
    return codes
