"""The network: a stack of layers of one kind."""

import itertools

import torch
from torch import Tensor, nn

from tasks.graph.adjacency import Adjacency
from tasks.graph.config import Model
from tasks.graph.layers import Gcn, PygLayer, Sage


def make_layer(name: str, inputs: int, outputs: int, weighted: bool = False) -> nn.Module:
    """To use another PyG layer, add a case like gat's, and its name to `Model` in config.py."""
    match name:
        case "gcn":
            return Gcn(inputs, outputs)
        case "sage":
            return Sage(inputs, outputs)
        case "gat":
            from torch_geometric.nn import GATConv  # PyG takes seconds to import

            edge_dim = 1 if weighted else None
            return PygLayer(GATConv(inputs, outputs, heads=4, concat=False, edge_dim=edge_dim))
    raise NotImplementedError(f"make_layer has no case for {name}")


class GraphNet(nn.Module):
    def __init__(self, config: Model, features: int, outputs: int, weighted: bool = False) -> None:
        super().__init__()
        self.dropout, self.input_dropout = config.dropout, config.input_dropout
        widths = [features, *[config.hidden] * (config.layers - 1), outputs]
        self.layers = nn.ModuleList(
            make_layer(config.name, *pair, weighted) for pair in itertools.pairwise(widths)
        )
        norm = nn.BatchNorm1d if config.batch_norm else nn.Identity
        self.norms = nn.ModuleList(norm(width) for width in widths[1:-1])
        # The first and the last layer change the width, so what skips them is projected.
        self.skips = nn.ModuleList(
            nn.Identity() if 0 < index < config.layers - 1 else nn.Linear(*pair, bias=False)
            for index, pair in enumerate(itertools.pairwise(widths))
            if config.residual
        )

    def forward(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        if self.training and self.input_dropout:
            # Word counts are mostly zeros, and drawing for those would be most of the step.
            found = x.flatten().nonzero()[:, 0]
            kept = nn.functional.dropout(x.flatten()[found], self.input_dropout)
            x = x.new_zeros(x.numel()).index_copy_(0, found, kept).view_as(x)
        for index, layer in enumerate(self.layers):
            out = layer(x, adjacency)
            if index < len(self.norms):
                out = torch.relu(self.norms[index](out))
                out = nn.functional.dropout(out, self.dropout, self.training)
            x = out + self.skips[index](x) if self.skips else out
        return x
