"""OGB's node data sets, read from their raw files.

ogb's own loader holds every edge's features in memory, asks questions, and may delete the folder.
"""

import logging
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine import InputError
from tasks.graph.adjacency import from_edges
from tasks.graph.config import Ogb
from tasks.graph.download import download, fetching
from tasks.graph.graph import Graph, split_codes

log = logging.getLogger(__name__)

URL = "https://snap.stanford.edu/ogb/data/nodeproppred"
ARXIV_CLASSES = 40
CHUNK_ROWS = 2**20


def _names(data: Ogb) -> dict[str, str]:
    features, split = (
        ("node-feat", "time") if data.name == "ogbn-arxiv" else ("edge-feat", "species")
    )
    names = {"edges": "raw/edge", "labels": "raw/node-label", "features": f"raw/{features}"}
    names |= {"nodes": "raw/num-node-list", "edge count": "raw/num-edge-list"}
    names |= {part: f"split/{split}/{part}" for part in ("train", "valid", "test")}
    return {role: f"{name}.csv.gz" for role, name in names.items()}


def _folder(data: Ogb) -> Path:
    """As ogb names it, or as the archive does. `data.path` may also be that folder itself."""
    usual = data.path / data.name.replace("-", "_")
    folders = [usual, Path(f"{usual}_pyg"), data.path / data.name.removeprefix("ogbn-"), data.path]
    return next((each for each in folders if (each / _names(data)["features"]).exists()), usual)


def fetch(data: Ogb) -> list[Path]:
    folder, names, short = _folder(data), _names(data).values(), data.name.removeprefix("ogbn-")
    if missing := [name for name in names if not (folder / name).exists()]:
        url = f"{URL}/{short}.zip"
        advice = f"Get {url} on a machine with a network, and put what its {short}/ holds there."
        with fetching(folder, missing, advice) as scratch:
            download(url, scratch / "archive.zip")
            with zipfile.ZipFile(scratch / "archive.zip") as archive:
                for name in missing:
                    shutil.move(archive.extract(f"{short}/{name}", scratch), _made(scratch / name))
    return [folder / name for name in names]


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def read(data: Ogb) -> Graph:
    """Both graphs become undirected, as in OGB's baselines."""
    log.info(f"Converting {_folder(data)}. Later runs find the result in the cache.")
    paths = {role: _folder(data) / name for role, name in _names(data).items()}
    nodes, edge_count = (
        _whole(paths[role], np.int64, rows=1)[0, 0] for role in ("nodes", "edge count")
    )
    edges = _whole(paths["edges"], np.int32, edge_count, below=nodes).T
    if len(edges) != 2:
        raise _damaged(paths["edges"], "it should have two columns")
    if data.name == "ogbn-arxiv":
        x = _whole(paths["features"], np.float32, nodes)
        labels = _whole(paths["labels"], np.int64, nodes, below=ARXIV_CLASSES)[:, 0]
    else:
        x = _summed_edge_features(paths["features"], edges, nodes)
        labels = _whole(paths["labels"], np.int8, nodes, below=2)
    members = [_whole(paths[s], np.int64, below=nodes)[:, 0] for s in ("train", "valid", "test")]
    return Graph(
        torch.from_numpy(x),
        torch.from_numpy(labels.copy()),
        split_codes(nodes, *members),
        from_edges(edges, nodes, directed=False),
        names=list(map(str, range(labels.shape[1] if labels.ndim == 2 else ARXIV_CLASSES))),
    )


def _summed_edge_features(path: Path, edges: NDArray[Any], nodes: int) -> NDArray[np.float32]:
    sums: Any = 0
    done = 0
    for chunk in _chunks(path, np.float64, rows=edges.shape[1]):
        for ends in edges[:, done : done + len(chunk)].astype(np.intp):
            sums += np.stack([np.bincount(ends, column, nodes) for column in chunk.T], axis=1)
        done += len(chunk)
    return np.asarray(sums, np.float32)


def _whole(path: Path, dtype: Any, rows: int | None = None, below: int | None = None) -> Any:
    table = np.ascontiguousarray(np.concatenate(list(_chunks(path, dtype, rows))))
    if below and not 0 <= table.min() <= table.max() < below:
        raise _damaged(path, f"its numbers should lie from 0 to {below - 1}")
    return table


def _chunks(path: Path, dtype: Any, rows: int | None) -> Iterator[NDArray[Any]]:
    import pandas as pd

    done = 0
    try:
        with pd.read_csv(
            path, header=None, dtype=dtype, chunksize=CHUNK_ROWS, na_filter=False
        ) as file:
            for chunk in file:
                done += len(chunk)
                if rows is not None and done > rows:
                    break
                yield chunk.to_numpy()
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise _damaged(path, str(error).strip()) from None
    if rows not in (None, done):
        raise _damaged(path, f"it should have {rows:,} rows")


def _damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged: {why}. Move it away, and it is downloaded again.")


def evaluator(name: str) -> Any:
    # Unless this import fails, ogb starts a thread that asks PyPI for its latest version.
    sys.modules.setdefault("outdated", None)  # type: ignore[arg-type]
    from ogb.nodeproppred import Evaluator

    return Evaluator(name)
