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


def scores(truth: NDArray[Any], predicted: NDArray[Any], classes: int) -> dict[str, float]:
    if not classes:
        errors, variance = predicted - truth, truth.var()
        square = float(np.mean(errors**2))
        r2 = 1 - square / variance if variance else math.nan
        return {"rmse": math.sqrt(square), "mae": float(np.abs(errors).mean()), "r2": r2}
    found = {"accuracy": float(np.mean(chances(predicted).argmax(axis=1) == truth))}
    if classes == 2:
        has_both = truth.min() < truth.max()
        found["rocauc"] = roc_auc_score(truth, chances(predicted)[:, 1]) if has_both else math.nan
    return found
