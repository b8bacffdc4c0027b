"""Message passing. Each layer is called with the node features and an `Adjacency`."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from engine import InputError
from tasks.graph.adjacency import Adjacency, from_edges

log = logging.getLogger(__name__)

CHUNK_MESSAGES = 2**25  # numbers in a PyG layer's messages at a time, in evaluation


class Gcn(nn.Module):
    """PyG's GCNConv, with its parameter names: D^-1/2 (A + I) D^-1/2 x W + b."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin = nn.Linear(inputs, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))
        nn.init.xavier_uniform_(self.lin.weight)

    def forward(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        ones = self.bias.new_ones(len(x), 1)
        if adjacency.loop_weights is None:
            loops, degrees = None, adjacency.incoming.degrees().to(ones)[:, None] + 1
        else:  # a self-loop keeps its own weight, and the other nodes get one of weight 1
            loops = adjacency.loop_weights.where(adjacency.loops, 1).to(ones)[:, None]
            degrees = adjacency.neighbour_sum(ones) + loops
        scale = degrees.rsqrt().nan_to_num(posinf=0)

        def propagate(x: Tensor) -> Tensor:
            x = x * scale
            return (adjacency.neighbour_sum(x) + (x if loops is None else x * loops)) * scale

        return _on_narrower_side(propagate, self.lin, x) + self.bias


class Sage(nn.Module):
    """PyG's SAGEConv, with its parameter names: mean(neighbours) W_l + b + x W_r.

    Edge weights scale the neighbours before the mean, as in PyG's GraphConv(aggr="mean").
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.lin_l = nn.Linear(inputs, outputs)
        self.lin_r = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        weight, bias = self.lin_l.weight, self.lin_l.bias
        loops = adjacency.loops.to(x.device, weight.dtype)[:, None]
        degrees = (adjacency.incoming.degrees().to(x.device)[:, None] + loops).clamp(min=1)
        if adjacency.loop_weights is not None:
            loops = adjacency.loop_weights.to(loops)[:, None]

        def mean(x: Tensor) -> Tensor:
            x = x.to(weight.dtype)  # a sum of hundreds can overflow half precision
            return torch.addcmul(adjacency.neighbour_sum(x), x, loops) / degrees

        out: Tensor = _on_narrower_side(mean, self.lin_l, x) + bias + self.lin_r(x)
        return out


def _on_narrower_side(aggregate: Callable[[Tensor], Tensor], lin: nn.Linear, x: Tensor) -> Tensor:
    """Aggregating and the weights commute, and the cost of an edge is its message's width."""
    weigh = partial(nn.functional.linear, weight=lin.weight)
    return weigh(aggregate(x)) if lin.in_features <= lin.out_features else aggregate(weigh(x))


class PygLayer(nn.Module):
    """Any PyG layer that is called as `conv(x, edge_index)`. Leave its `cached` off.

    Edge weights go to its `edge_weight`, or to its `edge_attr` if it was made with `edge_dim=1`.
    """

    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, adjacency: Adjacency) -> Tensor:
        if not torch.is_grad_enabled():
            width = max(x.shape[1], getattr(self.conv, "out_channels", 1))
            edges = CHUNK_MESSAGES // (width * getattr(self.conv, "heads", 1))
            is_large = adjacency.chunk_nodes or len(adjacency.incoming.nodes) > edges
            if is_large and self._is_local(x, adjacency.loop_weights is not None):
                return self._in_chunks(x, adjacency, edges)
        return self._call(x, *adjacency.for_pyg())

    def _call(self, x: Tensor, edge_index: Tensor, weights: Tensor | None) -> Tensor:
        if weights is None:
            given = {}
        elif "edge_weight" in inspect.signature(self.conv.forward).parameters:
            given = {"edge_weight": weights.to(x.device)}
        elif getattr(self.conv, "edge_dim", None) == 1:
            given = {"edge_attr": weights.to(x.device)[:, None]}
        else:
            raise InputError(
                f"{type(self.conv).__name__} would ignore the edge weights. Give it edge_dim=1 in "
                "make_layer if it takes that, or leave out data.weight."
            )
        out: Tensor = self.conv(x, edge_index.to(x.device), **given)
        return out

    def _in_chunks(self, x: Tensor, adjacency: Adjacency, edges: int) -> Tensor:
        outputs = []
        for first, chunk in adjacency.incoming.chunks(edges, adjacency.chunk_nodes):
            edge_index, weights = adjacency.for_pyg(first, chunk)
            targets = torch.arange(first, first + len(chunk.starts) - 1, device=x.device)
            ends = torch.cat([targets, edge_index.flatten().to(x.device)])
            used, renumbered = ends.unique(return_inverse=True)
            out = self._call(x[used], renumbered[len(targets) :].view(2, -1), weights)
            outputs.append(out[renumbered[: len(targets)]])
        return torch.cat(outputs)

    def _is_local(self, x: Tensor, weighted: bool) -> bool:
        """Whether a node's output needs only the edges into it. GCNConv's needs others' degrees."""
        rng = np.random.default_rng(0)
        edges = np.unique(rng.integers(12, size=(2, 40), dtype=np.int32), axis=1)
        weights = np.linspace(0.5, 2, edges.shape[1], dtype=np.float32) if weighted else None
        small = from_edges(edges, 12, True, weights)
        x = torch.from_numpy(rng.normal(size=(12, x.shape[1]))).to(x)
        with contextlib.suppress(RuntimeError, IndexError, ValueError):
            whole = self._call(x, *small.for_pyg())
            if torch.allclose(self._in_chunks(x, small, edges=5), whole, rtol=1e-4, atol=1e-5):
                return True
        log.warning(
            f"Chunks would change {type(self.conv).__name__}'s result, so it takes all edges."
        )
        return False
