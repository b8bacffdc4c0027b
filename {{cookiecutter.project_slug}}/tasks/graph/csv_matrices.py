"""Files of edges that are no list of rows: an adjacency matrix, and PyG's edge_index."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import InputError
from tasks._files.opening import open_table
from tasks.graph.config import Csv
from tasks.graph.csv_ids import Ids, is_count, whole

NARROW = 3  # A file of so few columns is a list, unless data.edge_format says otherwise.


class Wide(NamedTuple):
    form: str
    edges: NDArray[np.int32]  # [2, edges]
    weights: NDArray[np.float64]


def read_wide(data: Csv, ids: Ids) -> Wide | None:
    """Read the file of edges if it has one of these forms."""
    path, form = data.path / data.edges, data.edge_format
    if form == "list" or (not form and (data.ends or data.rules == 1)):
        return None
    cells = _grid(data)
    if not form and cells.shape[1] <= NARROW:
        return None
    found = _edge_index(cells, ids, data) if form != "matrix" else None
    found = found or (_matrix(cells, ids, data) if form != "edge_index" else None)
    if form and not found:
        raise InputError(
            f"{path} is no {form}. A matrix has a row and a column of numbers for each node. An "
            "edge_index has a row of sources, a row of targets and perhaps a row of weights."
        )
    if found and not ((found.weights >= 0) & (found.weights < 1e30)).all():
        raise InputError(f"{path}: each weight of its {found.form} must be from 0 to 1e30.")
    return found


def _grid(data: Csv) -> NDArray[Any]:
    """Return the cells below any titles, as far as a matrix of this width could reach."""
    keys = data.model_copy(update={"header": False})
    layout = open_table(data.path / data.edges, keys, None, lambda cells: False).layout
    rest = itertools.chain([layout.header] if layout.header else [], (r for _, r in layout.rows))
    rows = list(itertools.islice(rest, 20))
    rows += itertools.islice(rest, max(map(len, rows)))
    width = max(map(len, rows))
    cells = np.array([[*map(str.strip, row), *[""] * (width - len(row))] for row in rows], object)
    is_filled = cells != ""
    is_title = (is_filled.sum(axis=1) <= width / 2) & np.isnan(_floats(cells[:, :1])[:, 0])
    first = is_title.argmin()
    return cells[first:, : np.flatnonzero(is_filled.any(axis=0)).max(initial=0) + 1]


def _edge_index(cells: NDArray[Any], ids: Ids, data: Csv) -> Wide | None:
    has_index = cells[0, 0] == ""  # pandas writes a header and an index, or a header alone.
    if has_index or (len(cells) > 2 and is_count(cells[0].tolist())):
        cells = cells[1:]
    if has_index or (ids.numbers(cells[:2, 0].tolist()) < 0).all():
        cells = cells[:, 1:]
    if len(cells) not in (2, 3) or not cells.size:
        return None
    edges = np.array([ids.numbers(row.tolist()) for row in cells[:2]])
    if (edges >= 0).mean() <= 0.5:
        return None
    for stray in cells[:2][edges < 0][:1]:
        raise InputError(
            f"{data.path / data.edges} looks like an edge_index, but {stray!r} is "
            f"not a node in {data.nodes}. If each row is an edge, set data.edge_format=list."
        )
    weights = _floats(cells[2]) if cells[2:].size else np.ones(cells.shape[1])
    return Wide("edge_index", edges, weights)


def _matrix(cells: NDArray[Any], ids: Ids, data: Csv) -> Wide | None:
    path, (height, width) = data.path / data.edges, cells.shape
    above, beside = set(map(whole, cells[0, 1:])), set(map(whole, cells[1:, 0]))
    is_labelled = len(above) == width - 1 and above == beside
    if is_labelled:
        names, values = (cells[1:, 0], cells[0, 1:]), _floats(cells[1:, 1:])
    elif height == width + 1 and (ids.numbers(cells[0].tolist()) >= 0).all():
        names, values = (cells[0], cells[0]), _floats(cells[1:])
    else:
        names, values = None, _floats(cells[1:] if is_count(cells[0].tolist()) else cells)
    is_distinct = not names or len(set(names[1])) == len(values)
    if np.isnan(values).any() or values.shape[0] != values.shape[1] or not is_distinct:
        return None
    if names:
        sources, targets = (ids.numbers(each.tolist()) for each in names)
        if (sources < 0).any() and not is_count(names[0].tolist()):
            stray = names[0][sources.argmin()]
            raise InputError(f"{path}: {stray!r} is not a node in {data.nodes}.")
    if not names or (sources < 0).any():
        _require_order(len(values), ids, data)
        sources = targets = np.arange(len(values), dtype=np.int32)
    rows, columns = values.nonzero()
    return Wide("matrix", np.array([sources[rows], targets[columns]]), values[rows, columns])


def _require_order(size: int, ids: Ids, data: Csv) -> None:
    """A matrix without names follows the file of nodes, unless its ids suggest another order."""
    path = data.path / data.edges
    if size != len(ids.names):
        raise InputError(
            f"{path} looks like a matrix of {size:,} nodes, but {data.nodes} has {len(ids.names):,}"
            ". Give it their ids as a header. If each row is an edge, set data.edge_format=list."
        )
    numbers = [int(each) for each in map(whole, ids.names) if each.isdecimal()]
    if len(numbers) == size and numbers != sorted(numbers) and not data.edge_format:
        raise InputError(
            f"{path} is a matrix without ids, and those in {data.nodes} are not in order. If its "
            "rows follow that file, set data.edge_format=matrix. If they follow the ids, sort it."
        )


def _floats(cells: NDArray[Any]) -> NDArray[np.float64]:
    """Return NaN for what is no number. An empty cell is no edge."""
    codes, texts = pd.factorize(cells.ravel())
    words = {"": "0", "false": "0", "true": "1"}
    spelt = [words.get(text.lower(), text.replace(",", ".")) for text in texts]
    numbers: NDArray[np.float64] = np.asarray(pd.to_numeric(spelt, errors="coerce"), np.float64)
    return numbers.take(np.reshape(codes, cells.shape))
