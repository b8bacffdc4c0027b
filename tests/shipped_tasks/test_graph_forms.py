"""One graph in each form that people save it in, and the splits of its nodes."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from engine import InputError
from harness import config_of
from tasks.graph.sources import load_graph

pytestmark = pytest.mark.usefixtures("data_cache")

GRAPH = nx.gnm_random_graph(40, 90, seed=1)
GRAPH.remove_edges_from([(0, 1)])
EDGES, MATRIX = np.array(GRAPH.edges), nx.to_numpy_array(GRAPH, range(40))
BOTH_WAYS = set(GRAPH.to_directed().edges)
NODES = pd.DataFrame({"id": range(40), "label": ["a", "b"] * 20})
FILE, BARE = "edges.csv", {"index": False, "header": False}


def graph_of(*overrides):
    return load_graph(config_of("graph", "data.name=csv", "data.path=.", *overrides).data)


def edges_of(*overrides):
    graph = graph_of(*overrides)
    numbers = [int(name.lstrip("n")) for name in graph.ids]
    return {(numbers[a], numbers[b]) for a, b in graph.adjacency.edge_index().T.tolist()}


def listed(*columns):
    return pd.DataFrame(EDGES, columns=columns or None)


@pytest.fixture(autouse=True)
def files():
    NODES.to_csv("nodes.csv", index=False)
    listed("source", "target").to_csv(FILE, index=False)


FORMS = {
    "matrix": lambda: np.savetxt(FILE, MATRIX, "%d", ","),
    "matrix of floats": lambda: np.savetxt(FILE, MATRIX),
    "triangle": lambda: np.savetxt(FILE, np.triu(MATRIX), "%.1f", "\t"),
    "matrix with ids": lambda: pd.DataFrame(MATRIX).iloc[::-1].to_csv(FILE),
    "matrix with a corner": lambda: pd.DataFrame(MATRIX > 0).rename_axis("node").to_csv(FILE),
    "matrix with a header": lambda: pd.DataFrame(MATRIX).to_csv(FILE, index=False),
    "edge_index": lambda: np.savetxt(FILE, EDGES.T, "%d", ","),
    "edge_index of floats": lambda: np.savetxt(FILE, EDGES.T),
    "edge_index from pandas": lambda: listed().T.to_csv(FILE),
    "edge_index with a header": lambda: listed().T.to_csv(FILE, index=False),
    "edge_index with names": lambda: listed("src", "dst").T.to_csv(FILE, header=False),
    "edge_index, titled": lambda: np.savetxt(FILE, EDGES.T, "%d", ",", ",\n", "Ties,2020", "", ""),
    "savetxt": lambda: np.savetxt(FILE, EDGES),
    "floats": lambda: listed("x", "y").astype(float).to_csv(FILE, index=False),
    "networkx": lambda: nx.write_edgelist(GRAPH, FILE),
    "edge ids": lambda: listed("node_1", "node_2").rename_axis("edge_id").to_csv(FILE),
    "edge ids before any names": lambda: listed("left", "right").rename_axis("ID").to_csv(FILE),
    "pandas' index": lambda: listed().to_csv(FILE),
    "pandas' header": lambda: pd.DataFrame([(*e, 0.5) for e in EDGES]).to_csv(FILE, index=False),
    "counts": lambda: listed().assign(n=EDGES[:, 0] % 3 + 1).to_csv(FILE, **BARE),
    "wide": lambda: listed().assign(a=1, b=0, c=0.5, d=EDGES[:, 1]).to_csv(FILE, **BARE),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_edges_of_networkx(form):
    FORMS[form]()
    assert edges_of() == BOTH_WAYS


@pytest.mark.parametrize("form", ["matrix", "matrix with a header"])
def test_a_matrix_without_the_ids_follows_the_nodes(form):
    NODES.assign(id="n" + NODES.id.astype(str)).to_csv("nodes.csv", index=False)
    FORMS[form]()
    assert edges_of() == BOTH_WAYS


def test_a_matrix_whose_order_or_size_is_in_doubt_is_refused():
    NODES[::-1].to_csv("nodes.csv", index=False)
    FORMS["matrix"]()
    with pytest.raises(InputError, match="not in order.*data.edge_format=matrix"):
        graph_of()
    assert edges_of("data.edge_format=matrix") == {(39 - a, 39 - b) for a, b in BOTH_WAYS}
    for part in (MATRIX[:30, :30], MATRIX[:, :30]):
        np.savetxt(FILE, part, "%d", ",")
        with pytest.raises(InputError, match="looks like a matrix"):
            graph_of()


def test_a_stray_end_in_an_edge_index_is_named():
    np.savetxt(FILE, np.vstack([EDGES, [3, 77]]).T, "%d")
    with pytest.raises(InputError, match="edge_index, but '77' is not a node"):
        graph_of()


def test_a_matrix_gives_its_weights_and_its_direction():
    matrix = np.zeros((40, 40))
    matrix[[3, 9], [5, 2]] = 0.5, 4
    np.savetxt(FILE, matrix)
    with pytest.raises(InputError, match="not symmetric"):
        graph_of()
    edges, weights = graph_of("data.directed=true", "data.weight=weight").adjacency.for_pyg()
    assert sorted(zip(*edges.tolist(), weights.tolist(), strict=True)) == [(3, 5, 0.5), (9, 2, 4)]


def test_a_first_column_that_may_count_the_edges_is_asked_about():
    listed()[:40].to_csv(FILE, header=False)
    with pytest.raises(InputError, match=r"data.ends=\[2,3\].*data.ends=\[1,2\]"):
        graph_of()
    assert edges_of("data.ends=[2,3]", "data.directed=true") == set(map(tuple, EDGES[:40]))


def test_a_first_row_of_0_and_1_is_asked_about_unless_it_makes_no_difference():
    listed().to_csv(FILE, index=False)
    with pytest.raises(InputError, match=r"data.ends=\[1,2\].*data.ends=\[0,1\]"):
        graph_of()
    assert edges_of("data.ends=[0,1]") == edges_of("data.header=true") == BOTH_WAYS
    assert edges_of("data.ends=[1,2]") == edges_of("data.rules=1") == BOTH_WAYS | {(0, 1), (1, 0)}
    Path(FILE).write_text(Path(FILE).read_text() + "1,0\n")
    assert edges_of() == BOTH_WAYS | {(0, 1), (1, 0)}


@pytest.mark.parametrize("names", [("from", "to"), ("FromNodeId", "ToNodeId"), ("payer", "payee")])
def test_a_direction_that_the_header_names_is_never_dropped_unasked(names):
    assert f"{len(EDGES)} reverse edge(s) were added" in graph_of().summary
    listed(*names).to_csv(FILE, index=False)
    with pytest.raises(InputError, match="data.directed=true.*data.directed=false"):
        graph_of()
    assert edges_of("data.directed=true") == set(GRAPH.edges)
    assert edges_of("data.directed=false") == BOTH_WAYS
    pd.DataFrame(sorted(BOTH_WAYS), columns=names).to_csv(FILE, index=False)
    assert edges_of() == BOTH_WAYS and "reverse" not in graph_of().summary


def features_of(graph):
    return [each["column"] for each in graph.encoding]


def test_a_given_split_is_used_and_is_no_feature_and_nor_is_a_row_number():
    nodes = NODES.assign(fold=["train"] * 30 + ["Test"] * 10, nr=range(1, 41), x=NODES.id % 7)
    nodes.to_csv("nodes.csv", index=False)
    graph = graph_of()
    assert graph.nodes("test").tolist() == list(range(30, 40)) and len(graph.nodes("val")) == 6
    assert features_of(graph) == features_of(graph_of("data.split=random")) == ["x"]
    assert features_of(graph_of("data.rules=1")) == ["fold", "nr", "x"]


def test_a_subjects_nodes_stay_on_one_side():
    NODES.assign(patient=NODES.id // 4, x=NODES.id % 7).to_csv("nodes.csv", index=False)
    with pytest.raises(InputError, match="data.subject=patient.*data.split=random"):
        graph_of()
    graph = graph_of("data.subject=patient")
    sides = graph.split.reshape(10, 4)
    assert (sides == sides[:, :1]).all() and sides[:, 0].bincount().tolist() == [6, 2, 2]
    assert features_of(graph) == ["x"]
