"""Which row of a list of edges is its header, and which two columns hold the ends."""

import re

import numpy as np

from engine import InputError
from tasks._files.layout import plain
from tasks._files.table import Table
from tasks.graph.config import Csv
from tasks.graph.csv_ids import Ids, is_count, whole

USUAL = [("source", "target"), ("src", "dst"), ("from", "to"), ("source", "destination")]
DIRECTED = [("from", "to"), ("sender", "receiver"), ("sender", "recipient"), ("payer", "payee")]
DIRECTED += [("follower", "followee"), ("citing", "cited"), ("caller", "callee")]
_PAIRS = [*USUAL, *DIRECTED, ("src", "tgt"), ("src", "dest"), ("1", "2")]
_NO_END = re.compile(r"(edge|link|row)_?(id|no|index)?|eid|#|unnamed.*|weight|type|label|time.*")


def edge_table(data: Csv, ids: Ids) -> Table:
    """Open the file. Its first row is an edge unless it names columns, whatever the nodes have."""
    by_position = not data.header and all(e.isdecimal() and e != "0" for e in data.ends or ())
    named = None if by_position else data.ends

    def is_edge(cells: list[str]) -> bool:
        if named or any(set(pair) <= set(map(plain, cells)) for pair in USUAL):
            return False
        if data.rules > 1 and (is_count(cells) and data.header or not cells[0]):
            return False
        is_numbers = all(whole(cell).isdecimal() for cell in cells[:2]) and cells[:2] != ["0", "1"]
        return is_numbers or bool((ids.numbers(cells[:2]) >= 0).any())

    # A hub's number may well be the sum of some others.
    keys = data.model_copy(update={"header": data.header or None, "keep_totals": True})
    table = Table(data.path / data.edges, keys, named[0] if named else None, is_edge)
    is_open = data.rules > 1 and data.header is None and not (table.has_header or data.ends)
    if is_open and _has_numbered_header(table, data):
        return edge_table(data.model_copy(update={"header": True}), ids)
    return table


def _has_numbered_header(table: Table, data: Csv) -> bool:
    """Tell pandas' header 0,1 from the edge between those nodes, or stop if it could be either."""
    is_like_pandas = table.sep != " " and table.header_line == 1
    if not (is_like_pandas and is_count([table.text(each)[0] for each in table.columns])):
        return False
    first, second, *others = (table.text(column)[1:] for column in table.columns)
    if data.weight in ("2", "3") and len(others) == 1:
        return data.weight == "2"
    if others[1:] or (others and not any(map(str.isdecimal, others[0]))):
        return True
    pairs = {("0", "1")} if data.directed else {("0", "1"), ("1", "0")}
    if not pairs.isdisjoint(zip(first, second, strict=True)):
        return ("0", "1") in zip(first, second, strict=True) and bool(others)
    raise InputError(
        f"{table.path}: row 1 may be an edge from node 0 to node 1, or the header that pandas "
        "writes. Set data.ends=[1,2] if it is an edge, or data.ends=[0,1] if it is the header."
    )


def find_ends(table: Table, data: Csv, ids: Ids, weight: str | None) -> list[str]:
    usual = next((pair for pair in USUAL if set(pair) <= set(table.columns)), None)
    if data.ends or usual or data.rules == 1:
        return [table.find(name, "data.ends") for name in data.ends or usual or table.columns[:2]]
    stems = {stem(column): column for column in table.columns if not column.isdecimal()}
    if pair := next((pair for pair in _PAIRS if set(pair) <= set(stems)), None):
        return [stems[name] for name in pair]
    columns = [c for c in table.columns if c != weight and not _NO_END.fullmatch(c)]
    columns = columns if columns[1:] else table.columns
    return _first_two(table, columns, ids) if columns[2:] else columns


def stem(column: str) -> str:
    """Return `from` for a name such as FromNodeId or from_account."""
    return re.sub(r"node|vertex|id(?=$|_|\d)|account|user|[_#:]", "", column)


def _first_two(table: Table, columns: list[str], ids: Ids) -> list[str]:
    """Return the first columns of nodes, or stop if they may well hold something else."""
    cells = first, second, third = [table.text(column) for column in columns[:3]]
    loops = sum(one == other for one, other in zip(first, second, strict=True))
    is_monotone = len({*first, *second}) <= 2 or loops > len(table) / 2
    is_wide = not table.has_header and len(columns) > max(10, len(table))
    if is_wide or (len(columns) > 3 and len(table) > 4 and is_monotone):
        raise InputError(
            f"{table.path} looks like a matrix, but has no row and column for each of the "
            f"{len(ids.names):,} nodes. If each row is an edge, name its columns in data.ends."
        )
    shares = [np.mean(ids.numbers(list({*each} - {""} or {""})) >= 0) for each in cells]
    a, b, c = columns[:3]
    if shares[0] < 0.5 and shares[1] == shares[2] == 1:
        return [b, c]
    if len(set(first)) == len(first) > 3 and len(set(third)) > 1 and shares[1] == shares[2] == 1:
        raise InputError(
            f"{table.path}: column {a} may number the edges. If so, set data.ends=[{b},{c}]. If it "
            f"holds nodes, set data.ends=[{a},{b}]. Each row must be one edge."
        )
    return [a, b]
