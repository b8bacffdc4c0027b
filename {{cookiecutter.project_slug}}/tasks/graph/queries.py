"""Which nodes an INPUT of predict.py means."""

import logging
import os
from pathlib import Path

from engine import InputError
from tasks._files.table import Table, appearance
from tasks.graph import csv_files
from tasks.graph.config import Csv, Data

log = logging.getLogger(__name__)


def nodes_named(text: str, numbers: dict[str, int], data: Data) -> list[int]:
    """`numbers` gives the position of each id."""
    if text in numbers:
        return [numbers[text]]
    if text == "all":
        return list(numbers.values())
    looks = {appearance(node): number for node, number in numbers.items()}
    if appearance(text) in looks:
        return [looks[appearance(text)]]
    if not os.path.isfile(path := Path(os.path.expanduser(text))):
        raise InputError(f"{text!r} is not a node's id, a CSV file of ids, or the word all.")

    def is_node(cells: list[str]) -> bool:
        return len(cells) == 1 and (appearance(cells[0]) in looks or cells[0].isdecimal())

    keys = data.model_copy(update={"header": None}) if isinstance(data, Csv) else Csv(path=path)
    table = Table(path, keys, keys.id, is_data=is_node, index=csv_files.INDEX)
    column = csv_files.id_column(table, keys.id if table.has_header else None)
    nodes = table.text(column, numbers)
    if strays := [row for row, node in enumerate(nodes) if node not in numbers]:
        raise table.error(strays[0], column, "is not a node of the graph")
    log.info(f"{path}: {len(nodes):,} ids in column {column}.")
    return [numbers[node] for node in nodes]
