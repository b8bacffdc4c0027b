"""The user's own graph: a CSV file of nodes and one of edges, with any ids."""

import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine import InputError
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.graph.config import Csv
from tasks.graph.csv_edges import read_edges
from tasks.graph.csv_ids import whole
from tasks.graph.csv_labels import read_classes, read_split, zero_or_one
from tasks.graph.graph import NO_SPLIT, SPLITS, Graph

INDEX = "unnamed"  # a first column without a name: the ids, unless another has them
ID_NAMES = ("id", "node", "node_id")
MAX_CATEGORIES = 256
RANDOM_FEATURES = 64

Encoding = list[dict[str, Any]]  # for each column: its categories, or its mean and deviation


def files(data: Csv) -> list[Path]:
    if data.path.is_file():
        raise InputError(f"data.path must be the folder that holds {data.nodes} and {data.edges}.")
    return [data.path / data.nodes, data.path / data.edges]


def read(data: Csv) -> Graph:
    names = [data.target] if isinstance(data.target, str) else data.target
    table = _node_table(data, names[0])
    if not table.has_header and data.target == "label" and len(table.columns) == 2:
        names = ["2"]
    targets = [table.find(name, "data.target") for name in names]
    id_name, ids = node_ids(table, data.id)
    for name in data.categorical:
        table.find(name, "data.categorical")
    dropped = [table.find(name, "data.drop") for name in data.drop]
    if id_name in targets:
        raise InputError(f"{table.path}: {id_name} is the target. Name the ids with data.id.")

    if isinstance(data.target, str):
        classes, labels = read_classes(table, targets[0])
    else:
        classes, labels = targets, np.stack([zero_or_one(table, t) for t in targets], axis=1)
    codes, of_split = read_split(table, data, labels, [INDEX, id_name, *targets])
    for code, name in enumerate(SPLITS[:2]):
        if not (codes == code).any():
            raise InputError(f"{table.path}: none of the labelled nodes is in {name}.")
    unused = {INDEX, id_name, *targets, *dropped, *of_split}
    columns = [c for c in table.columns if c not in unused and not _holds_names(table, c)]
    has_values = any(any(table.text(column)) for column in columns)
    encoding = [_encoding(table, column) for column in columns if has_values]
    features = ", ".join(each["column"] for each in encoding) or "none, so random ones"
    x, edges = _features(table, encoding, ids), read_edges(data, ids)
    y, splits = torch.from_numpy(labels), torch.from_numpy(codes)
    graph = Graph(x, y, splits, edges.adjacency, classes, ids, encoding)
    graph.summary = f"{table.summary}\n{edges.summary}\nNode features: {features}."
    graph.notes = [*table.notes, *edges.notes]
    return graph


def read_like(data: Csv, encoding: Encoding, names: list[str]) -> Graph:
    """For prediction: the files as they are now, encoded as in training. They need no labels."""
    table = _node_table(data, encoding[0]["column"] if encoding else data.id)
    table.usual_units = {each["column"]: each["unit"] for each in encoding if "unit" in each}
    _, ids = node_ids(table, data.id)
    unknown = torch.full((len(ids),), NO_SPLIT)
    adjacency = read_edges(data, ids).adjacency
    return Graph(_features(table, encoding, ids), unknown, unknown, adjacency, names, ids)


def _node_table(data: Csv, expected: str | None) -> Table:
    def is_node(cells: list[str]) -> bool:
        """Many public graphs come with a bare list of numbered nodes and their labels."""
        is_bare = data.header is None and data.target == "label" != plain(cells[-1])
        return is_bare and len(cells) <= 2 and whole(cells[0]).isdecimal()

    return Table(files(data)[0], data, expected, is_node, INDEX)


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


def _holds_names(table: Table, column: str) -> bool:
    """Tell whether nearly each node has a text of its own, which says nothing about another."""
    if table.is_numeric(column) or column in map(plain, table.format.categorical):
        return False
    cells = list(filter(None, table.text(column)))
    if is_names := len(set(cells)) > max(10, 0.9 * len(cells)):
        table.warn(
            f"{table.path}: column {column} holds names, so it is no feature. List it in "
            "data.drop, or to use it, in data.categorical."
        )
    return is_names


def _encoding(table: Table, column: str) -> dict[str, Any]:
    if table.is_numeric(column):
        values = table.numbers(column)
        values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
        scale = {"column": column, "mean": float(values.mean()), "std": float(values.std()) or 1.0}
        return scale | ({"unit": table.units[column]} if column in table.units else {})
    counts = Counter(filter(None, table.text(column)))
    if len(counts) > MAX_CATEGORIES:
        raise InputError(
            f"{table.path}: column {column} has {len(counts):,} different texts, too many to be "
            "categories. List it in data.drop."
        )
    table.warn_of_twins(column, sorted(counts))
    return {"column": column, "categories": sorted(counts)}


def _features(table: Table, encoding: Encoding, ids: list[str]) -> torch.Tensor:
    """Numbers are standardised, and a missing one is the mean. Texts are one-hot."""
    blocks: list[NDArray[Any]] = []
    for each in encoding:
        column = table.find(each["column"], "a feature of the model")
        if "categories" in each:
            cells = np.array(table.text(column, each["categories"]), dtype=object)
            blocks += [cells == category for category in each["categories"]]
        else:
            blocks.append(np.nan_to_num((table.numbers(column) - each["mean"]) / each["std"]))
    if not blocks:  # a fixed vector for each id lets the layers tell neighbourhoods apart
        seeds = (np.random.default_rng(zlib.crc32(node.encode())) for node in ids)
        blocks = list(np.array([rng.normal(size=RANDOM_FEATURES) for rng in seeds]).T)
    return torch.from_numpy(np.stack(blocks, axis=1, dtype=np.float32))
