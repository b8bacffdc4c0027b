"""The graph task: what the engine's loop asks of it."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine import InputError, SupervisedTask
from tasks.graph import csv_files, ogb_files
from tasks.graph.config import Csv, GraphConfig, Ogb, is_multi_label
from tasks.graph.graph import SPLITS, Graph
from tasks.graph.model import GraphNet
from tasks.graph.parts import Inputs, Part, Parts, Targets, WholeGraph, deal, subgraph
from tasks.graph.queries import nodes_named
from tasks.graph.sources import load_graph

log = logging.getLogger(__name__)


class GraphTask(SupervisedTask):
    """A sample is one of the graph's random parts, so `loader.batch_size` counts parts."""

    config: GraphConfig

    def prepare(self) -> None:
        data, graph = self.config.data, load_graph(self.config.data)
        if 2 * max(data.parts, data.eval_parts) > len(graph.x):
            raise InputError(
                f"data.parts and data.eval_parts can be at most {len(graph.x) // 2}: "
                f"this graph has {len(graph.x)} nodes."
            )
        labels = graph.labels[graph.nodes("val")]
        if self.config.select.metric == "val/rocauc" and not _varying(labels).any():
            raise InputError(
                "No label has both values among the validation nodes, so there is no ROC-AUC. "
                "Give them more nodes, or set select.metric=val/loss."
            )

    def load_data(self) -> dict[str, Parts]:
        self.graph = graph = load_graph(self.config.data)
        if graph.summary:
            log.info(graph.summary)
        for note in graph.notes:
            log.warning(note)
        sizes = ", ".join(f"{len(graph.nodes(split)):,} {split}" for split in SPLITS)
        log.info(
            f"Graph: {len(graph.x):,} nodes ({sizes}), {len(graph.adjacency.incoming.nodes):,} "
            f"directed edges, {graph.x.shape[1]} features, {len(graph.names)} classes or labels."
        )
        self.info = {"features": graph.x.shape[1], "names": graph.names, "graph": graph.digest}
        self.info["encoding"] = graph.encoding
        self.parts = Parts(graph, self.config.data.parts, self.config.seed)
        return {"train": self.parts}

    def build_model(self) -> nn.Module:
        config, info = self.config, self.info
        weighted = isinstance(config.data, Csv) and config.data.weight is not None
        return GraphNet(config.model, info["features"], len(info["names"]), weighted)

    @cached_property
    def whole(self) -> WholeGraph:
        return WholeGraph(self.parts, torch.device(self.run.device))

    def is_on_gpu(self) -> bool:
        """Full-batch training keeps the graph there, once the checks before it are over."""
        return self.config.data.parts == 1 and self.run.device != "cpu" and self.run.step > 0

    def collate(self, samples: list[Part]) -> tuple[Inputs, Targets]:
        return self.whole.batch() if self.is_on_gpu() else self.parts.batch(samples)

    def forward(self, model: nn.Module, inputs: Inputs) -> Any:
        return model(inputs.x, inputs.adjacency)[inputs.rows]

    def loss(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Over the expected number of labels, so that each counts the same in any part."""
        labels = targets.labels
        if labels.dim() == 1:
            return nn.functional.cross_entropy(outputs, labels, reduction="sum") / targets.expected
        known, truth = (labels >= 0).float(), labels.clamp(min=0).float()
        bce = nn.functional.binary_cross_entropy_with_logits
        return bce(outputs, truth, known, reduction="sum") / targets.expected

    # Evaluation

    def outputs(self, model: nn.Module, graph: Graph) -> Tensor:
        """Of every node, on the CPU."""
        count, device = self.config.data.eval_parts, next(model.parameters()).device
        order = np.random.default_rng(0).permutation(len(graph.x))
        outputs = torch.empty(len(graph.x), len(graph.names))
        for part in (deal(order, count, index) for index in range(min(count, len(order)))):
            if count == 1 and graph is getattr(self, "graph", None) and self.is_on_gpu():
                x, adjacency, _ = self.whole.batch()[0]
            else:
                x, adjacency = subgraph(graph, [part])
            adjacency = adjacency._replace(chunk_nodes=self.config.loader.eval_batch_size)
            with torch.no_grad():
                outputs[torch.from_numpy(part)] = model(x.to(device), adjacency).cpu()
        return outputs

    def score(self, model: nn.Module, split: str) -> dict[str, float]:
        """One pass over the graph serves both splits."""
        outputs, metrics = self.outputs(model, self.graph), {}
        for name in SPLITS[SPLITS.index(split) :]:
            if len(nodes := self.graph.nodes(name)):
                labels = self.graph.labels[nodes]
                loss = self.loss(outputs[nodes], Targets(labels, int((labels >= 0).sum())))
                metric = "rocauc" if labels.dim() == 2 else "accuracy"
                metrics[f"{name}/loss"] = loss.item()
                metrics[f"{name}/{metric}"] = self.quality(outputs[nodes], labels)
        return metrics

    def quality(self, outputs: Tensor, labels: Tensor) -> float:
        """The accuracy; or for multi-label, the mean ROC-AUC of the labels that vary."""
        data = self.config.data
        evaluator = ogb_files.evaluator(data.name) if isinstance(data, Ogb) else None
        if not outputs.isfinite().all():
            return math.nan
        if labels.dim() == 1:
            predicted = outputs.argmax(1)
            if evaluator:
                pair = {"y_true": labels[:, None], "y_pred": predicted[:, None]}
                return float(evaluator.eval(pair)["acc"])
            return (predicted == labels).double().mean().item()
        if not (varying := _varying(labels)).any():
            return math.nan
        if evaluator:
            return float(evaluator.eval({"y_true": labels, "y_pred": outputs})["rocauc"])
        from sklearn.metrics import roc_auc_score

        columns = zip(labels.T[varying], outputs.T[varying], strict=True)
        return float(np.mean([roc_auc_score(y[y >= 0], score[y >= 0]) for y, score in columns]))

    # Prediction

    def predict(self, model: nn.Module, inputs: Sequence[str]) -> Iterator[dict[str, Any]]:
        """An input is a node's id, `all`, a CSV file of ids, or the folder of another graph."""
        data, names = self.config.data, self.info["names"]
        given = [Path(os.path.expanduser(text)) for text in inputs]
        if isinstance(data, Csv):
            if len(given) == 1 and os.path.isfile(given[0] / data.nodes):
                data, inputs = data.model_copy(update={"path": given[0]}), []
            graph = csv_files.read_like(data, self.info["encoding"], names)
        else:
            graph = load_graph(data)
            if graph.digest != self.info["graph"]:
                raise InputError(
                    "This is another graph than the run was trained on. See data.path."
                )
        ids = graph.ids or [str(number) for number in range(len(graph.x))]
        numbers = {node: number for number, node in enumerate(ids)}
        wanted = [n for text in inputs for n in nodes_named(text, numbers, data)]
        outputs = self.outputs(model, graph)
        for number in wanted if inputs else numbers.values():
            if is_multi_label(data):
                chances = outputs[number].sigmoid().tolist()
                row = {f"p_{name}": round(p, 6) for name, p in zip(names, chances, strict=True)}
            else:
                chance, label = outputs[number].softmax(0).max(0)
                row = {"prediction": names[label], "probability": round(float(chance), 6)}
            yield {"node": ids[number], **row}


def _varying(labels: Tensor) -> Tensor:
    return (labels == 0).any(0) & (labels == 1).any(0)
