"""Metrics, from the true values and LightGBM's predictions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score


def metric_names(classes: int) -> list[str]:
    if not classes:
        return ["loss", "rmse", "mae", "r2"]
    return ["loss", "accuracy", "rocauc"] if classes == 2 else ["loss", "accuracy"]


def chances(predicted: NDArray[Any]) -> NDArray[Any]:
    """[rows, classes]. For two classes LightGBM gives the second one's only."""
    return np.column_stack([1 - predicted, predicted]) if predicted.ndim == 1 else predicted


def score(name: str, truth: NDArray[Any], predicted: NDArray[Any], classes: int) -> float:
    """The loss is the squared error or the log loss whatever the objective, so that it compares."""
    if name == "rocauc":
        has_both = truth.min() < truth.max()
        return float(roc_auc_score(truth, chances(predicted)[:, 1])) if has_both else math.nan
    if name == "accuracy":
        return float(np.mean(chances(predicted).argmax(axis=1) == truth))
    if classes:
        right = chances(predicted)[np.arange(len(truth)), truth.astype(int)]
        return float(-np.log(right.clip(min=1e-15)).mean())
    if name == "mae":
        return float(np.abs(predicted - truth).mean())
    square = float(np.mean((predicted - truth) ** 2))
    if name == "r2":
        return 1 - square / float(truth.var()) if truth.var() else math.nan
    return math.sqrt(square) if name == "rmse" else square
