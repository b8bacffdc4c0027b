"""Random parts of a graph as the samples of a data set, and several of them as a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from tasks.graph.adjacency import Adjacency
from tasks.graph.graph import Graph

Part = NDArray[np.int64]  # node numbers


class Inputs(NamedTuple):
    x: Tensor
    adjacency: Adjacency
    rows: Tensor  # the nodes whose outputs are wanted


class Targets(NamedTuple):
    labels: Tensor
    expected: float  # the labels that so many parts hold on average


def deal(order: NDArray[np.int64], parts: int, index: int) -> Part:
    return np.sort(order[index::parts])


class Parts(Dataset[Part]):
    """The training nodes are dealt out evenly, so no step lacks labels or has far too few."""

    def __init__(self, graph: Graph, count: int, seed: int) -> None:
        self.graph, self.count, self.seed = graph, count, seed
        self.is_training = (graph.split == 0).numpy()
        self.labels = int((graph.labels[graph.nodes("train")] >= 0).sum())
        self.epoch = -1
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.is_training))
            first = self.is_training[order]
            self.epoch, self.order = epoch, np.concatenate([order[first], order[~first]])

    def __len__(self) -> int:
        """With more parts than training nodes, those without one are left out."""
        return min(self.count, int(self.is_training.sum()))

    def __getitem__(self, index: int) -> Part:
        return deal(self.order, self.count, index)

    def batch(self, parts: Sequence[Part]) -> tuple[Inputs, Targets]:
        graph, nodes = self.graph, np.concatenate(parts)
        x, adjacency = subgraph(graph, parts)
        rows = np.flatnonzero(self.is_training[nodes])
        labels = graph.labels[torch.from_numpy(nodes[rows])]
        expected = self.labels * len(parts) / len(self)
        return Inputs(x, adjacency, torch.from_numpy(rows)), Targets(labels, expected)


class WholeGraph:
    """Keeps the one batch of full-batch training on a GPU. Every step needs all of it there."""

    def __init__(self, parts: Parts, device: torch.device) -> None:
        self.on_cpu, self.device = parts.batch([parts[0]]), device
        self._upload()

    def _upload(self) -> None:
        self.inputs, self.targets = _moved(self.on_cpu, self.device)
        self.version = self.inputs.x._version  # torch's count of the writes to it

    def batch(self) -> tuple[Inputs, Targets]:
        if self.inputs.x._version != self.version:  # a layer has changed the features in place
            self._upload()
        return self.inputs, self.targets


def _moved(data: Any, device: torch.device) -> Any:
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(_moved(each, device) for each in data)
    return data.to(device) if isinstance(data, Tensor) else data


def subgraph(graph: Graph, parts: Sequence[Part]) -> tuple[Tensor, Adjacency]:
    """Side by side, with no edge between two parts: the same as on a rank each."""
    if len(parts[0]) == len(graph.x):
        return graph.x, graph.adjacency
    return graph.x[torch.from_numpy(np.concatenate(parts))], graph.adjacency.within(parts)
