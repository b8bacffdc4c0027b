"""The user's own graph: a CSV file of nodes and one of edges, with any ids."""

import logging
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine import InputError
from tasks._files.layout import plain
from tasks._files.numbers import MISSING
from tasks._files.table import Table
from tasks.graph.adjacency import Adjacency, from_edges
from tasks.graph.config import Csv
from tasks.graph.graph import NO_SPLIT, SPLITS, Graph

log = logging.getLogger(__name__)

INDEX = "unnamed"  # a first column without a name: the ids, unless another has them
ID_NAMES = ("id", "node", "node_id")
END_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination"))
SPLIT_WORDS = {"train": 0, "training": 0, "test": 2, "testing": 2, "": NO_SPLIT}
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation", "dev"], 1)
MAX_CATEGORIES = 256
RANDOM_FEATURES = 64

Encoding = list[dict[str, Any]]  # for each column: its categories, or its mean and deviation


def files(data: Csv) -> list[Path]:
    if data.path.is_file():
        raise InputError(f"data.path must be the folder that holds {data.nodes} and {data.edges}.")
    return [data.path / data.nodes, data.path / data.edges]


def read(data: Csv) -> Graph:
    names = [data.target] if isinstance(data.target, str) else data.target
    table = Table(files(data)[0], data, expected=names[0], index=INDEX)
    targets = [table.find(name, "data.target") for name in names]
    id_name, ids = node_ids(table, data.id)
    split = table.find(data.split, "data.split") if data.split else "split"
    for name in data.categorical:
        table.find(name, "data.categorical")
    unused = {
        INDEX,
        id_name,
        split,
        *targets,
        *(table.find(name, "data.drop") for name in data.drop),
    }
    if id_name in targets:
        raise InputError(f"{table.path}: {id_name} is the target. Name the ids with data.id.")
    encoding = [_encoding(table, column) for column in table.columns if column not in unused]
    log.info(
        f"Node features: {', '.join(e['column'] for e in encoding) or 'none, so random ones'}."
    )

    if isinstance(data.target, str):
        cells = table.text(targets[0])
        classes = sorted(set(cells) - {""})
        numbers = {name: number for number, name in enumerate(classes)}
        labels = np.array([numbers.get(cell, -1) for cell in cells])
        if odd := [name for name in classes if name.lower() in MISSING]:
            log.warning(f"{odd[0]} counts as a class. If it means no label, see data.missing.")
        if len(classes) < 2:
            raise InputError(f"{table.path}: column {targets[0]} must hold two classes or more.")
    else:
        classes, labels = targets, np.stack([_zero_or_one(table, t) for t in targets], axis=1)
    known: Any = (labels.reshape(len(ids), -1) >= 0).any(axis=1)
    if split in table.columns:
        codes = _given_split(table, split, known)
    else:
        codes = _random_split(data, labels, known)
    for code, name in enumerate(SPLITS[:2]):
        if not (codes == code).any():
            raise InputError(
                f"{table.path}: none of the {known.sum()} labelled nodes is in {name}."
            )
    x, adjacency = _features(table, encoding, ids), _edges(data, ids)
    return Graph(
        x, torch.from_numpy(labels), torch.from_numpy(codes), adjacency, classes, ids, encoding
    )


def read_like(data: Csv, encoding: Encoding, names: list[str]) -> Graph:
    """For prediction: the files as they are now, encoded as in training. They need no labels."""
    table = Table(
        files(data)[0], data, expected=encoding[0]["column"] if encoding else data.id, index=INDEX
    )
    _, ids = node_ids(table, data.id)
    unknown = torch.full((len(ids),), NO_SPLIT)
    return Graph(_features(table, encoding, ids), unknown, unknown, _edges(data, ids), names, ids)


def id_column(table: Table, name: str | None) -> str:
    if name:
        return table.find(name, "data.id")
    return next((each for each in ID_NAMES if each in table.columns), table.columns[0])


def node_ids(table: Table, name: str | None) -> tuple[str, list[str]]:
    column = id_column(table, name)
    ids, rows = table.text(column), dict[str, int]()
    if not ids:
        raise InputError(f"{table.path} has no nodes.")
    for row, node in enumerate(ids):
        if not node:
            raise table.error(row, column, "is no id, and each node needs one. See data.id")
        if rows.setdefault(node, row) != row:
            raise table.error(
                row, column, f"is the id of row {table.lines[rows[node]]} too. See data.id"
            )
    return column, ids


def _edges(data: Csv, ids: list[str]) -> Adjacency:
    def is_edge(cells: list[str]) -> bool:
        is_named = data.ends or any(set(pair) <= set(map(plain, cells)) for pair in END_NAMES)
        return not is_named and any(cell in numbers for cell in cells[:2])

    numbers = {node: number for number, node in enumerate(ids)}
    table = Table(files(data)[1], data, data.ends[0] if data.ends else None, is_data=is_edge)
    usual = (pair for pair in END_NAMES if set(pair) <= set(table.columns))
    ends = [table.find(name, "data.ends") for name in data.ends or next(usual, table.columns[:2])]
    if len(ends) < 2:
        raise InputError(f"{table.path} needs two columns. If it has them, set data.sep.")
    if rest := [column for column in table.columns if column not in ends]:
        log.warning(
            f"{table.path}: edges have no features or weights here, so {rest[0]} is unused."
        )
    edges = np.array([[numbers.get(n, -1) for n in table.text(end)] for end in ends], np.int32)
    if (strays := np.flatnonzero((edges < 0).any(axis=0))).size:
        more = f", and {len(strays) - 1} more rows have such an end" if strays[1:].size else ""
        column = ends[int(edges[0, strays[0]] >= 0)]
        raise table.error(strays[0], column, f"is not a node in {data.nodes}{more}")
    return from_edges(edges, len(ids), data.directed)


def _encoding(table: Table, column: str) -> dict[str, Any]:
    if table.is_numeric(column):
        values = table.numbers(column)
        values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        return {"column": column, "mean": float(values.mean()), "std": float(values.std()) or 1.0}
    counts = Counter(filter(None, table.text(column)))
    if len(counts) > MAX_CATEGORIES:
        raise InputError(
            f"{table.path}: column {column} has {len(counts):,} different texts, too many to be "
            "categories. List it in data.drop."
        )
    return {"column": column, "categories": sorted(counts)}


def _features(table: Table, encoding: Encoding, ids: list[str]) -> torch.Tensor:
    """Numbers are standardised, and a missing one is the mean. Texts are one-hot."""
    blocks: list[NDArray[Any]] = []
    for each in encoding:
        column = table.find(each["column"], "a feature of the model")
        if "categories" in each:
            cells = np.array(table.text(column), dtype=object)
            blocks += [cells == category for category in each["categories"]]
        else:
            blocks.append(np.nan_to_num((table.numbers(column) - each["mean"]) / each["std"]))
    if not blocks:  # a fixed vector for each id lets the layers tell neighbourhoods apart
        seeds = (np.random.default_rng(zlib.crc32(node.encode())) for node in ids)
        blocks = list(np.array([rng.normal(size=RANDOM_FEATURES) for rng in seeds]).T)
    return torch.from_numpy(np.stack(blocks, axis=1, dtype=np.float32))


def _zero_or_one(table: Table, column: str) -> NDArray[np.int8]:
    values = table.numbers(column)
    if (wrong := ~np.isnan(values) & (values != 0) & (values != 1)).any():
        raise table.error(int(wrong.argmax()), column, "is not 0, 1 or empty")
    return np.nan_to_num(values, nan=-1).astype(np.int8)


def _given_split(table: Table, column: str, known: NDArray[Any]) -> NDArray[np.int8]:
    words = [cell.lower() for cell in table.text(column)]
    if wrong := [row for row, word in enumerate(words) if word not in SPLIT_WORDS]:
        raise table.error(wrong[0], column, "is not train, val, test or empty")
    return np.where(known, [SPLIT_WORDS[word] for word in words], NO_SPLIT).astype(np.int8)


def _random_split(data: Csv, labels: NDArray[Any], known: NDArray[Any]) -> NDArray[np.int8]:
    """Each class gives its share, and keeps a node for training."""
    codes = np.full(len(labels), NO_SPLIT, np.int8)
    shuffled = np.random.default_rng(data.split_seed).permutation(np.flatnonzero(known))
    classes = labels[shuffled] if labels.ndim == 1 else np.zeros(len(shuffled))
    for members in (shuffled[classes == each] for each in np.unique(classes)):
        val = min(len(members) - 1, max(1, round(len(members) * data.val_fraction)))
        test = min(len(members) - 1 - val, round(len(members) * data.test_fraction))
        codes[members], codes[members[:val]], codes[members[val : val + test]] = 0, 1, 2
    return codes
