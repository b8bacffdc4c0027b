"""Metrics, from the true values and LightGBM's predictions."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score


def metric_names(classes: int, is_forecast: bool = False) -> list[str]:
    if not classes:
        return ["loss", "rmse", "mae", "r2", *["smape"] * is_forecast]
    return ["loss", "accuracy", "rocauc"] if classes == 2 else ["loss", "accuracy"]


def chances(predicted: NDArray[Any]) -> NDArray[Any]:
    """[rows, classes]. For two classes LightGBM gives the second one's only."""
    return np.column_stack([1 - predicted, predicted]) if predicted.ndim == 1 else predicted


def answers(predicted: NDArray[Any], classes: list[str]) -> dict[str, list[Any]]:
    """Return the columns that show predictions to people."""
    if not classes:
        return {"prediction": predicted.tolist()}
    likeliest, chance = chances(predicted).argmax(axis=1), chances(predicted).max(axis=1)
    return {"prediction": [classes[n] for n in likeliest], "probability": chance.round(6).tolist()}


def errors(name: str, truth: NDArray[Any], predicted: NDArray[Any], classes: int) -> NDArray[Any]:
    """Return each row's part in a metric, where less is better."""
    if name == "accuracy":
        return np.asarray(chances(predicted).argmax(axis=1) != truth, np.float64)
    if classes:
        right = chances(predicted)[np.arange(len(truth)), truth.astype(int)]
        return np.asarray(-np.log(right.clip(min=1e-15)))
    if name == "smape":
        sizes = np.abs(truth) + np.abs(predicted)
        return np.asarray(200 * np.abs(predicted - truth) / np.where(sizes, sizes, 1))
    return np.asarray(np.abs(predicted - truth) if name == "mae" else (predicted - truth) ** 2)


def score(name: str, truth: NDArray[Any], predicted: NDArray[Any], classes: int) -> float:
    """The loss is the squared error or the log loss whatever the objective, so that it compares."""
    if name == "rocauc":
        has_both = truth.min() < truth.max()
        return float(roc_auc_score(truth, chances(predicted)[:, 1])) if has_both else math.nan
    wrong = errors(name, truth, predicted, classes)
    mean = float(np.mean(1 - wrong if name == "accuracy" else wrong))
    if name == "r2":
        return 1 - mean / float(truth.var()) if truth.var() else math.nan
    return math.sqrt(mean) if name == "rmse" else mean
