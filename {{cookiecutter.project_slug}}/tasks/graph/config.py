"""The graph task's keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from engine import Section, Select
from tasks._files.config import CsvFormat, FilesConfig, SplitKeys

Share = Annotated[float, Field(ge=0, lt=1)]


class Data(Section):
    name: str
    parts: PositiveInt = 1
    """Train on this many random parts of the graph, drawn anew each epoch; 1 is full-batch."""
    eval_parts: PositiveInt = 1
    """Above 1, evaluate on parts too. That drops most edges, and changes the scores."""


class Karate(Data):
    name: Literal["karate"] = "karate"


class Planetoid(Data):
    name: Literal["cora", "citeseer", "pubmed"] = "cora"
    path: Path = Path("data")
    """Holds Cora/raw/ and so on."""


class Ogb(Data):
    name: Literal["ogbn-proteins", "ogbn-arxiv"] = "ogbn-proteins"
    path: Path = Path("data")
    """Holds ogbn_proteins/ or ogbn_arxiv/."""


class Csv(Data, SplitKeys, CsvFormat):
    name: Literal["csv"] = "csv"
    path: Path
    """The folder of the two files."""
    nodes: str = "nodes.csv"
    """A row for each node. Its other columns are the features."""
    edges: str = "edges.csv"
    """The file of edges."""
    edge_format: Literal["list", "matrix", "edge_index"] | None = None
    """A row for each edge, an adjacency matrix, or a column for each edge; null finds it."""
    id: str | None = None
    """The nodes' id column; null takes one named id or node, or else the first."""
    ends: tuple[str, str] | None = None
    """The edges' two columns; null takes source and target, or else the first two."""
    directed: bool | None = None
    """With true, messages pass from the first end to the second only. null adds the reverse edges,
    as false does, but stops if the file seems to be directed."""
    weight: str | None = None
    """The edges' column of weights, such as weight, or 3 without a header; null weighs all as 1."""
    merge_weights: Literal["sum", "mean", "max"] | None = None
    """How the weights of a repeated edge combine; with null they must be equal, and count once."""
    target: str | Annotated[tuple[str, ...], Field(min_length=1)] = "label"
    """The column of classes; or, for multi-label, a list of columns of 0 and 1."""
    drop: tuple[str, ...] = ()
    """Columns of the nodes that are no features."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Of the labelled nodes, in a random split."""
    test_fraction: Share = 0.2
    """Likewise."""
    split_seed: NonNegativeInt = 0
    """Apart from seed, so that runs of different seeds are scored on the same nodes."""

    @model_validator(mode="after")
    def _leaves_training_data(self) -> Self:
        if self.val_fraction + self.test_fraction >= 1:
            raise ValueError("val_fraction and test_fraction leave nothing to train on")
        if self.merge_weights and self.weight is None:
            raise ValueError("merge_weights needs data.weight, the column of weights")
        if self.ends and self.ends[0] == self.ends[1]:
            raise ValueError("ends must name two different columns")
        return self


class Model(Section):
    name: Literal["gcn", "sage", "gat"] = "gcn"
    """The kind of layer; see make_layer in tasks/graph/model.py."""
    hidden: PositiveInt = 64
    """The width between layers."""
    layers: PositiveInt = 2
    """Rounds of message passing."""
    dropout: Share = 0.5
    """Between layers."""
    input_dropout: Share = 0.0
    """Of the node features."""
    batch_norm: bool = False
    """Between layers."""
    residual: bool = False
    """Add each layer's input to its output, which keeps a deep network trainable."""


def is_multi_label(data: Data) -> bool:
    return data.name == "ogbn-proteins" or isinstance(getattr(data, "target", None), tuple)


class GraphConfig(FilesConfig):
    data: Karate | Planetoid | Ogb | Csv = Karate()
    model: Model = Model()

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A batch is one part, and the metric follows from the labels."""
        data, loader, select = (given.get(key) for key in ("data", "loader", "select"))
        if loader and "batch_size" not in loader.model_fields_set:
            given["loader"] = loader.model_copy(update={"batch_size": 1})
        is_stored = isinstance(data, Csv) and "format_version" in given
        if data and is_stored and "directed" not in data.model_fields_set:  # as it was released
            given["data"] = data.model_copy(update={"directed": False})
        if data and select and "metric" not in select.model_fields_set:
            metric = "val/rocauc" if is_multi_label(data) else "val/accuracy"
            given["select"] = Select(metric=metric, **select.model_dump(exclude_unset=True))
        return given

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        known = ["val/loss", "val/rocauc" if is_multi_label(self.data) else "val/accuracy"]
        if self.select.metric not in known:
            raise ValueError(f"select.metric must be {' or '.join(known)} for this data")
        if self.hardware.strategy == "dp":
            raise ValueError(
                "hardware.strategy dp cannot cut a graph between cards. Use ddp, with data.parts "
                "and loader.batch_size of at least hardware.devices"
            )
        return self
