"""The `model` section as LightGBM's parameters. LightGBM ignores a misspelt or overridden one."""

import difflib
import functools
import json
import operator
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from lightgbm.basic import _ConfigAliases
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from engine import InputError, Section
from tasks.tabular.columns import feature_names

Fraction = Annotated[float, Field(gt=0, le=1)]
Scalar = bool | int | float | str

# Parameters that another key decides.
_DECIDED_BY = {
    "boosting": "model.name",
    "num_iterations": "model.rounds",
    "early_stopping_round": "model.patience",
    "metric": "model.objective and select.metric",
    "num_class": "data.target",
    "label_column": "data.target",
    "ignore_column": "data.drop",
    "categorical_feature": "data.categorical",
    "num_threads": "hardware.threads",
    "seed": "seed",
}
_DART_ONLY = {"drop_rate", "max_drop", "skip_drop", "uniform_drop", "drop_seed"}
_DART_ONLY |= {"xgboost_dart_mode"}
# These serve LightGBM's own command line or `train`, and would do nothing here.
_UNUSED = {"config", "task", "data", "valid", "input_model", "output_model", "output_result"}
_UNUSED |= {"header", "weight_column", "group_column", "two_round", "save_binary", "snapshot_freq"}
_UNUSED |= {"early_stopping_min_delta", "first_metric_only", "metric_freq", "eval_at"}
_FOR_CLASSES = {"binary", "multiclass", "softmax", "multiclassova", "multiclass_ova", "ova", "ovr"}
_FOR_NUMBERS = {"regression", "regression_l2", "l2", "mse", "rmse", "regression_l1", "l1", "mae"}
_FOR_NUMBERS |= {"huber", "fair", "poisson", "quantile", "mape", "gamma", "tweedie"}
_FOR_NUMBERS |= {"cross_entropy"}


class Booster(Section):
    """The keys have LightGBM's names."""

    name: str
    objective: str | None = None
    """Such as l1, huber or poisson; null is l2, for most forecasts l1, for classes the log loss."""
    learning_rate: PositiveFloat = 0.05
    """Each tree counts this much."""
    num_leaves: Annotated[int, Field(ge=2, le=131_072)] = 31
    """In a tree, at most."""
    max_depth: PositiveInt | Literal[-1] = -1
    """-1 is no limit."""
    min_data_in_leaf: PositiveInt = 20
    """Rows."""
    lambda_l1: NonNegativeFloat = 0.0
    """The L1 penalty on the leaves' values."""
    lambda_l2: NonNegativeFloat = 0.0
    """The L2 penalty on the leaves' values."""
    bagging_fraction: Fraction = 1.0
    """Of the rows, drawn anew for each tree."""
    feature_fraction: Fraction = 1.0
    """Of the columns, drawn anew for each tree."""
    params: dict[str, Scalar | list[Scalar | list[int]]] = {}
    """Any other of LightGBM's parameters."""

    @model_validator(mode="after")
    def _params_fit(self) -> Self:
        check_params(self)
        return self


class Gbdt(Booster):
    name: Literal["gbdt"] = "gbdt"
    rounds: PositiveInt = 2000
    """At most; the folds decide how many."""
    patience: PositiveInt | None = 50
    """Stop after so many rounds without a better validation loss; null keeps every round."""


class Dart(Booster):
    name: Literal["dart"] = "dart"
    rounds: Annotated[int, Field(ge=1, le=2000)] = 200
    """Exactly so many: dart cannot stop early, and each round is slower than the last."""


_OWN = [key for key in Booster.model_fields if key not in ("name", "params")]


@functools.cache
def _main_names() -> dict[str, str]:
    """Every name that this LightGBM knows, and the parameter that it stands for."""
    aliases = _ConfigAliases._get_all_param_aliases()
    return {alias: main for main, names in aliases.items() for alias in names}


def check_params(model: Booster) -> None:
    if model.objective not in (None, *_FOR_CLASSES, *_FOR_NUMBERS):
        known = ", ".join(sorted(_FOR_NUMBERS | _FOR_CLASSES))
        raise ValueError(f"objective must be one of {known}, got {model.objective}")
    seen: dict[str, str] = {}
    for name, value in model.params.items():
        if not (main := _main_names().get(name)):
            close = difflib.get_close_matches(name.lower(), _main_names(), n=1)
            hint = f". Did you mean {close[0]}?" if close else ""
            raise ValueError(f"LightGBM has no parameter {name}{hint}")
        if key := f"model.{main}" if main in _OWN else _DECIDED_BY.get(main):
            raise ValueError(f"params.{name} conflicts with {key}. Set that instead")
        if seen.setdefault(main, name) != name:
            raise ValueError(f"params.{seen[main]} and params.{name} are one parameter. Keep one")
        if main in _UNUSED or "predict" in main or main.startswith("pred_"):
            raise ValueError(f"params.{name} has no effect in this task")
        if main in _DART_ONLY and model.name != "dart":
            raise ValueError(f"params.{name} applies only when model.name is dart")
        if re.search(r"[\s=]", json.dumps(value, separators=(",", ":")).replace("\\", " ")):
            raise ValueError(f"params.{name} cannot hold a space or =")
    extra = _extra(model)
    is_goss = extra.get("data_sample_strategy") == "goss"
    if not is_goss and (rates := extra.keys() & {"top_rate", "other_rate"}):
        raise ValueError(f"params.{min(rates)} applies only with data_sample_strategy: goss")
    if _bags(model) and (is_goss or extra.get("bagging_freq") == 0):
        raise ValueError("bagging_fraction conflicts with goss, and with a bagging_freq of 0")
    if extra.get("is_unbalance") and "scale_pos_weight" in extra:
        raise ValueError("is_unbalance conflicts with scale_pos_weight. Keep one")


def _extra(model: Booster) -> dict[str, Any]:
    return {_main_names()[name]: value for name, value in model.params.items()}


def _bags(model: Booster) -> bool:
    by_class = _extra(model).keys() & {"pos_bagging_fraction", "neg_bagging_fraction"}
    return model.bagging_fraction < 1 or bool(by_class)


def check_against_data(model: Booster, schema: dict[str, Any]) -> None:
    classes, features = len(schema["classes"]), schema["features"]
    suitable = {0: _FOR_NUMBERS, 2: _FOR_CLASSES}.get(classes, _FOR_CLASSES - {"binary"})
    if model.objective not in (None, *suitable):
        kind = f"{classes} classes" if classes else "regression"
        raise InputError(f"model.objective is {model.objective}, and data.kind {kind}.")
    if model.objective == "cross_entropy" and "clock" in schema.get("forecast", {}):
        raise InputError("model.objective=cross_entropy cannot learn a forecast. Unset it.")
    signs = _extra(model).get("monotone_constraints", [0] * len(features))
    allowed = [(0,) if "categories" in feature else (-1, 0, 1) for feature in features]
    is_list = isinstance(signs, list) and len(signs) == len(features)
    if not is_list or not all(map(operator.contains, allowed, signs)):  # LightGBM would abort
        raise InputError(
            "model.params.monotone_constraints must list -1, 0 or 1 for each feature, with 0 for "
            f"text: {', '.join(feature_names(schema))}."
        )


def lightgbm_params(
    model: Booster, classes: int, seed: int, threads: int, gpu: bool, usual: Mapping[str, Any] = {}
) -> dict[str, Any]:
    """`usual` holds the defaults that suit the data."""
    objective = {0: "regression", 2: "binary"}.get(classes, "multiclass")
    objective = model.objective or usual.get("objective", objective)
    defaults = {
        "device_type": "cuda" if gpu else "cpu",
        "verbosity": -1,
        "bagging_freq": int(_bags(model)),  # at 0, the fraction is ignored
        "deterministic": True,
        # Left to itself, LightGBM times both ways, and they round differently.
        "force_col_wise": not _extra(model).get("force_row_wise", False),
    }
    decided = {
        "objective": objective,
        "num_class": classes if classes and objective != "binary" else 1,
        "boosting": model.name,
        "num_threads": threads,
        "seed": seed % 2**31,
    }
    return defaults | dict(usual) | _extra(model) | model.model_dump(include=set(_OWN)) | decided


def patience(model: Booster) -> int | None:
    return model.patience if isinstance(model, Gbdt) else None
