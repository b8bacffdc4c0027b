"""A graph's edges in CSR form, and the one operation that the fast layers need of them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

CHUNK_EDGES = 2**23


class Csr(NamedTuple):
    """Node i's neighbours are `nodes[starts[i] : starts[i + 1]]`."""

    starts: Tensor  # int64
    nodes: Tensor  # int32
    weights: Tensor | None = None  # for each of `nodes`; None when all edges weigh 1

    def degrees(self) -> Tensor:
        return self.starts.diff()

    def chunks(self, edges: int, rows: int | None) -> Iterator[tuple[int, "Csr"]]:
        """Runs of rows, each with its first row's number: `rows` of them, or about `edges`."""
        count = len(self.starts) - 1
        marks = torch.arange(0, len(self.nodes) + 1, edges, device=self.starts.device)
        cuts = range(0, count, rows) if rows else torch.searchsorted(self.starts, marks).tolist()
        for first, end in itertools.pairwise(sorted({*cuts, count})):
            starts = self.starts[first : end + 1]
            own = slice(starts[0], starts[-1])
            weights = None if self.weights is None else self.weights[own]
            yield first, Csr(starts - starts[0], self.nodes[own], weights)

    def sum(self, x: Tensor) -> Tensor:
        """The product with x. embedding_bag computes just that, and needs no matrix of values."""
        starts, nodes = self.starts.to(x.device, torch.int32), self.nodes.to(x.device)
        weights = None if self.weights is None else self.weights.to(x)
        return nn.functional.embedding_bag(
            nodes, x, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
        )


class Adjacency(NamedTuple):
    """Without duplicate edges. Self-loops stand apart, since each kind of layer has its own use."""

    incoming: Csr
    outgoing: Csr | None  # None when it is the same
    loops: Tensor  # bool, for each node
    chunk_nodes: int | None = None  # in evaluation; None decides by the number of edges
    loop_weights: Tensor | None = None  # for each node, 0 without a loop; None when unweighted

    def neighbour_sum(self, x: Tensor) -> Tensor:
        """For each node, the weighted sum of x over the other nodes that have an edge to it."""
        if torch.is_grad_enabled():
            summed: Tensor = _NeighbourSum.apply(x, self.incoming, self.outgoing or self.incoming)
            return summed
        # Edges that are on the CPU, mapped from their file, visit x's device in chunks.
        chunks = self.incoming.chunks(CHUNK_EDGES, self.chunk_nodes)
        return torch.cat([chunk.sum(x) for _, chunk in chunks])

    def edge_index(self) -> Tensor:
        return self.for_pyg()[0]

    def for_pyg(self, first: int = 0, chunk: Csr | None = None) -> tuple[Tensor, Tensor | None]:
        """Return `edge_index` and `edge_weight`, with self-loops: all, or those into a chunk."""
        rows = chunk or self.incoming
        targets = torch.repeat_interleave(rows.degrees(), output_size=len(rows.nodes)) + first
        looped = self.loops[first : first + len(rows.starts) - 1].nonzero().T + first
        edges = torch.cat([torch.stack([rows.nodes.long(), targets]), looped.expand(2, -1)], dim=1)
        # Some of PyG's aggregations need them in the order of their targets.
        order = edges[1].argsort(stable=True) if looped.numel() else slice(None)
        if rows.weights is None or self.loop_weights is None:
            return edges[:, order], None
        return edges[:, order], torch.cat([rows.weights, self.loop_weights[looped[0]]])[order]

    def within(self, parts: Sequence[NDArray[np.int64]]) -> "Adjacency":
        """The edges inside each part, between the parts' nodes numbered one part after another."""
        outgoing = self.outgoing and _within(self.outgoing, parts)
        nodes = torch.from_numpy(np.concatenate(parts))
        loop_weights = None if self.loop_weights is None else self.loop_weights[nodes]
        incoming = _within(self.incoming, parts)
        return Adjacency(incoming, outgoing, self.loops[nodes], self.chunk_nodes, loop_weights)


def from_edges(
    edges: NDArray[np.int32], nodes: int, directed: bool, weights: NDArray[Any] | None = None
) -> Adjacency:
    """`edges` is [2, edges]: the sources, then the targets. With weights, none may be repeated."""
    from scipy import sparse

    loops, loop_weights = np.zeros(nodes, bool), None
    is_loop = edges[0] == edges[1]
    loops[edges[0, is_loop]] = True
    marks: NDArray[Any] = ~is_loop
    if weights is not None:
        marks = marks * np.arange(1, len(marks) + 1)  # the edges' numbers, as a weight may be 0
        loop_weights = torch.from_numpy(weights).new_zeros(nodes)
        loop_weights.numpy()[edges[0, is_loop]] = weights[is_loop]
    matrix = sparse.csr_array((marks, (edges[1], edges[0])), shape=(nodes, nodes))
    matrix.eliminate_zeros()

    def csr(matrix: Any) -> Csr:
        starts, ends = torch.from_numpy(matrix.indptr), torch.from_numpy(matrix.indices)
        own = None if weights is None else torch.from_numpy(weights[matrix.data - 1])
        return Csr(starts.long(), ends.int(), own)

    incoming = csr(matrix if directed else matrix + matrix.T)
    outgoing = csr(matrix.T.tocsr()) if directed else None
    return Adjacency(incoming, outgoing, torch.from_numpy(loops), loop_weights=loop_weights)


def _within(csr: Csr, parts: Sequence[NDArray[np.int64]]) -> Csr:
    """It reads a part's own rows only, so an epoch's parts cost one pass over the edges."""
    starts, nodes = csr.starts.numpy(), csr.nodes.numpy()
    kept_ends, kept_nodes, edges_before, nodes_before = [np.zeros(1, np.int64)], [], 0, 0
    kept_weights = []
    for part in parts:
        renumbered = np.full(len(starts) - 1, -1, np.int32)
        renumbered[part] = nodes_before + np.arange(len(part))
        firsts, ends = starts[part], starts[part + 1]
        rows = [nodes[a:b] for a, b in zip(firsts.tolist(), ends.tolist(), strict=True)]
        found = torch.from_numpy(renumbered).index_select(0, torch.from_numpy(np.concatenate(rows)))
        kept = np.flatnonzero(found.numpy() >= 0)
        row_ends = np.cumsum(ends - firsts)
        kept_ends.append(edges_before + np.searchsorted(kept, row_ends))
        kept_nodes.append(found.numpy()[kept])
        if csr.weights is not None:
            places = kept + (ends - row_ends)[np.searchsorted(row_ends, kept, side="right")]
            kept_weights.append(csr.weights.numpy()[places])
        edges_before, nodes_before = edges_before + len(kept), nodes_before + len(part)
    fields = filter(None, (kept_ends, kept_nodes, kept_weights))
    return Csr(*(torch.from_numpy(np.concatenate(each)) for each in fields))


class _NeighbourSum(torch.autograd.Function):
    """The gradient is the same sum along the reversed edges, so nothing is kept for each edge."""

    @staticmethod
    def forward(context: Any, x: Tensor, incoming: Csr, outgoing: Csr) -> Tensor:
        context.outgoing = outgoing
        return incoming.sum(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.outgoing.sum(gradient.contiguous()), None, None
