"""Forecasting a series by its baseline, where validation shows that the model is no better."""

import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tasks.tabular.baselines import MIN_GAIN, Baseline
from tasks.tabular.rows import some

log = logging.getLogger(__name__)

MIN_HORIZONS = 10  # Fewer of them in a validation say little about which forecast is better.

Series = NDArray[np.int64]


class Fallback(NamedTuple):
    naive: list[int]  # for each series its baseline, as a column of `Start.naive`
    is_used: list[bool]  # for each series
    accuracy: float = 0  # of the baseline, which is the probability that it gives its class

    def methods(self, series: Series) -> NDArray[Any]:
        names = np.where(self.naive, "last season", "last value")
        return np.where(self.is_used, names, "model")[series]

    def apply(self, predicted: NDArray[Any], naive: NDArray[Any], series: Series) -> NDArray[Any]:
        own = naive[np.arange(len(series)), np.take(self.naive, series)]
        if self.accuracy:
            classes = predicted.shape[1] if predicted.ndim > 1 else 2
            is_it = own[:, None] == np.arange(classes)
            chances = np.where(is_it, self.accuracy, (1 - self.accuracy) / (classes - 1))
            own = chances if predicted.ndim > 1 else chances[:, 1]
        return np.where(np.take(self.is_used, series), own.T, predicted.T).T


def choose(baseline: Baseline, predicted: NDArray[Any], is_allowed: bool) -> Fallback:
    """Decide from the validation rows. All series together decide, unless one's own rows object.

    A gain under `MIN_GAIN` counts as none.
    """
    rows, count, accuracy = baseline.rows, len(baseline.naive), 0.0
    assert rows.start and rows.times is not None
    if baseline.classes:
        accuracy = baseline.score("accuracy", baseline.predicted)
        accuracy = float(np.clip(accuracy, 1.01 / baseline.classes, 0.999))
    always = Fallback(baseline.naive, [True] * count, accuracy)
    naive = always.apply(predicted, rows.start.naive[baseline.numbers], baseline.series)
    ours, its = (baseline.errors("loss", each) for each in (predicted, naive))
    # The forecasts within a horizon share their errors, so they count as one.
    origins = pd.Series(rows.times[baseline.numbers]).groupby(baseline.series).rank("dense") - 1
    blocks = origins.to_numpy() // max(1, rows.forecast["horizon"])
    gains = pd.Series((1 - MIN_GAIN) * its - ours).groupby([baseline.series, blocks]).sum()
    is_used = np.full(count, _is_worse(gains))
    for series, own in gains.groupby(level=0):
        if is_used[series]:
            is_used[series] = own.sum() <= 2 * np.linalg.norm(own)
        elif len(own) >= MIN_HORIZONS:
            is_used[series] = _is_worse(own)
    return always._replace(is_used=(is_used & is_allowed).tolist())


def _is_worse(gains: Any) -> bool:
    """A few losses count only if their sum is more than its own standard error."""
    return bool(gains.sum() <= (0 if len(gains) >= MIN_HORIZONS else -np.linalg.norm(gains)))


def report(fallback: Fallback, names: list[str], series: Series) -> None:
    series = np.unique(series)
    for method in ("last value", "last season"):
        if len(own := series[fallback.methods(series) == method]):
            which = f" for {some([names[n] for n in own])}" if names else ""
            log.info(f"The {method} is the forecast{which}, since the model did not beat it.")
