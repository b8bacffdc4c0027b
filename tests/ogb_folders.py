"""Generated graphs, written in the layout of OGB's downloads."""

import gzip
from pathlib import Path

import numpy as np

PROTEINS_NODES, PROTEINS_EDGES = 132_534, 39_561_252


def random_edges(nodes, edges, rng):
    """Distinct pairs, with skewed degrees and no locality that a cache could profit from."""
    share = np.cumsum(rng.lognormal(0, 0.8, nodes))
    urn = np.searchsorted(share / share[-1], np.linspace(0, 1, 32 * nodes, endpoint=False))
    codes = np.empty(0, np.int64)
    while len(codes) < edges:
        ends = urn[rng.integers(len(urn), size=(2, (edges - len(codes)) * 11 // 10 + 8))]
        low, high = ends.min(0), ends.max(0)
        codes = np.sort(np.concatenate([codes, (low * nodes + high)[low < high]]))
        codes = codes[np.diff(codes, prepend=-1) > 0]
    codes = np.delete(codes, rng.choice(len(codes), len(codes) - edges, replace=False))
    return np.stack(np.divmod(codes, nodes), axis=1).astype(np.int32)


def proteins(nodes, edges):
    """Edge features in thousandths and labels, both from hidden traits of the nodes."""
    rng = np.random.default_rng(0)
    pairs = random_edges(nodes, edges, rng)
    traits = (rng.random((nodes, 8)) ** 4 * 499).astype(np.int16)
    logits = (traits - traits.mean(0)) / traits.std(0) @ rng.normal(size=(8, 112))
    labels = (logits + rng.normal(size=logits.shape) > 2).astype(np.int8)
    return pairs, traits[pairs[:, 0]] + traits[pairs[:, 1]] + 1, labels


def splits(nodes):
    parts = np.split(np.arange(nodes), [nodes * 65 // 100, nodes * 81 // 100])
    return dict(zip(["train", "valid", "test"], parts, strict=True))


def write_proteins(root, pairs, features, labels):
    files = {"edge": pairs, "node-label": labels, "node_species": np.arange(len(labels)) % 8}
    folder = _write_folder(Path(root, "ogbn_proteins"), "species", files)
    _write(folder / "raw/edge-feat.csv.gz", features, decimals=3)
    return folder


def write_arxiv(root, nodes=200, edges=900):
    """Directed edges, some of them in both directions."""
    rng = np.random.default_rng(0)
    pairs, labels = random_edges(nodes, edges, rng), rng.integers(40, size=nodes)
    pairs = np.concatenate([pairs[50:], pairs[:100, ::-1]])
    files = {"edge": pairs, "node-label": labels, "node_year": 2000 + np.arange(nodes) // 10}
    folder = _write_folder(Path(root, "ogbn_arxiv"), "time", files)
    features = rng.integers(300, size=(nodes, 128)) + 600 * (np.arange(128) % 40 == labels[:, None])
    _write(folder / "raw/node-feat.csv.gz", features, decimals=3)
    return folder


def _write_folder(folder, split, files):
    nodes = len(files["node-label"])
    files |= {"num-node-list": np.array([nodes]), "num-edge-list": np.array([len(files["edge"])])}
    for name, table in files.items():
        _write(folder / "raw" / f"{name}.csv.gz", table)
    for name, rows in splits(nodes).items():
        _write(folder / "split" / split / f"{name}.csv.gz", rows)
    (folder / "processed").mkdir()
    (folder / "RELEASE_v1.txt").write_text("# Release note\n")
    return folder


def _write(path, table, decimals=0):
    """Whole numbers, or thousandths, as text of a fixed width: savetxt would take half an hour."""
    table = table.reshape(len(table), -1)
    digits = max(len(str(table.max())), decimals + 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for start in range(0, len(table), 500_000):
            block = table[start : start + 500_000]
            text = [block // 10**place % 10 + ord("0") for place in reversed(range(digits))]
            if decimals:
                text.insert(-decimals, np.full_like(block, ord(".")))
            cells = np.stack([*text, np.full_like(block, ord(","))], axis=2).astype(np.uint8)
            cells[:, -1, -1] = ord("\n")
            file.write(cells.tobytes())
