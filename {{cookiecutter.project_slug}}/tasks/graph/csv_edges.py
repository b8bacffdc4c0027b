"""The user's file of edges, with their weights."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.table import Table
from tasks.graph.adjacency import Adjacency, from_edges
from tasks.graph.config import Csv
from tasks.graph.csv_ends import DIRECTED, edge_table, find_ends, stem
from tasks.graph.csv_ids import Ids
from tasks.graph.csv_matrices import Wide, read_wide


class Edges(NamedTuple):
    adjacency: Adjacency
    summary: str
    notes: list[str]


def read_edges(data: Csv, names: list[str]) -> Edges:
    ids = Ids(names)
    if wide := read_wide(data, ids):
        return _of_wide(wide, data, len(names))
    table = edge_table(data, ids)
    weight = None if data.weight is None else table.find(data.weight, "data.weight")
    ends = find_ends(table, data, ids, weight)
    if len(ends) < 2:
        raise InputError(f"{table.path} needs two columns. If it has them, set data.sep.")
    if weight in ends:
        raise InputError(
            f"{table.path}: column {weight} holds nodes. See data.weight and data.ends."
        )
    if rest := [column for column in table.columns if column not in (*ends, weight)]:
        hint = f" For weights, set data.weight={'weight' if 'weight' in rest else 'COLUMN'}."
        table.warn(f"{table.path}: unused columns: {', '.join(rest)}.{'' if weight else hint}")

    edges = np.array([ids.numbers(table.text(end, names)) for end in ends])
    if (strays := np.flatnonzero((edges < 0).any(axis=0))).size:
        more = f", and {len(strays) - 1} more rows have such an end" if strays[1:].size else ""
        column = ends[int(edges[0, strays[0]] >= 0)]
        raise table.error(strays[0], column, f"is not a node in {data.nodes}{more}")
    sign = ""
    if set(map(stem, ends)) in map(set, DIRECTED):
        sign = f"its columns are named {ends[0]} and {ends[1]}"
    if "type" in rest and "directed" in map(str.lower, set(table.text("type"))):  # as in Gephi
        sign = "its column type says Directed"
    summary = table.summary + _direction(edges, data, sign)
    weights = None
    if weight is not None:
        keys = _keys(edges if data.directed else np.sort(edges, axis=0))
        firsts, weights = _weights(table, weight, data, keys)
        edges = edges[:, firsts]
    return Edges(from_edges(edges, len(names), bool(data.directed), weights), summary, table.notes)


def _of_wide(wide: Wide, data: Csv, nodes: int) -> Edges:
    path, (form, edges, values) = data.path / data.edges, wide
    is_triangle = (edges[0] <= edges[1]).all() or (edges[0] >= edges[1]).all()
    sign = "its matrix is not symmetric" if form == "matrix" and not is_triangle else ""
    summary = f"{path} is read as data.edge_format={form}.{_direction(edges, data, sign)}"
    if data.weight is None:
        notes = [f"{path}: its weights are unused. To use them, set data.weight=weight."]
        adjacency = from_edges(edges, nodes, bool(data.directed))
        return Edges(adjacency, summary, notes if (values != 1).any() else [])
    keys = _keys(edges if data.directed else np.sort(edges, axis=0))
    firsts, weights, conflict = _merged(values, keys, data)
    if conflict:
        raise InputError(f"{path}: an edge has two different weights. {_how_to_merge(data)}.")
    return Edges(from_edges(edges[:, firsts], nodes, bool(data.directed), weights), summary, [])


def _keys(edges: NDArray[np.int32]) -> NDArray[np.int64]:
    keys: NDArray[np.int64] = edges[0].astype(np.int64) << 32 | edges[1]
    return keys


def _direction(edges: NDArray[np.int32], data: Csv, sign: str) -> str:
    """Say what becomes of one-way edges. If the file shows a `sign` of direction, ask first."""
    if data.directed:
        return " Messages pass from the first end to the second only."
    one_way = len(np.setdiff1d(_keys(edges), _keys(edges[::-1])))
    if one_way and sign and data.directed is None and data.rules > 1:
        raise InputError(
            f"{data.path / data.edges} may be directed: {sign}, and {one_way:,} edge(s) have no "
            "reverse. Set data.directed=true to keep the direction, or data.directed=false to add "
            "the reverse edges."
        )
    added = f" {one_way:,} reverse edge(s) were added; data.directed=true keeps the direction."
    return added if one_way else ""


def _weights(
    table: Table, column: str, data: Csv, keys: NDArray[np.int64]
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Return the first row of each edge, and its weight. The rows of one edge share a key."""
    values = table.numbers(column)
    if (wrong := ~((values >= 0) & (values < 1e30))).any():
        raise table.error(int(wrong.argmax()), column, "is not a weight from 0 to 1e30")
    firsts, weights, conflict = _merged(values, keys, data)
    if conflict:
        row, first = conflict
        problem = f"is not the weight that row {table.lines[first]} gives the same edge"
        raise table.error(row, column, f"{problem}. {_how_to_merge(data)}")
    if not data.merge_weights and (repeats := len(values) - len(weights)):
        table.warn(
            f"{table.path}: {repeats:,} row(s) repeat an edge and its weight, and add nothing. "
            "See data.merge_weights."
        )
    return firsts, weights


def _merged(
    values: NDArray[Any], keys: NDArray[np.int64], data: Csv
) -> tuple[NDArray[Any], NDArray[np.float32], tuple[int, int] | None]:
    """Return each edge's first place and its weight, and two places that disagree, if any do."""
    _, firsts, edge, counts = np.unique(keys, True, True, True)
    weights, conflict = values[firsts], None
    if data.merge_weights == "max":
        np.maximum.at(weights, edge, values)
    elif data.merge_weights:
        weights = np.bincount(edge, values) / (counts if data.merge_weights == "mean" else 1)
    elif (differs := values != weights[edge]).any():
        conflict = int(differs.argmax()), int(firsts[edge[differs.argmax()]])
    return firsts, weights.astype(np.float32), conflict


def _how_to_merge(data: Csv) -> str:
    other = "" if data.directed else ", or data.directed if the direction matters"
    return f"Set data.merge_weights to sum, mean or max{other}"
