"""What can be predicted without a model, and whether the model does better."""

import logging
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import stdtrit

from tasks.tabular.folds import Numbers
from tasks.tabular.migrations import counts_rows
from tasks.tabular.rows import Rows
from tasks.tabular.scores import errors, metric_names, score

log = logging.getLogger(__name__)

MIN_GAIN = 0.02  # of the baseline's error

Parts = list[tuple[Numbers, Numbers]]  # rows to learn from, and rows to predict


class Baseline:
    """Predicts the last known value or season, or else the mean or the commonest class.

    It also scores other predictions of its rows.
    """

    def __init__(self, rows: Rows, parts: Parts, gap: int, naive: list[int] | None = None) -> None:
        """`naive` is each series' choice among a forecast's baselines, if that has been made."""
        self.rows, self.classes = rows, len(rows.schema["classes"])
        self.metrics = metric_names(self.classes, bool(rows.forecast))
        self.numbers = np.concatenate([scored for _, scored in parts])
        self.truth, self.series = rows.y[self.numbers], rows.groups[self.numbers]
        self._units = self._series_units(parts)
        self.usual = np.concatenate([self._usual(*part) for part in parts])
        self.usual_name = "the commonest class" if self.classes else "the mean"
        self.name, self.predicted, self._chances = self.usual_name, self.usual, self.usual
        if rows.start:
            self.naive = naive or self._best_naive(rows.start.naive[self.numbers])
            choices = np.take(self.naive, rows.groups)
            last = rows.start.naive[np.arange(len(choices)), choices]
            names = sorted({"season" if n else "known value" for n in np.unique(choices)})
            self.name = f"the last {' or '.join(names)}"
        elif (
            rows.times is not None
            and not pd.MultiIndex.from_arrays([rows.groups, rows.times]).has_duplicates
        ):
            last = pd.Series(rows.y).groupby(rows.groups).shift(1 + gap).to_numpy()
            self.name = "the last known value"
        else:
            return
        own = last[self.numbers]
        is_new = np.isnan(own)  # the first rows of a group
        if self.classes:
            certain = np.eye(self.classes)[np.nan_to_num(own).astype(int)]
            self.predicted = np.where(is_new[:, None], self.usual, certain)
            self._chances = np.concatenate([self._successors(last, *part) for part in parts])
        else:
            self.predicted = self._chances = np.where(is_new, self.usual, own)

    def _series_units(self, parts: Parts) -> NDArray[np.float64] | None:
        """Return each row's unit in a forecast's loss: its series' mean error by the last value."""
        rows = self.rows
        if self.classes or not (rows.forecast and rows.start):
            return None
        seen = np.unique(np.concatenate([np.concatenate(part) for part in parts]))
        moves = pd.Series(np.abs(rows.y - rows.start.naive[:, 0])[seen]).groupby(rows.groups[seen])
        return np.asarray(moves.mean().replace(0, np.inf).loc[self.series])

    def _best_naive(self, naive: NDArray[np.float64]) -> list[int]:
        """A series without rows here gets the choice that is best for all together."""
        wrong = [n != self.truth if self.classes else self.errors("loss", n) for n in naive.T]
        count = max(1, len(self.rows.schema["groups"]))
        sums = np.array([np.bincount(self.series, each, count) for each in wrong])
        best = np.where(sums.any(axis=0), sums.argmin(axis=0), sums.sum(axis=1).argmin())
        return [*map(int, best)]

    def _usual(self, learnt: Numbers, scored: Numbers) -> NDArray[Any]:
        y, groups = self.rows.y[learnt], self.rows.groups
        if self.classes:
            shares = np.bincount(y.astype(int), minlength=self.classes) / len(y)
            return np.tile(shares, (len(scored), 1))
        if not self.rows.forecast:
            return np.full(len(scored), y.mean())
        means = pd.Series(y).groupby(groups[learnt]).mean()
        return np.asarray(means.reindex(groups[scored], fill_value=y.mean()))

    def _successors(self, last: NDArray[Any], learnt: Numbers, scored: Numbers) -> NDArray[Any]:
        """Count which class followed which, since a certain guess has an infinite log loss."""
        before = np.nan_to_num(last, nan=self.classes).astype(int)
        counts = np.ones((self.classes + 1, self.classes))
        np.add.at(counts, (before[learnt], self.rows.y[learnt].astype(int)), 1)
        return np.asarray((counts / counts.sum(axis=1, keepdims=True))[before[scored]])

    def _for(self, metric: str) -> NDArray[Any]:
        return self._chances if metric == "loss" else self.predicted

    def errors(self, metric: str, predicted: NDArray[Any]) -> NDArray[Any]:
        """Return each row's part in a metric. A forecast's loss has a unit for each series."""
        if metric != "loss" or self._units is None:
            return errors(metric, self.truth, predicted, self.classes)
        power = 2 if self.rows.forecast["is_intermittent"] else 1
        return np.asarray((np.abs(predicted - self.truth) / self._units) ** power)

    def score(self, metric: str, predicted: NDArray[Any]) -> float:
        if metric == "loss":
            return float(self.errors(metric, predicted).mean())
        return score(metric, self.truth, predicted, self.classes)

    def scores(self, split: str, predicted: NDArray[Any]) -> dict[str, float]:
        """Return the metrics of `predicted`, and the baseline's own."""
        own = {f"{split}/baseline_{n}": self.score(n, self._for(n)) for n in self.metrics}
        return {f"{split}/{n}": self.score(n, predicted) for n in self.metrics} | own

    def judge(self, split: str, predicted: NDArray[Any], select: str) -> None:
        """Log the verdict. The validation rows have chosen the model, so they prove no gain."""
        has_units = self._units is not None and np.ptp(self.series)
        regression = ["loss" if has_units else "mae" if select == "val/mae" else "rmse"]
        for metric in ["loss", "accuracy"] if self.classes else regression:
            ours, said = self.score(metric, predicted), []
            # On noise any constant beats the last value, so the model must beat that too.
            for name, rival in {self.name: self._for(metric), self.usual_name: self.usual}.items():
                its = self.score(metric, rival)
                figures = f"{split}/{metric} is {ours:.4g} against {its:.4g}"
                said.append(f"The model beats {name}: {figures}.")
                if not self.is_beaten(metric, predicted, rival):
                    is_ahead = ours > its if metric == "accuracy" else ours < its
                    luck = ", a lead that may be chance" if is_ahead else ""
                    log.warning(f"The model is no better than {name}: {figures}{luck}.")
                    break
            else:
                log.log(logging.INFO if split == "test" else logging.DEBUG, said[0])

    def is_beaten(self, metric: str, predicted: NDArray[Any], rival: NDArray[Any]) -> bool:
        """Make a paired t-test. Rows of one time count as one, and so do overlapping forecasts."""
        ours, its = (self.errors(metric, each) for each in (predicted, rival))
        rows, blocks = self.rows, np.arange(len(ours))
        if (times := rows.due if rows.forecast else rows.times) is not None:
            blocks = np.unique(times[self.numbers], return_inverse=True)[1]
        if counts_rows(rows.schema):
            blocks //= max(1, 2 * rows.schema["forecast"]["horizon"] - 1)
        gains = np.bincount(blocks, its - ours)
        if len(gains) < 2 or gains.sum() <= MIN_GAIN * its.sum():
            return False
        if rows.forecast and gains.sum() > its.sum() / 2:  # A short test cannot show more.
            return True
        count, rests = float(len(gains)), gains - gains.mean()
        if rows.forecast and rests.any():  # This is the effective size of an AR(1) sample.
            correlation = max(0, rests[1:] @ rests[:-1] / (rests @ rests))
            count = max(2, count * (1 - correlation) / (1 + correlation))
        return bool(gains.mean() > stdtrit(count - 1, 0.975) * gains.std(ddof=1) / count**0.5)
