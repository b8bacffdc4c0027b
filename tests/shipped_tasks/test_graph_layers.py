"""The sparse path and the partitions, against PyG."""

from functools import partial

import numpy as np
import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import coalesce, subgraph, to_undirected

from engine import InputError
from harness import config_of
from tasks.graph.adjacency import from_edges
from tasks.graph.config import Model
from tasks.graph.graph import Graph, split_codes
from tasks.graph.layers import Gcn, PygLayer, Sage
from tasks.graph.model import GraphNet
from tasks.graph.parts import Parts
from tasks.graph.task import GraphTask

NODES = 40


def example(directed):
    """Self-loops, repeated edges and five isolated nodes. PyG gets each edge once."""
    edges = np.random.default_rng(0).integers(5, NODES, size=(2, 150), dtype=np.int32)
    edges = np.concatenate([edges, edges[:, :9], [[7, 8, 8], [7, 8, 8]]], axis=1, dtype=np.int32)
    edge_index = (coalesce if directed else to_undirected)(torch.from_numpy(edges).long())
    return from_edges(edges, NODES, directed), edge_index


def weighted(directed):
    """Some weights are 0. So are all those of node 8, which has a self-loop."""
    edge_index = example(True)[1]
    edge_index = edge_index if directed else coalesce(edge_index.sort(dim=0).values)
    weights = np.random.default_rng(1).uniform(-0.3, 3, edge_index.shape[1]).clip(min=0)
    weights[(edge_index == 8).any(0)] = 0
    adjacency = from_edges(edge_index.int().numpy(), NODES, directed, weights)
    edges = edge_index, torch.from_numpy(weights)
    return adjacency, *(edges if directed else to_undirected(*edges, reduce="max"))


def pairs(edge_index):
    return sorted(edge_index.T.tolist())


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("sizes", [(3, 8), (8, 3)])
@pytest.mark.parametrize("ours, theirs", [(Gcn, pyg.GCNConv), (Sage, pyg.SAGEConv)])
def test_fast_layers_equal_pygs_in_outputs_and_gradients(ours, theirs, sizes, directed):
    torch.manual_seed(0)
    adjacency, edge_index = example(directed)
    ours, theirs = ours(*sizes).double(), theirs(*sizes).double()
    theirs.load_state_dict({k: v.normal_() for k, v in ours.state_dict().items()})
    x = torch.randn(NODES, sizes[0], dtype=torch.float64, requires_grad=True)
    upstream, found = torch.randn(NODES, sizes[1], dtype=torch.float64), []
    for layer, edges in ((ours, adjacency), (theirs, edge_index)):
        out, named = layer(x, edges), {"x": x, **dict(layer.named_parameters())}
        gradients = torch.autograd.grad(out, list(named.values()), upstream)
        found.append({"out": out, **dict(zip(named, gradients, strict=True))})
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)
    with torch.no_grad():
        for chunk in (None, 1, 7):
            torch.testing.assert_close(ours(x, adjacency._replace(chunk_nodes=chunk)), out)


@pytest.mark.parametrize("directed", [True, False])
@pytest.mark.parametrize("sizes", [(3, 8), (8, 3)])
@pytest.mark.parametrize(
    "ours, theirs", [(Gcn, pyg.GCNConv), (Sage, partial(pyg.GraphConv, aggr="mean"))]
)
def test_weighted_layers_equal_pygs_in_outputs_and_gradients(ours, theirs, sizes, directed):
    torch.manual_seed(0)
    adjacency, *edges = weighted(directed)
    ours, theirs = ours(*sizes).double(), theirs(*sizes).double()
    with torch.no_grad():
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.copy_(mine.normal_())
    x = torch.randn(NODES, sizes[0], dtype=torch.float64, requires_grad=True)
    upstream, found = torch.randn(NODES, sizes[1], dtype=torch.float64), []
    for layer, given in ((ours, [adjacency]), (theirs, edges)):
        out = layer(x, *given)
        found.append([out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream)])
    torch.testing.assert_close(*found, rtol=1e-12, atol=1e-12)
    with torch.no_grad():
        for chunk in (None, 1, 7):
            torch.testing.assert_close(ours(x, adjacency._replace(chunk_nodes=chunk)), out)


@pytest.mark.parametrize("conv", [partial(pyg.GATConv, edge_dim=1), pyg.GraphConv, pyg.GCNConv])
def test_a_pyg_layer_gets_the_weights_whole_and_in_chunks(conv):
    torch.manual_seed(0)
    (adjacency, *edges), x = weighted(True), torch.randn(NODES, 5, dtype=torch.float64)
    layer = PygLayer(conv(5, 4)).double()
    expected = layer.conv(x, *edges)
    assert not torch.allclose(expected, layer.conv(x, edges[0]))
    torch.testing.assert_close(layer(x, adjacency), expected)
    with torch.no_grad():
        torch.testing.assert_close(layer(x, adjacency._replace(chunk_nodes=7)), expected)


def test_a_pyg_layer_that_would_ignore_the_weights_is_refused():
    with pytest.raises(InputError, match="SAGEConv would ignore the edge weights"):
        PygLayer(pyg.SAGEConv(5, 4))(torch.randn(NODES, 5), weighted(True)[0])


@pytest.mark.parametrize("directed", [True, False])
def test_parts_keep_the_weights_of_their_edges(directed):
    def dense(edge_index, weights):
        return torch.zeros(NODES, NODES).double().index_put_(tuple(edge_index), weights)

    adjacency, *edges = weighted(directed)
    parts = [np.arange(first, NODES, 3) for first in (2, 0, 1)]
    expected = torch.block_diag(*(dense(*edges)[part][:, part] for part in parts))
    within = adjacency.within(parts)
    assert dense(*within.for_pyg()).equal(expected)
    if directed:
        assert dense(*within._replace(incoming=within.outgoing).for_pyg()).equal(expected.T)


def test_residual_connections_add_each_layers_input_to_its_output():
    torch.manual_seed(0)
    (adjacency, _), x = example(False), torch.randn(NODES, 5)
    net = GraphNet(Model(hidden=8, layers=3, dropout=0, residual=True), 5, 2)
    first, second, last = (partial(layer, adjacency=adjacency) for layer in net.layers)
    hidden = first(x).relu() + x @ net.skips[0].weight.T
    hidden = second(hidden).relu() + hidden
    torch.testing.assert_close(net(x, adjacency), last(hidden) + hidden @ net.skips[2].weight.T)


@pytest.mark.parametrize("layer", [Gcn, Sage])
def test_fast_layers_train_in_mixed_precision_and_without_any_edge(layer):
    torch.manual_seed(0)
    layer, x = layer(8, 3), torch.randn(NODES, 8)
    none = np.empty((2, 0), np.int32), NODES, False
    empty = [from_edges(*none), from_edges(*none, np.empty(0, np.float32))]
    for adjacency in (example(False)[0], weighted(False)[0], *empty):
        with torch.autocast("cpu", torch.bfloat16):
            out = layer(x, adjacency)
        out.sum().backward()
        with torch.no_grad():
            torch.testing.assert_close(out.float(), layer(x, adjacency), atol=0.05, rtol=0.05)


@pytest.mark.parametrize(
    "conv, is_local",
    [(pyg.GATConv, True), (pyg.GraphConv, True), (pyg.TransformerConv, True)]
    + [(partial(pyg.SAGEConv, aggr="max"), True)]
    + [(pyg.GCNConv, False), (pyg.TAGConv, False)],
)
def test_any_pyg_layer_drops_in_and_chunks_never_change_its_result(conv, is_local, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("tasks.graph.layers.CHUNK_MESSAGES", 100)
    (adjacency, edge_index), x = example(directed=True), torch.randn(NODES, 5)
    layer, sizes = PygLayer(conv(5, 4)), []
    expected = layer.conv(x, edge_index)
    layer.conv.register_forward_pre_hook(lambda _, given: sizes.append(given[1].shape[1]))
    torch.testing.assert_close(layer(x, adjacency), expected)
    with torch.no_grad():
        torch.testing.assert_close(layer(x, adjacency), expected)
    assert (max(sizes[1:]) < edge_index.shape[1]) == is_local


def test_edges_reach_pyg_in_the_order_of_their_targets():
    assert (example(directed=True)[0].edge_index()[1].diff() >= 0).all()


def labelled(directed, training):
    adjacency, edge_index = example(directed)
    split = split_codes(NODES, torch.arange(training), [NODES - 1])
    x, labels = torch.arange(NODES)[:, None].float(), torch.arange(NODES) % 2
    return Graph(x, labels, split, adjacency, ["a", "b"]), edge_index


@pytest.mark.parametrize("directed", [True, False])
def test_parts_are_induced_subgraphs_that_cover_the_nodes_anew_each_epoch(directed):
    graph, edge_index = labelled(directed, training=10)
    parts, drawn = Parts(graph, 3, seed=0), []
    for epoch in (0, 1, 0):
        parts.set_epoch(epoch)
        drawn.append([parts[index].tolist() for index in range(3)])
        assert sorted(sum(drawn[-1], [])) == list(range(NODES))
        assert sorted(sum(node < 10 for node in part) for part in drawn[-1]) == [3, 3, 4]
    assert drawn[0] == drawn[2] != drawn[1]

    inputs, targets = parts.batch([parts[0], parts[2]])
    nodes = inputs.x[:, 0].long()
    expected = torch.cat([subgraph(drawn[0][i], edge_index)[0] for i in (0, 2)], dim=1)
    assert pairs(nodes[inputs.adjacency.edge_index()]) == pairs(expected)
    if directed:
        reverse = inputs.adjacency._replace(incoming=inputs.adjacency.outgoing)
        assert pairs(nodes[reverse.edge_index()]) == pairs(expected.flip(0))
    assert (nodes[inputs.rows] < 10).all() and (targets.labels == nodes[inputs.rows] % 2).all()


@pytest.mark.parametrize("count", [1, 3, 12])
def test_the_mean_loss_over_parts_is_the_mean_over_training_nodes(count):
    graph, _ = labelled(False, training=7)
    outputs, parts = torch.randn(NODES, 2), Parts(graph, count, seed=0)
    task, losses = GraphTask(config_of("graph")), []
    for inputs, targets in (parts.batch([parts[index]]) for index in range(len(parts))):
        assert len(inputs.rows)
        losses.append(task.loss(outputs[inputs.x[inputs.rows, 0].long()], targets))
    expected = torch.nn.functional.cross_entropy(outputs[:7], graph.labels[:7])
    torch.testing.assert_close(torch.stack(losses).mean(), expected)
