"""Graphs as people export them: their labels, their layouts and their weights."""

import unicodedata
from pathlib import Path

import pytest
import torch

from engine import InputError
from harness import config_of, table
from tasks.graph.sources import load_graph

pytestmark = pytest.mark.usefixtures("data_cache")

OWN = ["data.name=csv", "data.path=."]
RING = [(n, (n + 1) % 60) for n in range(60)]


def write(name, rows, sep=","):
    Path(name).write_text("".join(sep.join(map(str, row)) + "\n" for row in rows))


def graph_of(*overrides):
    return load_graph(config_of("graph", *OWN, *overrides).data)


def labelled(labels, *overrides):
    write("nodes.csv", [("id", "label"), *((n, labels[n % len(labels)]) for n in range(60))])
    return graph_of(*overrides)


def weights_of(graph):
    edge_index, weights = graph.adjacency.for_pyg()
    return dict(zip(map(tuple, edge_index.T.tolist()), weights.tolist(), strict=True))


@pytest.fixture(autouse=True)
def ring():
    write("nodes.csv", [("id", "label"), *((n, "ab"[n % 2]) for n in range(60))])
    write("edges.csv", [("source", "target"), *RING])


@pytest.mark.parametrize(
    "labels, classes, unlabelled, note",
    [
        ([0, 1, -1], ["0", "1"], 20, "-1 usually means no label"),
        ([0.0, 1.0, -1.0], ["0.0", "1.0"], 20, "-1 usually means no label"),
        ([0, 1, -100], ["0", "1"], 20, "-100 usually means no label"),
        ([0, 1, 1.0], ["0", "1", "1.0"], 0, "'1' and '1.0' count as two"),
        ([1.37, 2.05], ["1.37", "2.05"], 0, "Group amounts"),
        (["a", "b", "NA"], ["a", "b"], 20, "NA means no label"),
        ([-1, 1], ["-1", "1"], 0, ""),
        ([-2, -1, 0, 1], ["-1", "-2", "0", "1"], 0, ""),
        (["é b", "é b", "e\u0301 b", "é\xa0b", "c"], ["c", "é b"], 0, "look the same"),
        (["rain", "Rain", "sun"], ["Rain", "rain", "sun"], 0, "'Rain' and 'rain' count as two"),
        (range(100, 125), list(map(str, range(100, 125))), 0, "Group amounts"),
    ],
)
def test_only_classes_are_taken_for_classes(labels, classes, unlabelled, note):
    graph = labelled(labels)
    assert graph.names == classes and (graph.split < 0).sum() == unlabelled
    assert [note in each for each in graph.notes] == [True] * bool(note)


@pytest.mark.parametrize(
    "labels, message",
    [
        ([f"name{n}" for n in range(60)], "each label occurs once.*Gephi.*data.target"),
        (range(100, 4100, 100), "40 values on 60 nodes rarely repeat"),
        ([f"${n}.99" for n in range(25)], "look like amounts"),
    ],
)
def test_names_and_amounts_are_refused_as_labels(labels, message):
    with pytest.raises(InputError, match=message):
        labelled(labels)


@pytest.mark.parametrize("labels", [[0, 1, -1], range(100, 4100, 100)])
def test_a_categorical_target_is_taken_as_written(labels):
    assert set(labelled(labels, "data.categorical=[label]").names) == set(map(str, labels))


def test_gephis_display_names_and_empty_columns_are_no_features():
    plain = graph_of()
    rows = [(n, f"name{n}", "", "ab"[n % 2]) for n in range(60)]
    write("nodes.csv", [("Id", "Label", "timeset", "Group"), *rows])
    rows = [(*edge, "Directed", 2) for edge in RING]
    write("edges.csv", [("Source", "Target", "Type", "Weight"), *rows])
    with pytest.raises(InputError, match="type says Directed.*data.directed=true"):
        graph_of("data.target=group")
    keys = ["data.target=group", "data.directed=false"]
    graph = graph_of(*keys)
    assert graph.digest == plain.digest
    for note in ("column label holds names", "data.weight=weight"):
        assert note in "".join(graph.notes)
    assert graph_of(*keys, "data.categorical=[label]").x.shape == (60, 61)


@pytest.mark.parametrize("keys", [[], ["data.sep=space"], ["data.header=false"]])
def test_bare_lists_with_their_own_separators_give_the_same_graph(keys):
    expected = graph_of().digest
    write("nodes.csv", [(n, "ab"[n % 2]) for n in range(60)], "\t")
    write("edges.csv", [("# a ring",), *RING], " ")
    assert graph_of(*keys).digest == graph_of(*keys, "data.ends=[2,1]").digest == expected


@pytest.mark.parametrize("first", ["0  1", "0,1", "0", "98\t99"])
def test_a_malformed_first_edge_is_named(first):
    write("edges.csv", [(first,), *RING[1:]], "\t")
    with pytest.raises(InputError, match="edges.csv, row 1"):
        graph_of()


def test_ids_that_look_the_same_are_one_node():
    write("nodes.csv", [("id", "label"), *((f"é{n}", "ab"[n % 2]) for n in range(60))])
    write("edges.csv", [[unicodedata.normalize("NFD", f"é{n}") for n in edge] for edge in RING])
    assert graph_of().adjacency.edge_index().shape == (2, 120)


@pytest.mark.parametrize("merge, weight", [("sum", 6), ("mean", 2), ("max", 3)])
def test_the_rows_of_an_edge_merge_as_asked(merge, weight):
    write("edges.csv", [(0, 1, 1), (2, 2, 0.5), (1, 0, 3), (0, 1, 2), (3, 1, 0)], " ")
    with pytest.raises(InputError, match="row 3, column 3: '3' .* row 1 .*data.merge_weights"):
        graph_of("data.weight=3")
    graph = graph_of("data.weight=3", f"data.merge_weights={merge}")
    assert weights_of(graph) == {(0, 1): weight, (1, 0): weight, (2, 2): 0.5, (1, 3): 0, (3, 1): 0}


def test_an_edge_listed_both_ways_counts_once_unless_the_graph_is_directed():
    write("edges.csv", [("a", "b", "Weight"), (0, 1, "2,5"), (1, 0, "2,5")], ";")
    assert weights_of(before := graph_of("data.weight=weight")) == {(0, 1): 2.5, (1, 0): 2.5}
    write("edges.csv", [("a", "b", "Weight"), (0, 1, 2.5), (1, 0, 4)])
    graph = graph_of("data.weight=weight", "data.directed=true")
    assert weights_of(graph) == {(0, 1): 2.5, (1, 0): 4} and graph.digest != before.digest


@pytest.mark.parametrize("cell", ["", "NA", "-1", "inf", "1e39", "heavy"])
def test_what_is_no_weight_is_named(cell):
    write("edges.csv", [("source", "target", "w"), (0, 1, 1), (1, 2, cell), (2, 3, 1)])
    with pytest.raises(InputError, match="row 3, column w"):
        graph_of("data.weight=w")


@pytest.mark.parametrize("model", ["gcn", "gat"])
def test_a_run_learns_from_weights_where_the_edges_alone_say_nothing(cli, model):
    """Every node is joined to two hubs, and its class is the hub that it is tied to more."""
    rows = [(n, 0, "ab"[n % 2]) for n in range(60)]
    write("nodes.csv", [("id", "x", "label"), *rows, ("a", -1, ""), ("b", 1, "")])
    write("edges.csv", [(n, hub, 3 if hub == own else 0.1) for n, _, own in rows for hub in "ab"])
    keys = [*OWN, "data.weight=3", f"model.name={model}", "model.residual=true", "model.dropout=0"]
    run = cli.train("graph", "run", *keys)
    assert run.result["metrics"]["test/accuracy"] == 1 and "row 1 is data, not" in run.err
    assert "skips.0.weight" in torch.load("run/best.pt")["model"]
    assert [row["prediction"] for row in table(cli.run("predict.py", "run", 4, 7))] == ["a", "b"]


@pytest.mark.parametrize(
    "last, note",
    [
        (("Total", sum(range(60)), "", ""), "row 62 holds the sum of the others"),
        ((60, 60, "Oslo.", "a"), "'Oslo' and 'Oslo.' count as two"),
        ((60, 60, "Oslo", "a"), ""),
    ],
)
def test_a_row_of_totals_and_a_category_spelt_twice_are_named(last, note):
    rows = [(n, n, ["Oslo", "Rome"][n % 2], "ab"[n % 2]) for n in range(60)]
    write("nodes.csv", [("id", "age", "town", "label"), *rows, last])
    assert [note in each for each in graph_of().notes] == [True] * bool(note)
