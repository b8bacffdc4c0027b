"""The graph task: its data, and whole runs."""

import functools
import http.server
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import ogb_folders
from engine import InputError
from harness import (
    assert_same_run,
    config_of,
    history,
    real_data,
    record,
    table,
    weights,
)
from tasks.graph import ogb_files, planetoid
from tasks.graph.sources import load_graph
from unattended import Shell

pytestmark = pytest.mark.usefixtures("data_cache")

SMALL = ["model.hidden=8", "train.epochs=3", "hardware.threads=1"]
PROTEINS = ["data.path=ogb", "data.parts=4", "loader.num_workers=0", *SMALL]
OWN = ["data.name=csv", "data.path=own"]


@pytest.fixture
def ogb():
    ogb_folders.write_arxiv("ogb")
    ogb_folders.write_proteins("ogb", *ogb_folders.proteins(300, 3000))
    return Path("ogb")


@pytest.fixture
def own():
    """Two rings that differ in `size`. One node is isolated, and a few have no label."""
    ids = ["007", "NA", "=1+1", "東京", *(f"n{n}" for n in range(4, 40))]
    nodes = [
        f"{node},{n % 2 * 100 + n},{'xyz'[n % 3]},{'' if n % 10 < 2 else ['even', 'odd'][n % 2]}"
        for n, node in enumerate(ids)
    ]
    edges = [f"{ids[n]},{ids[(n + 2) % 40]}" for n in range(40)] + ["007,007", "007,=1+1"]
    Path("own").mkdir()
    Path("own/nodes.csv").write_text("\n".join(["id,size,kind,label", *nodes, "alone,,x,odd\n"]))
    Path("own/edges.csv").write_text("\n".join(["source,target", *edges, ""]))
    return [*ids, "alone"]


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as served:
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{served.server_port}"
        served.shutdown()


def graph_of(*overrides):
    return load_graph(config_of("graph", *overrides).data)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


# Public data


@pytest.mark.parametrize("name", ["ogbn-proteins", "ogbn-arxiv"])
def test_ogb_files_give_the_graph_that_ogbs_own_loader_gives(name, ogb, monkeypatch):
    monkeypatch.setattr(ogb_files, "CHUNK_ROWS", 128)
    graph = graph_of(f"data.name={name}", "data.path=ogb")
    ogb_files.evaluator(name)  # imports ogb without its version check
    from ogb.nodeproppred import NodePropPredDataset

    theirs = NodePropPredDataset(name, "ogb")
    (arrays, labels), splits = theirs[0], theirs.get_idx_split()
    edges, x = arrays["edge_index"], arrays["node_feat"]
    if x is None:
        np.add.at(x := np.zeros((len(labels), 8)), edges[1], arrays["edge_feat"])
    np.testing.assert_allclose(graph.x, x, rtol=1e-6)
    np.testing.assert_array_equal(graph.labels, labels.squeeze())
    both_ways = np.unique(np.concatenate([edges, edges[::-1]], axis=1), axis=1)
    assert sorted(graph.adjacency.edge_index().T.tolist()) == both_ways.T.tolist()
    for ours, split in zip(["train", "val", "test"], splits.values(), strict=True):
        assert graph.nodes(ours).tolist() == split.tolist()
    assert len(graph.names) == max(theirs.num_tasks, theirs.num_classes)


@pytest.mark.parametrize("name, metric", [("proteins", "rocauc"), ("arxiv", "accuracy")])
def test_ogb_runs_twice_with_stdin_closed_and_leaves_its_files_alone(cli, ogb, name, metric):
    (ogb / f"ogbn_{name}/RELEASE_v1.txt").unlink()  # without it, ogb's loader asks and deletes
    before = contents(ogb)
    closed = Shell({0: None})
    first = cli.train(f"graph_{name}", "first", "data.path=ogb", *SMALL, unattended=closed)
    second = cli.train(f"graph_{name}", "second", "data.path=ogb", *SMALL)
    assert "Converting" in first.err and "Converting" not in second.err
    assert first.result["metrics"] == second.result["metrics"] and contents(ogb) == before

    from sklearn.metrics import roc_auc_score

    graph = graph_of(f"data.name=ogbn-{name}", "data.path=ogb")
    nodes = graph.nodes("test")
    rows = table(cli.run("predict.py", "first", *nodes.tolist()))
    if name == "arxiv":
        expected = np.mean([int(row["prediction"]) for row in rows] == graph.labels[nodes].numpy())
    else:
        scores, labels = np.array([[*row.values()][1:] for row in rows], float), graph.labels[nodes]
        expected = roc_auc_score(labels[:, labels.any(0).bool()], scores[:, labels.any(0).bool()])
    assert first.result["metrics"][f"test/{metric}"] == pytest.approx(expected, abs=2e-3)


def test_the_evaluator_starts_no_version_check():
    ogb_files.evaluator("ogbn-arxiv")
    assert sys.modules["ogb.version"].check_outdated is None


def test_missing_ogb_files_are_downloaded_or_named_and_others_are_kept(ogb, server, monkeypatch):
    monkeypatch.setattr(ogb_files, "URL", server)
    keys, folder = ["data.name=ogbn-arxiv", "data.path=data"], Path("data/ogbn_arxiv")
    shutil.copytree(ogb / "ogbn_arxiv/split", folder / "split")
    (folder / "notes.txt").write_text("mine")
    before = contents("data")
    with pytest.raises(
        InputError, match=r"(?s)ogbn_arxiv lacks.*raw/edge.csv.gz.*arxiv.zip"
    ) as error:
        graph_of(*keys)
    assert "train.csv.gz" not in str(error.value) and contents("data") == before
    (ogb / "ogbn_arxiv").rename("arxiv")
    shutil.make_archive("served/arxiv", "zip", ".", "arxiv")
    assert graph_of(*keys).digest == graph_of("data.name=ogbn-arxiv", "data.path=arxiv").digest
    assert before.items() <= contents("data").items() and os.listdir("data") == ["ogbn_arxiv"]


@pytest.mark.parametrize("name", ["edge", "edge-feat", "node-label"])
def test_a_changed_ogb_file_is_read_again_and_a_damaged_one_is_named(ogb, name):
    graph_of("data.name=ogbn-proteins", "data.path=ogb")
    path = ogb / f"ogbn_proteins/raw/{name}.csv.gz"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=f"{name}.csv.gz is damaged"):
        graph_of("data.name=ogbn-proteins", "data.path=ogb")


def test_planetoid_is_downloaded_into_pygs_layout(server, monkeypatch):
    monkeypatch.setattr(planetoid, "URL", server)
    with pytest.raises(InputError, match=r"(?s)data/Cora/raw lacks.*ind.cora.test.index"):
        graph_of("data.name=cora")
    for file in real_data("Cora/raw").iterdir():
        shutil.copyfile(file, Path("served", file.name))
    graph = graph_of("data.name=cora")
    assert [len(graph.nodes(split)) for split in ("train", "val", "test")] == [140, 500, 1000]
    assert graph.adjacency.edge_index().shape == (2, 10556) and graph.x.shape == (2708, 1433)
    assert len(os.listdir("data/Cora/raw")) == 8


def test_cora_reaches_the_published_accuracy(cli):
    """One seed, with room for its spread. The benchmark takes the mean of ten."""
    run = cli.train("graph_cora", "run", f"data.path={real_data('Cora').parent}")
    assert run.result["metrics"]["test/accuracy"] > 0.795


# The user's own graph


def test_a_graph_from_csv_files_trains_and_predicts_by_its_own_ids(cli, own):
    assert cli.train("graph", "run", *OWN).result["metrics"]["test/accuracy"] > 0.8
    rows = table(cli.run("predict.py", "run", "all"))
    assert [row["node"] for row in rows] == [node.replace("=", "'=") for node in own]
    assert [row["prediction"] for row in rows[:2]] == ["even", "odd"]  # they have no label
    Path("some.csv").write_text("ID\nn5\n007\n")
    assert table(cli.run("predict.py", "run", "NA", "some.csv")) == [rows[1], rows[5], rows[0]]
    assert "'7' is not a node" in cli.run("predict.py", "run", "7", status=2).err

    shutil.copytree("own", "grown")
    with Path("grown/nodes.csv").open("a") as file:
        file.write("new,130,y,\n")
    *same, new = table(cli.run("predict.py", "run", "grown"))
    assert same == rows and (new["node"], new["prediction"]) == ("new", "odd")
    assert "other data" in cli.run("evaluate.py", "run", "data.path=grown").err


def test_unlabelled_nodes_are_in_no_split_and_repeated_edges_count_once(own):
    graph = graph_of(*OWN)
    assert ((graph.labels < 0) == (graph.split < 0)).all() and (graph.labels < 0).sum() == 8
    assert graph.adjacency.edge_index().shape[1] == 2 * 40 + 1
    assert graph_of(*OWN, "data.directed=true").adjacency.edge_index().shape[1] == 40 + 1
    assert graph.x.shape == (41, 4) and graph.x[-1].tolist() == [0, 1, 0, 0]
    edges = Path("own/edges.csv")
    edges.write_text(edges.read_text().replace("source,target", "007,007").replace(",", ";"))
    Path("own/nodes.csv").write_text(Path("own/nodes.csv").read_text().removeprefix("id"))
    assert graph_of(*OWN).digest == graph.digest


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        ("edges", "n4,n6", "n4,n99", r"edges.csv, row 6, column target: 'n99' is not a node"),
        ("edges", "007,007", "7,007", r"row 42, column source: '7' is not a node"),
        ("edges", "source,target", "n99,n4", r"row 1, column 1: 'n99' is not a node"),
        ("nodes", "n5,", "n4,", r"nodes.csv, row 7, column id: 'n4' is the id of row 6"),
        ("nodes", "n5,105", "n5,big", r"row 7, column size: 'big' is not a number"),
        ("nodes", "label", "lable", r"no column label \(data.target\).*Did you mean lable"),
    ],
)
def test_mistakes_in_the_files_are_named_with_their_row(own, name, old, new, message):
    path = Path(f"own/{name}.csv")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        graph_of(*OWN)


def test_multi_label_targets_with_gaps_a_given_split_and_no_features(cli, own):
    splits = ["train", "Valid", "train", ""]
    rows = [
        f"{node},{n % 2},{'' if n == 3 else 1 - n % 2},{splits[n // 2 % 4]}"
        for n, node in enumerate(own)
    ]
    Path("own/nodes.csv").write_text("\n".join(["node,a,b,split", *rows]))
    run = cli.train(
        "graph", "run", *OWN, "data.target=[a,b]", "model.name=gat", "select.metric=val/loss"
    )
    assert run.result["metrics"]["val/rocauc"] > 0.9 and "test/loss" not in run.result["metrics"]
    (row,) = table(cli.run("predict.py", "run", "n5"))
    assert float(row["p_a"]) > 0.5 > float(row["p_b"])
    assert "no test set" in cli.run("evaluate.py", "run", status=2).err


# The engine's promises


def test_a_killed_run_on_parts_resumes_exactly_with_other_workers(cli, ogb):
    keys = [*PROTEINS, "model.dropout=0.3", "model.batch_norm=true", "optim.l2=1e-3"]
    keys += ["train.epochs=6", "train.checkpoint_every_steps=3", "train.eval_every_epochs=3"]
    cli.train("graph_proteins", "whole", *keys)
    command = ["train.py", "-c", cli.config("graph_proteins"), "--run-dir", "parts", *keys]
    running = cli.start(*command, HOLD_AT_SAVE=4).until_held()
    os.kill(running.pid, signal.SIGKILL)
    running.wait(-9)
    assert torch.load("parts/last.pt")["epoch"] < 6
    cli.run("train.py", "--resume", "parts", "loader.num_workers=1")
    assert_same_run(Path("whole"), Path("parts"))


def test_parts_spread_over_ranks_give_the_weights_of_one_rank(cli, ogb):
    keys = [*PROTEINS, "data.parts=5", "loader.batch_size=2", "optim.name=sgd", "optim.lr=0.1"]
    one = cli.train("graph_proteins", "one", *keys)
    two = cli.train("graph_proteins", "two", *keys, "hardware.devices=2")
    assert record(Path("two"))["resolved"]["strategy"] == "ddp" and "get work" not in two.err
    torch.testing.assert_close(weights(Path("one")), weights(Path("two")))
    assert two.result["metrics"] == pytest.approx(one.result["metrics"], abs=1e-4)


def test_one_pass_gives_the_best_models_test_metrics_and_only_at_the_end(cli):
    metrics = cli.train("graph", "run").result["metrics"]
    assert torch.load("run/best.pt")["epoch"] < 50
    assert not any(name.startswith("test/") for row in history(Path("run")) for name in row)
    test = {name: value for name, value in metrics.items() if name.startswith("test/")}
    assert cli.run("evaluate.py", "run", "loader.eval_batch_size=3").result == pytest.approx(test)
    val = cli.run("evaluate.py", "run", "--split", "val").result
    assert val == pytest.approx({name: metrics[name] for name in ("val/loss", "val/accuracy")})
    parted = cli.train("graph", "parted", "data.eval_parts=4").result["metrics"]
    assert parted["val/loss"] != pytest.approx(metrics["val/loss"], rel=0.01)


@pytest.mark.parametrize(
    "key, message",
    [("hardware.strategy=dp", "Use ddp"), ("select.metric=val/rocauc", "val/loss or val/accuracy")],
)
def test_what_cannot_work_is_refused_with_the_config(key, message):
    with pytest.raises(InputError, match=message):
        config_of("graph", key)
