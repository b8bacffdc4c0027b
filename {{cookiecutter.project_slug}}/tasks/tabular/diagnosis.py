"""Warnings about a model that is too good to be true, or that has learnt nothing."""

import logging

import lightgbm as lgb
import numpy as np
import pandas as pd

from tasks.tabular import boosting
from tasks.tabular.columns import feature_names
from tasks.tabular.folds import Numbers
from tasks.tabular.rows import Rows

log = logging.getLogger(__name__)

SAMPLE_ROWS = 5_000
# The parameters that can forbid every split, and for each a value that does not.
LOOSE = {"min_gain_to_split": 0, "lambda_l1": 0, "min_sum_hessian_in_leaf": 0}
LOOSE |= {"min_data_in_leaf": 1, "bagging_fraction": 1, "feature_fraction": 1}


def warn_of_leaks(rows: Rows, numbers: Numbers) -> None:
    """A forecast is judged by its changes, since a series always resembles its own past."""
    is_ahead = rows.schema.get("forecast", {}).get("horizon")
    if rows.forecast:  # A leak shows at the step that it gives away, which is mostly the first.
        numbers = numbers[rows.x[numbers, -1] == 1]
    numbers = numbers[:: len(numbers) // SAMPLE_ROWS + 1]
    y, classes, leaks = pd.Series(rows.y[numbers]), len(rows.schema["classes"]), []
    last = rows.start.naive[numbers, 0] if rows.start and is_ahead and not classes else 0
    described = zip(feature_names(rows.schema), rows.schema["features"], strict=True)
    for at, (name, feature) in enumerate(described):
        x = pd.Series(rows.x[numbers, at]).replace([np.inf, -np.inf], np.nan)
        if "past" in feature or "calendar" in feature or x.count() < 20:
            continue
        if classes and x.nunique() <= min(2 * classes, len(x) / 5):
            missed = len(y) - pd.crosstab(x.fillna(np.inf), y).max(axis=1).sum()
            is_leak = missed < 0.02 * (len(y) - y.value_counts().max())
        else:
            with np.errstate(all="ignore"):  # a constant has no correlation
                match = max(abs(each.corr(y - last)) for each in (x, x - last))
            is_leak = "categories" not in feature and match > 0.99
        leaks += [name] if is_leak else []
    if leaks:
        advice = "" if is_ahead else " To forecast, set data.time and data.horizon."
        log.warning(
            f"The target all but equals, or follows from, {' and '.join(leaks[:5])}. What is not "
            f"known before the target belongs in data.drop.{advice}"
        )


def warn_if_constant(
    booster: lgb.Booster, rows: Rows, numbers: Numbers, params: boosting.Params
) -> None:
    """Find the cause by trying one tree without each limit in turn."""
    if not booster.num_trees():
        log.warning(
            "The model has no trees and repeats the last known value, since no number of rounds "
            "clearly beat that. model.patience=null keeps them all."
        )
    if not booster.num_trees() or booster.feature_importance("split").any():
        return

    def splits_without(keys: list[str]) -> bool:
        loose = params | {key: LOOSE[key] for key in keys}
        tree = lgb.train(loose, boosting.binned(rows, numbers, loose), 1)
        return bool(tree.feature_importance("split").any())

    limits = [key for key in LOOSE if params.get(key, LOOSE[key]) != LOOSE[key]]
    if not splits_without(limits):
        is_flat = not np.ptp(boosting.labels(rows, params)[numbers])
        cause = "what it predicts never varies" if is_flat else "no feature tells the rows apart"
    else:
        for key in reversed(limits):  # keep only those that matter
            rest = [other for other in limits if other != key]
            limits = rest if rest and splits_without(rest) else limits
        names = {"min_gain_to_split": "min_gain_to_split (min_split_gain)"}
        named = " and ".join(f"{names.get(key, key)}={params[key]:g}" for key in limits)
        cause = f"no split of its {len(numbers):,} rows is allowed by {named}"
    change = " change" if boosting.learns(rows, params) == "change" else ""
    log.warning(f"The model is a constant{change}: {cause}.")
