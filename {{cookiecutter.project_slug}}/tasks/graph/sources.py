"""From the `data` section to a graph, by way of the cache."""

from functools import partial
from pathlib import Path

from tasks._files.cache import cached
from tasks._files.table import CODE
from tasks.graph import csv_files, ogb_files, planetoid
from tasks.graph.config import Csv, Data, Ogb, Planetoid
from tasks.graph.graph import Graph

_CONVERTERS = ("adjacency", "csv_*", "graph", "ogb_files", "planetoid")


def load_graph(data: Data) -> Graph:
    """Downloads and converts what is still missing."""
    if isinstance(data, Ogb):
        files, read = ogb_files.fetch(data), partial(ogb_files.read, data)
    elif isinstance(data, Planetoid):
        files, read = planetoid.fetch(data), partial(planetoid.read, data)
    elif isinstance(data, Csv):
        files, read = csv_files.files(data), partial(csv_files.read, data)
    else:
        files, read = [], partial(planetoid.karate)
    settings = data.model_dump(exclude=set(Data.model_fields) - {"name"})
    own = (path for name in _CONVERTERS for path in Path(__file__).parent.glob(f"{name}.py"))
    code = [*CODE, *sorted(own)]
    return Graph.from_cache(cached(files, settings, code, lambda: read().to_cache()))
