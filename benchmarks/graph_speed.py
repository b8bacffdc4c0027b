"""The graph task on a generated graph of ogbn-proteins' size, beside the usual PyG recipe.

The parts are epoch (6 minutes), trial (3), grid (5) and cora (2).
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from comparison import in_turn, show
from scratch import PEERS, harness, in_project, ogb_folders, parse_arguments, timed

PEER = PEERS / "pyg_recipe.py"
WORKERS = 2  # the peer's; with none it is a little slower
OURS = ["train.py", "-c", "configs/graph_proteins.yaml", "data.path=full"]


def write_graph() -> None:
    """As OGB's files for us, and ready to use for the peer."""
    sizes = ogb_folders.PROTEINS_NODES, ogb_folders.PROTEINS_EDGES
    pairs, features, labels = ogb_folders.proteins(*sizes)
    ogb_folders.write_proteins("full", pairs, features, labels)
    nodes, edges = np.arange(len(labels)), torch.from_numpy(pairs.T).long()
    sums = [sum(np.bincount(ends, column, len(nodes)) for ends in pairs.T) for column in features.T]
    splits = ogb_folders.splits(len(nodes))
    tensors: dict[str, Any] = {name: np.isin(nodes, rows) for name, rows in splits.items()}
    tensors |= {"x": np.array(sums, np.float32).T.copy() / 1000, "y": labels.astype(np.float32)}
    data = {name: torch.from_numpy(array) for name, array in tensors.items()}
    torch.save(data | {"edge_index": torch.cat([edges, edges.flip(0)], dim=1)}, "pyg.pt")


def ours(run: str, epochs: int) -> dict[str, Any]:
    seconds = timed(*OURS, "--run-dir", run, f"train.epochs={epochs}")
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    record = harness.record(Path(run))
    return {
        "epoch_seconds": [row["time/epoch_seconds"] for row in rows if "train/loss" in row],
        "seconds": seconds,
        "peak_memory_mb": record["peak_memory_mb"],
    }


def peer(*arguments: object) -> dict[str, Any]:
    seconds = timed(PEER, "pyg.pt", *arguments)
    return {"seconds": seconds, **json.loads(Path("stdout.txt").read_text())}


def describe(name: str, result: dict[str, Any]) -> None:
    print(f"{name}: {result['seconds']:.0f} s, peak {result['peak_memory_mb']:,.0f} MiB")


def epoch() -> None:
    def own(repeat: int) -> float:
        return float(statistics.median(ours(f"epoch-{repeat}", 3)["epoch_seconds"]))

    def pyg(repeat: int) -> float:
        return float(peer(1, WORKERS)["epoch_seconds"][0])

    show("An epoch (s)", in_turn({"ours": own, "PyG": pyg}))


def trial() -> None:
    """The peer is here for its memory, which peaks in the evaluation. `epoch` has its speed."""
    describe("20 epochs and an evaluation, ours", ours("trial", 20))
    describe("1 epoch and an evaluation, PyG", peer(1, WORKERS, "evaluate"))


def grid() -> None:
    sizes = ogb_folders.PROTEINS_NODES // 10, ogb_folders.PROTEINS_EDGES // 10
    ogb_folders.write_proteins("tenth", *ogb_folders.proteins(*sizes))
    command = ["sweep.py", "-c", "configs/sweeps/graph_proteins.yaml", "--sweep-dir", "grid"]
    print(f"the grid: {timed(*command, 'data.path=tenth', 'train.epochs=20'):.0f} s")
    for row in harness.results(Path("grid")):
        names = ["trial", "status", "optim.lr", "model.hidden", "model.layers", "peak_memory_mb"]
        print(" ", *(row[name] for name in names), sep="\t")


def cora() -> None:
    if "REAL_DATA" not in os.environ:
        return print("Cora is left out: REAL_DATA names no folder with Cora/raw")
    keys = [f"data.path={os.environ['REAL_DATA']}", f"sweep.seeds={list(range(10))}"]
    seconds = timed("sweep.py", "-c", "configs/graph_cora.yaml", "--sweep-dir", "cora", *keys)
    scores = [100 * float(row["test/accuracy"]) for row in harness.results(Path("cora"))]
    spread = f"{min(scores):.1f}% to {max(scores):.1f}%, mean {statistics.fmean(scores):.1f}%"
    print(f"Cora, {len(scores)} seeds: {spread}, in {seconds:.0f} s")


if sys.argv[1:] == ["write"]:
    write_graph()
else:
    parts, script = (
        parse_arguments(__doc__, epoch, trial, grid, cora).parts,
        Path(__file__).resolve(),
    )
    with in_project():
        if {epoch, trial} & set(parts):  # in a child, so that its memory is given back
            subprocess.run([sys.executable, script, "write"], check=True)
            describe("1 epoch and an evaluation, with the conversion", ours("first", 1))
        for part in parts:
            part()
