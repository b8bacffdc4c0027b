"""What can be predicted without a model, and whether the model does better."""

import logging
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from tasks.tabular.folds import Numbers
from tasks.tabular.history import History, first_repeat
from tasks.tabular.rows import Rows
from tasks.tabular.scores import errors, metric_names, score

log = logging.getLogger(__name__)

MIN_GAIN = 0.02  # of the baseline's error

Parts = list[tuple[Numbers, Numbers]]  # rows to learn from, and rows to predict


class Baseline:
    """Predicts the last known value, or else the mean or the commonest class of the rows learnt."""

    def __init__(self, rows: Rows, parts: Parts, gap: int) -> None:
        self.rows, self.classes = rows, len(rows.schema["classes"])
        self.numbers = np.concatenate([scored for _, scored in parts])
        self.truth = rows.y[self.numbers]
        self.usual = np.concatenate([self._usual(*part) for part in parts])
        self.usual_name = "the commonest class" if self.classes else "the mean"
        self.name, self.predicted, self._chances = self.usual_name, self.usual, self.usual
        if (last := _last_known(rows, gap)) is None:
            return
        self.name, own = "the last known value", last[self.numbers]
        is_new = np.isnan(own)  # the first rows of a group
        if self.classes:
            certain = np.eye(self.classes)[np.nan_to_num(own).astype(int)]
            self.predicted = np.where(is_new[:, None], self.usual, certain)
            self._chances = np.concatenate([self._successors(last, *part) for part in parts])
        else:
            self.predicted = self._chances = np.where(is_new, self.usual, own)

    def _usual(self, learnt: Numbers, scored: Numbers) -> NDArray[Any]:
        y = self.rows.y[learnt]
        if not self.classes:
            return np.full(len(scored), y.mean())
        return np.tile(
            np.bincount(y.astype(int), minlength=self.classes) / len(y), (len(scored), 1)
        )

    def _successors(self, last: NDArray[Any], learnt: Numbers, scored: Numbers) -> NDArray[Any]:
        """Count which class followed which, since a certain guess has an infinite log loss."""
        before = np.nan_to_num(last, nan=self.classes).astype(int)
        counts = np.ones((self.classes + 1, self.classes))
        np.add.at(counts, (before[learnt], self.rows.y[learnt].astype(int)), 1)
        return np.asarray((counts / counts.sum(axis=1, keepdims=True))[before[scored]])

    def _for(self, metric: str) -> NDArray[Any]:
        return self._chances if metric == "loss" else self.predicted

    def scores(self, split: str) -> dict[str, float]:
        return {
            f"{split}/baseline_{name}": score(name, self.truth, self._for(name), self.classes)
            for name in metric_names(self.classes)
        }

    def judge(self, split: str, predicted: NDArray[Any], select: str) -> None:
        """Log the verdict. The validation rows have chosen the model, so they prove no gain."""
        regression = ["mae" if select == "val/mae" else "rmse"]
        for metric in ["loss", "accuracy"] if self.classes else regression:
            ours, said = score(metric, self.truth, predicted, self.classes), []
            # On noise any constant beats the last value, so the model must beat that too.
            for name, rival in {self.name: self._for(metric), self.usual_name: self.usual}.items():
                its = score(metric, self.truth, rival, self.classes)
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
        """Make a paired t-test. Rows of one time, or within a horizon, count as one."""
        ours, its = (errors(metric, self.truth, each, self.classes) for each in (predicted, rival))
        blocks = np.arange(len(ours))
        if self.rows.times is not None:
            horizon = self.rows.schema.get("forecast", {}).get("horizon", 0)
            ranks = np.unique(self.rows.times[self.numbers], return_inverse=True)[1]
            blocks = ranks // max(1, 2 * horizon - 1)
        gains = np.bincount(blocks, its - ours)
        if len(gains) < 2 or gains.sum() <= MIN_GAIN * its.sum():
            return False
        return bool(
            gains.mean() > stdtrit(len(gains) - 1, 0.975) * gains.std(ddof=1) / len(gains) ** 0.5
        )


def _last_known(rows: Rows, gap: int) -> NDArray[np.float64] | None:
    """There is none without times, or where a group has several rows at one time."""
    if rows.last is not None or rows.times is None:
        return rows.last
    if first_repeat(rows.groups, rows.times) is not None:
        return None
    return History(rows.y, rows.groups, rows.times, 0).shifted(rows.y, 1 + gap)
