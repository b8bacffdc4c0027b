"""The small graphs that PyG knows: Cora, CiteSeer, PubMed and Zachary's karate club."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from engine import InputError
from tasks.graph.adjacency import from_edges
from tasks.graph.config import Planetoid
from tasks.graph.download import download, fetching
from tasks.graph.graph import Graph, split_codes

URL = "https://github.com/kimiyoung/planetoid/raw/master/data"
FOLDERS = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed"}
SUFFIXES = ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index")


def raw_folder(data: Planetoid) -> Path:
    """PyG names the folder as its caller spelt it. `data.path` may also be that folder itself."""
    usual = data.path / FOLDERS[data.name] / "raw"
    folders = [usual, *sorted(data.path.glob("*/raw")), data.path / "raw", data.path]
    return next((each for each in folders if any(each.glob(f"ind.{data.name}.*"))), usual)


def fetch(data: Planetoid) -> list[Path]:
    folder, names = raw_folder(data), [f"ind.{data.name}.{suffix}" for suffix in SUFFIXES]
    if missing := [name for name in names if not (folder / name).exists()]:
        with fetching(folder, missing, f"Copy them there from {URL}.") as scratch:
            for name in missing:
                download(f"{URL}/{name}", scratch / name)
    return [folder / name for name in names]


def read(data: Planetoid) -> Graph:
    """With the public split, and each node's word counts scaled to sum to 1, as in Kipf's GCN."""
    from torch_geometric.io import read_planetoid_data

    try:
        pyg = read_planetoid_data(str(raw_folder(data)), data.name)
    except (pickle.UnpicklingError, EOFError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"A file in {raw_folder(data)} is damaged ({error}).") from None
    pyg.x = torch.nn.functional.normalize(pyg.x, p=1)
    return _graph(pyg, pyg.val_mask, pyg.test_mask)


def karate() -> Graph:
    """PyG marks one training node in each class. The others alternate between val and test."""
    from torch_geometric.datasets import KarateClub

    pyg = KarateClub()[0]
    others = (~pyg.train_mask).nonzero().flatten()
    others = others[pyg.y[others].argsort(stable=True)]
    return _graph(pyg, others[0::2], others[1::2])


def _graph(pyg: Any, val: torch.Tensor, test: torch.Tensor) -> Graph:
    nodes, names = len(pyg.x), [str(number) for number in range(pyg.y.max() + 1)]
    adjacency = from_edges(pyg.edge_index.numpy().astype(np.int32), nodes, directed=False)
    return Graph(pyg.x, pyg.y, split_codes(nodes, pyg.train_mask, val, test), adjacency, names)
