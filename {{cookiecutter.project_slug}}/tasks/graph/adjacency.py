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
    """Node i's neighbours are `nodes[starts[i] : starts[i + 1]]`. No values: all edges weigh 1."""

    starts: Tensor  # int64
    nodes: Tensor  # int32

    def degrees(self) -> Tensor:
        return self.starts.diff()

    def chunks(self, edges: int, rows: int | None) -> Iterator[tuple[int, "Csr"]]:
        """Runs of rows, each with its first row's number: `rows` of them, or about `edges`."""
        count = len(self.starts) - 1
        marks = torch.arange(0, len(self.nodes) + 1, edges, device=self.starts.device)
        cuts = range(0, count, rows) if rows else torch.searchsorted(self.starts, marks).tolist()
        for first, end in itertools.pairwise(sorted({*cuts, count})):
            starts = self.starts[first : end + 1]
            yield first, Csr(starts - starts[0], self.nodes[starts[0] : starts[-1]])

    def sum(self, x: Tensor) -> Tensor:
        """The product with x. embedding_bag computes just that, and needs no matrix of values."""
        starts, nodes = self.starts.to(x.device, torch.int32), self.nodes.to(x.device)
        return nn.functional.embedding_bag(nodes, x, starts, mode="sum", include_last_offset=True)


class Adjacency(NamedTuple):
    """Without duplicate edges. Self-loops stand apart, since each kind of layer has its own use."""

    incoming: Csr
    outgoing: Csr | None  # None when it is the same
    loops: Tensor  # bool, for each node
    chunk_nodes: int | None = None  # in evaluation; None decides by the number of edges

    def neighbour_sum(self, x: Tensor) -> Tensor:
        """For each node, the sum of x over the other nodes that have an edge to it."""
        if torch.is_grad_enabled():
            summed: Tensor = _NeighbourSum.apply(x, self.incoming, self.outgoing or self.incoming)
            return summed
        # The edges stay on the CPU, mapped from their file, and visit x's device in chunks.
        chunks = self.incoming.chunks(CHUNK_EDGES, self.chunk_nodes)
        return torch.cat([chunk.sum(x) for _, chunk in chunks])

    def edge_index(self, first: int = 0, chunk: Csr | None = None) -> Tensor:
        """PyG's form of the edges, self-loops too: all, or those into a chunk's nodes."""
        rows = chunk or self.incoming
        targets = torch.repeat_interleave(rows.degrees(), output_size=len(rows.nodes)) + first
        looped = self.loops[first : first + len(rows.starts) - 1].nonzero().T + first
        edges = torch.cat([torch.stack([rows.nodes.long(), targets]), looped.expand(2, -1)], dim=1)
        # Some of PyG's aggregations need them in the order of their targets.
        return edges[:, edges[1].argsort(stable=True)] if looped.numel() else edges

    def within(self, parts: Sequence[NDArray[np.int64]]) -> "Adjacency":
        """The edges inside each part, between the parts' nodes numbered one part after another."""
        outgoing = self.outgoing and _within(self.outgoing, parts)
        loops = self.loops[torch.from_numpy(np.concatenate(parts))]
        return Adjacency(_within(self.incoming, parts), outgoing, loops, self.chunk_nodes)


def from_edges(edges: NDArray[np.int32], nodes: int, directed: bool) -> Adjacency:
    """`edges` is [2, edges]: the sources, then the targets."""
    from scipy import sparse

    loops = np.zeros(nodes, bool)
    is_loop = edges[0] == edges[1]
    loops[edges[0, is_loop]] = True
    matrix = sparse.csr_array((~is_loop, (edges[1], edges[0])), shape=(nodes, nodes))
    matrix.eliminate_zeros()
    both = [matrix, matrix.T.tocsr()] if directed else [matrix + matrix.T]
    incoming, *outgoing = (
        Csr(torch.from_numpy(m.indptr).long(), torch.from_numpy(m.indices).int()) for m in both
    )
    return Adjacency(incoming, outgoing[0] if directed else None, torch.from_numpy(loops))


def _within(csr: Csr, parts: Sequence[NDArray[np.int64]]) -> Csr:
    """It reads a part's own rows only, so an epoch's parts cost one pass over the edges."""
    starts, nodes = csr.starts.numpy(), csr.nodes.numpy()
    kept_ends, kept_nodes, edges_before, nodes_before = [np.zeros(1, np.int64)], [], 0, 0
    for part in parts:
        renumbered = np.full(len(starts) - 1, -1, np.int32)
        renumbered[part] = nodes_before + np.arange(len(part))
        firsts, ends = starts[part], starts[part + 1]
        rows = [nodes[a:b] for a, b in zip(firsts.tolist(), ends.tolist(), strict=True)]
        found = torch.from_numpy(renumbered).index_select(0, torch.from_numpy(np.concatenate(rows)))
        kept = np.flatnonzero(found.numpy() >= 0)
        kept_ends.append(edges_before + np.searchsorted(kept, np.cumsum(ends - firsts)))
        kept_nodes.append(found.numpy()[kept])
        edges_before, nodes_before = edges_before + len(kept), nodes_before + len(part)
    return Csr(*(torch.from_numpy(np.concatenate(each)) for each in (kept_ends, kept_nodes)))


class _NeighbourSum(torch.autograd.Function):
    """The gradient is the same sum along the reversed edges, so nothing is kept for each edge."""

    @staticmethod
    def forward(context: Any, x: Tensor, incoming: Csr, outgoing: Csr) -> Tensor:
        context.outgoing = outgoing
        return incoming.sum(x.detach())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.outgoing.sum(gradient.contiguous()), None, None
