"""Training LightGBM: on all folds in step, and once more for the final model."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import lightgbm as lgb
import numpy as np
from numpy.typing import NDArray

from engine import InputError
from tasks.tabular.columns import feature_names
from tasks.tabular.folds import Splits
from tasks.tabular.rows import Rows

lgb.register_logger(logging.getLogger(__name__))
if sys.platform == "darwin":  # torch has loaded another OpenMP there, and a second thread crashes
    lgb.basic._LIB.LGBM_SetMaxThreads(1)

REPORT_EVERY_ROUNDS = 10
MAX_LABEL = 50  # A forecast's scale is tiny after a calm spell, and must not blow a jump up.
MIN_PROGRESS = 0.005  # A forecast stops once `patience` rounds gain less than this of its loss.

# These need a target that is positive, or divide by it, so they cannot learn a change.
_OF_LEVELS = {"poisson", "gamma", "tweedie", "mape", "cross_entropy"}

Params = dict[str, Any]


class Outcome(NamedTuple):
    rounds: int
    loss: float  # LightGBM's own metric for the objective, over all validation rows
    truth: NDArray[Any]
    predicted: NDArray[Any]


def learns(rows: Rows, params: Params) -> str:
    """Say what the trees give: the `level`, or the `change` or `ratio` to a forecast's base."""
    if not rows.start or rows.schema["classes"]:
        return "level"
    if params["objective"] in _OF_LEVELS:
        return "ratio" if rows.forecast else "level"
    return "change"


def labels(rows: Rows, params: Params) -> NDArray[np.float64]:
    if not rows.start or (kind := learns(rows, params)) == "level":
        return rows.y
    found = rows.start.to_label(rows.y, kind)
    return found.clip(-MAX_LABEL, MAX_LABEL) if rows.forecast else found


def binned(
    rows: Rows, numbers: NDArray[np.intp], params: Params, like: lgb.Dataset | None = None
) -> lgb.Dataset:
    features = rows.schema["features"]
    # LightGBM refuses some characters in names, and equal names.
    names = [re.sub(r"\W", "_", name) for name in feature_names(rows.schema)]
    names = [f"{name}_{at}" if names.count(name) > 1 else name for at, name in enumerate(names)]
    is_prefix = numbers[-1] == len(numbers) - 1  # which needs no copy
    return lgb.Dataset(
        rows.x[: len(numbers)] if is_prefix else rows.x[numbers],
        labels(rows, params)[numbers],
        reference=like,
        feature_name=names,
        categorical_feature=[at for at, feature in enumerate(features) if "categories" in feature],
        params=params,
    )


def cross_validate(
    rows: Rows,
    splits: Splits,
    params: Params,
    rounds: int,
    patience: int | None,
    report: Callable[[Outcome], None],
) -> Outcome:
    """The folds stop together, at the round that is best for all: the final model needs one number.

    The test rows are not even binned.
    """
    boosters = []
    for train, val in fold_sets(rows, splits, params):
        boosters.append(lgb.Booster(params, train))
        boosters[-1].add_valid(val, "val")
    sizes = [len(val) for _, val in splits.folds]
    scored = np.concatenate([val for _, val in splits.parts()])
    start, kind = rows.start and rows.start.take(scored), learns(rows, params)
    least = MIN_PROGRESS if rows.forecast else 0
    best = progress = None
    for number in range(1, rounds + 1) if rounds else [0]:
        for booster in boosters if number else ():
            booster.update()
        is_reported = number % REPORT_EVERY_ROUNDS == 0
        if patience or is_reported or number == rounds:
            losses, predictions = zip(*map(_validate, boosters), strict=True)
            loss = float(np.average(losses, weights=sizes))
            predicted = np.concatenate(predictions)
            if start and kind != "level":
                predicted = start.from_label(predicted, kind)
            now = Outcome(number, loss, rows.y[scored], predicted)
            if is_reported:
                report(now)
            if not (best and patience) or loss < best.loss:
                best = now
            if not (progress and patience) or loss < progress.loss - least * abs(progress.loss):
                progress = now
            elif number - progress.rounds >= patience:
                break
    assert best
    return best


def fold_sets(rows: Rows, splits: Splits, params: Params) -> Iterator[tuple[lgb.Dataset, ...]]:
    """Binning once is faster, but would let later rows shape a forecast's earlier folds."""
    if not rows.start:
        whole = binned(rows, splits.train, params).construct()
        for train, val in splits.folds:
            yield whole.subset(train.tolist()), whole.subset(val.tolist())
    else:
        for train, val in splits.parts():
            yield (learnt := binned(rows, train, params)), binned(rows, val, params, learnt)


def _validate(booster: lgb.Booster) -> tuple[float, NDArray[Any]]:
    """The loss, and the predictions that LightGBM keeps current: far cheaper than `predict`."""
    seen = []

    def keep(predicted: NDArray[Any], data: lgb.Dataset) -> list[Any]:
        seen.append(predicted.copy())
        return []

    return booster.eval_valid(keep)[0][2], seen[0]


def refit(rows: Rows, splits: Splits, params: Params, rounds: int) -> lgb.Booster:
    train = binned(rows, splits.train, params)
    return lgb.train(params, train, rounds) if rounds else lgb.Booster(params, train)


@contextlib.contextmanager
def explained(params: Params) -> Iterator[None]:
    """What LightGBM refuses is a mistake in the config or the data."""
    try:
        yield
    except lgb.basic.LightGBMError as error:
        reason, device = str(error).strip().splitlines()[0], params["device_type"]
        if "bad_alloc" in reason:
            raise MemoryError(reason) from None
        if device != "cpu" and re.search("GPU|CUDA|OpenCL", reason):
            raise InputError(
                f"This LightGBM cannot use the {device} device here: {reason}\n"
                "Train on the CPU, without hardware.device and model.params.device_type; or "
                "install a build for your GPU. cuda needs one made with USE_CUDA, and gpu an "
                "OpenCL driver."
            ) from None
        raise InputError(f"LightGBM refuses these parameters or this data: {reason}") from None
