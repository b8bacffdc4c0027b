"""Classifying whole graphs with a GIN (Xu et al. 2019), in folds. It needs torch_geometric.

Result: a test accuracy of 72% to 94% over ten folds of MUTAG (Debnath et al. 1991), and of 80.8% in
the mean. The paper has a mean of 89.4%, and picks the epoch on the folds that it scores.

It shows PyG's batches, and cross-validation as a sweep. results.csv has each fold's test accuracy.

    python sweep.py -c recipes/graph_classification.yaml data.path=MUTAG "data.fold=range(10)"
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch_geometric.data import Batch, InMemoryDataset
from torch_geometric.data import Data as Graph
from torch_geometric.io import read_tu_data
from torch_geometric.nn import MLP, GINConv, global_add_pool
from torch_geometric.utils import erdos_renyi_graph

from engine import InputError, Section, SupervisedTask
from tasks._files.config import FilesConfig, Rules
from tasks._files.splits import first_copies, seed_of

log = logging.getLogger(__name__)


class Data(Rules):
    path: Path | None = None
    """A TU data set's folder, with NAME_A.txt in it or in its raw/; null makes up graphs."""
    folds: int = Field(default=10, ge=3)
    fold: NonNegativeInt = 0
    """This fold is the test set, and the next one the validation set."""


class Model(Section):
    layers: PositiveInt = 4
    width: PositiveInt = 32
    dropout: float = Field(default=0.5, ge=0, lt=1)


class GraphsConfig(FilesConfig):
    data: Data = Data()
    model: Model = Model()


class Gin(nn.Module):
    def __init__(self, features: int, classes: int, size: Model) -> None:
        super().__init__()
        widths = [features] + [size.width] * size.layers
        self.layers = nn.ModuleList(
            GINConv(MLP([inputs, size.width, size.width], plain_last=False))
            for inputs in widths[:-1]
        )
        self.head = nn.Sequential(nn.Dropout(size.dropout), nn.Linear(sum(widths), classes))

    def forward(self, graphs: Any) -> Any:
        states = [graphs.x]
        for layer in self.layers:
            states.append(layer(states[-1], graphs.edge_index))
        return self.head(global_add_pool(torch.cat(states, dim=1), graphs.batch))


def read_graphs(path: Path) -> list[Any]:
    if not (edges := [*path.glob("*_A.txt"), *path.glob("raw/*_A.txt")]):
        raise InputError(f"data.path: there is no NAME_A.txt in {path} or in its raw/.")
    name, stored = edges[0].name.removesuffix("_A.txt"), InMemoryDataset()
    stored.data, stored.slices, _ = read_tu_data(str(edges[0].parent), name)
    return list(stored)


def made_up_graphs() -> list[Any]:
    """Return random graphs of 12 nodes, whose class is whether they are sparse or dense."""
    log.info("data.path is not set, so the graphs are made up.")
    return [
        Graph(torch.ones(12, 1), erdos_renyi_graph(12, 0.2 + 0.2 * label), y=torch.tensor([label]))
        for label in [0, 1] * 100
    ]


def shape_of(graph: Any) -> int:
    """Return a hash that copies share however their nodes are numbered (Weisfeiler and Leman)."""
    colours, edges = [hash(tuple(row)) for row in graph.x.tolist()], graph.edge_index.T.tolist()
    for _ in range(4):
        around: list[list[int]] = [[] for _ in colours]
        for source, target in edges:
            around[target].append(colours[source])
        colours = [hash((own, *sorted(near))) for own, near in zip(colours, around, strict=True)]
    return hash(tuple(sorted(colours)))


class GraphClassification(SupervisedTask):
    config: GraphsConfig
    splittable = True  # Only BatchNorm joins a batch's samples, and the engine sees to that.

    def load_data(self) -> dict[str, Any]:
        data = self.config.data
        if data.fold >= data.folds:
            raise InputError(f"data.fold must be below data.folds, {data.folds}.")
        graphs = read_graphs(data.path) if data.path else made_up_graphs()
        for graph in graphs:  # where nodes have no features, only the structure tells
            graph.x = torch.ones(graph.num_nodes, 1) if graph.x is None else graph.x
        labels = torch.cat([graph.y for graph in graphs])
        self.info |= {"features": graphs[0].x.shape[1], "classes": int(labels.max()) + 1}

        # Shuffle, sort by class, and deal out in turn, so that the folds have equal classes.
        generator = torch.Generator().manual_seed(seed_of(self.config, data.rules))
        order = torch.randperm(len(graphs), generator=generator)
        splits: dict[str, list[Any]] = {"train": [], "val": [], "test": []}
        order = order[labels[order].argsort(stable=True)]
        turns = first_copies(shape_of(graphs[index]) for index in order.tolist())
        if data.rules == 1 or len(set(turns)) < 3 * data.folds:  # Few shapes repeat by nature.
            turns = np.arange(len(graphs))
        turns = np.unique(turns, return_inverse=True)[1]  # A copy goes where the first one went.
        for turn, index in zip(turns.tolist(), order.tolist(), strict=True):
            split = {0: "test", 1: "val"}.get((turn - data.fold) % data.folds, "train")
            splits[split].append(graphs[index])
        return splits

    def collate(self, samples: list[Any]) -> tuple[Any, Tensor]:
        batch = Batch.from_data_list(samples)
        return batch, batch.y

    def build_model(self) -> nn.Module:
        return Gin(self.info["features"], self.info["classes"], self.config.model)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, targets)

    def measure(self, outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"accuracy": outputs.argmax(1) == targets}
