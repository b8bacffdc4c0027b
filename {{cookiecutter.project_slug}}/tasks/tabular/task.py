"""The tabular task. It trains in its own way, so it is a plain `Task`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np

from engine import InputError, Run, Task
from tasks._files.config import CsvFormat
from tasks.tabular import boosting
from tasks.tabular.columns import feature_names
from tasks.tabular.config import Csv, TabularConfig
from tasks.tabular.folds import split
from tasks.tabular.models import Model, predict_file
from tasks.tabular.params import check_against_data, lightgbm_params, patience
from tasks.tabular.rows import Rows, groups, load_rows, some
from tasks.tabular.scores import metric_names, score

log = logging.getLogger(__name__)

OBJECTIVE = "objective_loss"  # LightGBM's own measure of model.objective


class TabularTask(Task):
    config: TabularConfig

    def prepare(self) -> str:
        config, rows = self.config, load_rows(self.config.data)
        classes = len(rows.schema["classes"])
        known = [f"val/{name}" for name in [*metric_names(classes), OBJECTIVE]]
        if config.select.metric not in known:
            kind = f"{classes} classes" if classes else "regression"
            raise InputError(f"For {kind}, select.metric must be one of {', '.join(known)}.")
        check_against_data(config.model, rows.schema)
        learnt, leaf = len(split(rows, config.data).train), config.model.min_data_in_leaf
        if getattr(config.data, "only", None) is not None and learnt < 2 * leaf:
            raise InputError(
                f"{learnt} training rows are too few for a tree with two leaves of {leaf} "
                "(model.min_data_in_leaf)."
            )
        return rows.digest

    def values_of(self, key: str) -> tuple[str, Sequence[str]]:
        data = self.config.data
        if key not in ("data.group", "data.only"):
            return super().values_of(key)
        if not isinstance(data, Csv) or not data.group:
            return "data.only", []
        return "data.only", groups(data) if data.only is None else [data.only]

    def params(self, rows: Rows, threads: int, gpu: bool) -> dict[str, Any]:
        classes = len(rows.schema["classes"])
        return lightgbm_params(self.config.model, classes, self.config.seed, threads, gpu)

    def fit(self, run: Run) -> dict[str, float]:
        if idle := self.config.idle_keys():
            log.warning(f"These keys are for networks, and do nothing here: {', '.join(idle)}.")
        return self.validate(run.threads, run.device != "cpu", run)

    def validate(self, threads: int, gpu: bool, run: Run | None = None) -> dict[str, float]:
        model, rows = self.config.model, load_rows(self.config.data)
        splits, params = split(rows, self.config.data), self.params(rows, threads, gpu)
        classes, names = len(rows.schema["classes"]), feature_names(rows.schema)
        log.info(
            f"Data: {len(splits.train):,} rows in {len(splits.folds)} folds, {len(splits.test):,} "
            f"for the test; {f'{classes} classes' if classes else 'regression'} (data.kind); "
            f"features {some(names, 30)}."
        )

        def measured(at: boosting.Outcome, names: list[str]) -> dict[str, float]:
            return {
                f"val/{n}": at.loss if n == OBJECTIVE else score(n, at.truth, at.predicted, classes)
                for n in names
            }

        def report(at: boosting.Outcome) -> None:
            if run:
                run.log(measured(at, [self.config.select.metric.removeprefix("val/")]), at.rounds)

        with boosting.explained(params):
            best = boosting.cross_validate(
                rows, splits, params, model.rounds, patience(model), report
            )
        if np.ptp(best.predicted[-len(splits.folds[-1][1]) :], axis=0).max() == 0:
            log.warning("The model is a constant. With few rows, lower model.min_data_in_leaf.")
        return measured(best, [*metric_names(classes), OBJECTIVE]) | {"train/rounds": best.rounds}

    def finish(self, run: Run, metrics: Mapping[str, float]) -> Mapping[str, float]:
        data, rows = self.config.data, load_rows(self.config.data)
        params = self.params(rows, run.threads, run.device != "cpu")
        with boosting.explained(params):
            booster = boosting.refit(rows, split(rows, data), params, int(metrics["train/rounds"]))
        only = data.only if isinstance(data, Csv) else None
        Model(booster, rows.schema, rows.schema["groups"] if only is None else [only]).save(run.dir)
        return self.test(booster, run.threads) if data.test_fraction else {}

    def test(self, booster: lgb.Booster, threads: int) -> dict[str, float]:
        rows = load_rows(self.config.data)
        numbers = split(rows, self.config.data).test
        predicted = np.asarray(booster.predict(rows.x[numbers], num_threads=threads))
        truth, classes = rows.y[numbers], len(rows.schema["classes"])
        return {f"test/{n}": score(n, truth, predicted, classes) for n in metric_names(classes)}

    # A trained run

    def load_model(self, run_dir: Path) -> Model:
        return Model.load(run_dir)

    def evaluate(self, model: Model, split: str) -> Mapping[str, float]:
        threads = int(os.environ.get("OMP_NUM_THREADS", "0"))  # the engine has set it
        if split == "val":  # the final model has seen those rows, so the folds are trained again
            metrics = self.validate(threads, self.config.hardware.device != "cpu")
            return {name: value for name, value in metrics.items() if name.startswith("val/")}
        if not self.config.data.test_fraction:
            raise InputError("data.test_fraction is 0, so there is no test set. Try --split val.")
        return self.test(model.booster, threads)

    def combine(self, key: str, models: Mapping[str, Model]) -> Any:
        return dict(models) if key == "data.only" else super().combine(key, models)

    def predict(self, model: Any, inputs: Sequence[str]) -> Iterator[dict[str, Any]]:
        data = self.config.data
        if isinstance(model, Model):
            model = dict.fromkeys(model.groups, model) or {None: model}
        for text in inputs:
            format = data if isinstance(data, Csv) else CsvFormat()
            yield from predict_file(model, Path(os.path.expanduser(text)), format)
