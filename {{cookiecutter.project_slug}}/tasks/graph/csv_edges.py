"""The user's file of edges, with their weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks._files.layout import plain
from tasks._files.table import Table, appearance
from tasks.graph.adjacency import Adjacency, from_edges
from tasks.graph.config import Csv

END_NAMES = (("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination"))


def edge_table(data: Csv, ids: list[str]) -> Table:
    """Open the file. Its first row is an edge unless it names columns, whatever the nodes have."""
    nodes = set(map(appearance, ids))
    by_position = not data.header and all(e.isdecimal() and e != "0" for e in data.ends or ())
    named = None if by_position else data.ends

    def is_edge(cells: list[str]) -> bool:
        if named or any(set(pair) <= set(map(plain, cells)) for pair in END_NAMES):
            return False
        is_numbers = all(map(str.isdecimal, cells[:2])) and cells[:2] != ["0", "1"]  # as pandas'
        return is_numbers or any(appearance(cell) in nodes for cell in cells[:2])

    format = data.model_copy(update={"header": data.header or None})
    return Table(data.path / data.edges, format, named[0] if named else None, is_data=is_edge)


def read_edges(table: Table, data: Csv, ids: list[str]) -> Adjacency:
    weight = None if data.weight is None else table.find(data.weight, "data.weight")
    usual = (pair for pair in END_NAMES if set(pair) <= set(table.columns))
    ends = [table.find(name, "data.ends") for name in data.ends or next(usual, table.columns[:2])]
    if len(ends) < 2:
        raise InputError(f"{table.path} needs two columns. If it has them, set data.sep.")
    if weight in ends:
        raise InputError(
            f"{table.path}: column {weight} holds nodes. See data.weight and data.ends."
        )
    if rest := [column for column in table.columns if column not in (*ends, weight)]:
        hint = f" For weights, set data.weight={'weight' if 'weight' in rest else 'COLUMN'}."
        table.warn(f"{table.path}: unused columns: {', '.join(rest)}.{'' if weight else hint}")
    if "type" in rest and not data.directed and "Directed" in table.text("type"):  # from Gephi
        table.warn(f"{table.path}: Directed edges are read as undirected. See data.directed.")

    numbers = {node: number for number, node in enumerate(ids)}
    edges = np.array([[numbers.get(n, -1) for n in table.text(end, ids)] for end in ends], np.int32)
    if (strays := np.flatnonzero((edges < 0).any(axis=0))).size:
        more = f", and {len(strays) - 1} more rows have such an end" if strays[1:].size else ""
        column = ends[int(edges[0, strays[0]] >= 0)]
        raise table.error(strays[0], column, f"is not a node in {data.nodes}{more}")
    if weight is None:
        return from_edges(edges, len(ids), data.directed)
    sources, targets = edges if data.directed else np.sort(edges, axis=0)
    firsts, weights = _weights(table, weight, data, sources.astype(np.int64) * len(ids) + targets)
    return from_edges(edges[:, firsts], len(ids), data.directed, weights)


def _weights(
    table: Table, column: str, data: Csv, keys: NDArray[np.int64]
) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """Return the first row of each edge, and its weight. The rows of one edge share a key."""
    values = table.numbers(column)
    if (wrong := ~((values >= 0) & (values < 1e30))).any():
        raise table.error(int(wrong.argmax()), column, "is not a weight from 0 to 1e30")
    _, firsts, edge, counts = np.unique(keys, True, True, True)
    weights: NDArray[Any] = values[firsts]
    if data.merge_weights == "max":
        np.maximum.at(weights, edge, values)
    elif data.merge_weights:
        weights = np.bincount(edge, values) / (counts if data.merge_weights == "mean" else 1)
    elif (differs := values != weights[edge]).any():
        row = int(differs.argmax())
        raise table.error(
            row,
            column,
            f"is not the weight that row {table.lines[firsts[edge[row]]]} gives the same edge. Set "
            "data.merge_weights to sum, mean or max"
            + ("" if data.directed else ", or data.directed if the direction matters"),
        )
    elif repeats := len(values) - len(weights):
        table.warn(
            f"{table.path}: {repeats:,} row(s) repeat an edge and its weight, and add nothing. "
            "See data.merge_weights."
        )
    return firsts, weights.astype(np.float32)
