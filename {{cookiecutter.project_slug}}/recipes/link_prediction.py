"""Predicting missing edges with a VGAE (Kipf and Welling 2016). It needs torch_geometric.

Result: a test AUC of 0.898 to 0.918 on Cora (Sen et al. 2008) over five seeds, and of 0.907 in the
mean. The paper has a mean of 0.914.

It shows a graph that is part of the model, negative samples from `augment`, and an AUC.

    python train.py -c recipes/link_prediction.yaml data.path=Cora
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torch_geometric.data import Data as Graph
from torch_geometric.io import read_planetoid_data
from torch_geometric.nn import GCNConv
from torch_geometric.utils import stochastic_blockmodel_graph

from engine import Config, InputError, Section, Select, SupervisedTask

log = logging.getLogger(__name__)


class Data(Section):
    path: Path | None = None
    """A folder with Planetoid's files in it or in its raw/. They are pickles, so trust them.
    null makes up a graph of communities."""


class Model(Section):
    hidden: PositiveInt = 32
    latent: PositiveInt = 16


class LinkConfig(Config):
    data: Data = Data()
    model: Model = Model()
    select: Select = Select(metric="val/auc")


class Vgae(nn.Module):
    def __init__(self, features: Tensor, edges: Tensor, size: Model) -> None:
        super().__init__()
        # As buffers they move with the model. The checkpoint has them already, in `info`.
        self.features = nn.Buffer(features.to_dense(), persistent=False)
        self.edges = nn.Buffer(torch.cat([edges, edges.flip(1)]).T, persistent=False)
        self.first = GCNConv(features.shape[1], size.hidden)
        self.second = GCNConv(size.hidden, 2 * size.latent)

    def forward(self, pairs: Tensor) -> tuple[Tensor, Tensor]:
        """Return a logit for each pair of nodes, and the KL term."""
        hidden = self.first(self.features, self.edges).relu()
        mean, log_std = self.second(hidden, self.edges).chunk(2, dim=1)
        codes = mean + torch.randn_like(mean) * log_std.exp() if self.training else mean
        kl = (mean.square() + (2 * log_std).exp() - 2 * log_std - 1).sum(1).mean() / 2
        return nn.functional.embedding(pairs, codes).prod(-2).sum(-1), kl / len(mean)


def read_graph(path: Path) -> Any:
    if not (found := [*path.glob("ind.*.graph"), *path.glob("raw/ind.*.graph")]):
        raise InputError(f"data.path: there is no ind.NAME.graph in {path} or in its raw/.")
    return read_planetoid_data(str(found[0].parent), found[0].name.split(".")[1])


def made_up_graph() -> Any:
    """Return ten communities of 30 nodes, with few edges between them."""
    log.info("data.path is not set, so the graph is made up.")
    edges = stochastic_blockmodel_graph([30] * 10, 0.002 + 0.3 * torch.eye(10))
    return Graph(torch.eye(300), edges)


class LinkPrediction(SupervisedTask):
    config: LinkConfig
    splittable = True  # No sample's loss depends on the rest of its batch.

    def load_data(self) -> dict[str, Any]:
        """A sample is two pairs of nodes: an edge, and a pair that is none."""
        path = self.config.data.path
        graph = read_graph(path) if path else made_up_graph()
        edges = graph.edge_index.T[graph.edge_index[0] < graph.edge_index[1]]  # each once
        # Each seed draws another split, since the AUC varies more by split than by initialisation.
        edges = edges[torch.randperm(len(edges))]
        drawn = torch.randint(graph.num_nodes, (2 * len(edges), 2)).sort().values
        codes = torch.tensor([graph.num_nodes, 1])
        is_none = ~torch.isin(drawn @ codes, edges @ codes) & (drawn[:, 0] != drawn[:, 1])
        pairs = torch.stack([edges, drawn[is_none][: len(edges)]], dim=1)

        val, test, train = pairs.tensor_split([len(pairs) * 5 // 100, len(pairs) * 15 // 100])
        # The model sees the training edges only.
        self.info |= {"features": graph.x.to_sparse(), "edges": train[:, 0]}
        return {
            split: TensorDataset(each, torch.tensor([1.0, 0.0]).expand(len(each), 2))
            for split, each in {"train": train, "val": val, "test": test}.items()
        }

    def augment(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        others = torch.randint_like(inputs[:, 1], len(self.info["features"]))  # hardly ever edges
        return torch.stack([inputs[:, 0], others], dim=1), targets

    def build_model(self) -> nn.Module:
        return Vgae(self.info["features"], self.info["edges"], self.config.model)

    def loss(self, outputs: tuple[Tensor, Tensor], targets: Tensor) -> dict[str, Tensor]:
        logits, kl = outputs
        reconstruction = 2 * nn.functional.binary_cross_entropy_with_logits(logits, targets)
        return {"loss": reconstruction + kl, "reconstruction": reconstruction, "kl": kl}

    def measure(self, outputs: tuple[Tensor, Tensor], targets: Tensor) -> dict[str, Tensor]:
        return {"edge": outputs[0][:, 0], "other": outputs[0][:, 1]}

    def summarize(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        """The AUC is the chance that an edge scores above another pair, with ties as halves."""
        edges, others = values["edge"].contiguous(), values["other"].sort().values
        below = [torch.searchsorted(others, edges, right=right) for right in (False, True)]
        return {"auc": torch.stack(below).double().mean().item() / len(others)}
