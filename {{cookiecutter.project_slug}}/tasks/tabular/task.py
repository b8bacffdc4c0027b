"""The tabular task. It trains in its own way, so it is a plain `Task`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from engine import InputError, Run, Task, atomic_write
from tasks._files.config import CsvFormat
from tasks.tabular import boosting, diagnosis
from tasks.tabular.baselines import Baseline, Parts
from tasks.tabular.columns import feature_names
from tasks.tabular.config import Csv, TabularConfig
from tasks.tabular.folds import Splits, split
from tasks.tabular.held_out import save_predictions
from tasks.tabular.models import Model
from tasks.tabular.params import check_against_data, lightgbm_params, patience
from tasks.tabular.predicting import predict_file
from tasks.tabular.rows import Rows, groups, load_rows, some
from tasks.tabular.scores import metric_names, score

log = logging.getLogger(__name__)

OBJECTIVE = "objective_loss"  # LightGBM's own measure of model.objective
CELLS_PER_THREAD = 20_000  # with fewer, waking a thread takes longer than its share of the work
OUT_OF_FOLD = "out_of_fold.npy"  # quick to write in each trial; `finish` makes the CSV file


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
        if not isinstance(data, Csv) or not (data.group or data.path.is_dir()):
            return "data.only", []
        return "data.only", groups(data) if data.only is None else [data.only]

    def params(self, rows: Rows, threads: int, gpu: bool) -> dict[str, Any]:
        classes = len(rows.schema["classes"])
        threads = max(1, min(threads, rows.x.size // CELLS_PER_THREAD))
        return lightgbm_params(self.config.model, classes, self.config.seed, threads, gpu)

    def fit(self, run: Run) -> dict[str, float]:
        if idle := self.config.idle_keys():
            log.warning(f"These keys are for networks, and do nothing here: {', '.join(idle)}.")
        return self.validate(run.threads, run.device != "cpu", run)

    def validate(self, threads: int, gpu: bool, run: Run | None = None) -> dict[str, float]:
        model, rows = self.config.model, load_rows(self.config.data)
        splits, params = split(rows, self.config.data), self.params(rows, threads, gpu)
        classes, names = len(rows.schema["classes"]), feature_names(rows.schema)
        if summary := rows.schema.get("summary"):
            log.info(summary)
        log.info(
            f"Data: {len(splits.train):,} rows in {len(splits.folds)} folds, {len(splits.test):,} "
            f"for the test; {f'{classes} classes' if classes else 'regression'} (data.kind); "
            f"features {some(names, 30)}."
        )
        diagnosis.warn_of_leaks(rows, splits.train)

        def measured(at: boosting.Outcome, names: list[str]) -> dict[str, float]:
            return {
                f"val/{n}": at.loss if n == OBJECTIVE else score(n, at.truth, at.predicted, classes)
                for n in names
            }

        def report(at: boosting.Outcome) -> None:
            if run:
                run.log(measured(at, [self.config.select.metric.removeprefix("val/")]), at.rounds)

        baseline = self.baseline(rows, splits.parts())
        with boosting.explained(params):
            best = boosting.cross_validate(
                rows, splits, params, model.rounds, patience(model), report
            )
            if patience(model) and _is_luck(best, baseline, params):
                best = boosting.cross_validate(rows, splits, params, 0, None, lambda _: None)
        if run:
            with atomic_write(run.dir / OUT_OF_FOLD) as partial, partial.open("wb") as file:
                np.save(file, best.predicted)
        baseline.judge("val", best.predicted, self.config.select.metric)
        metrics = measured(best, [*metric_names(classes), OBJECTIVE]) | baseline.scores("val")
        return metrics | {"train/rounds": best.rounds}

    def baseline(self, rows: Rows, parts: Parts) -> Baseline:
        return Baseline(rows, parts, getattr(self.config.data, "gap", 0))

    def finish(self, run: Run, metrics: Mapping[str, float]) -> Mapping[str, float]:
        data, rows = self.config.data, load_rows(self.config.data)
        splits, rounds = split(rows, data), int(metrics["train/rounds"])
        if (run.dir / OUT_OF_FOLD).exists():
            folds = np.repeat(np.arange(data.folds) + 1, [len(val) for _, val in splits.folds])
            baseline, predicted = (
                self.baseline(rows, splits.parts()),
                np.load(run.dir / OUT_OF_FOLD),
            )
            save_predictions(run.dir / "out_of_fold.csv", baseline, predicted, folds)
        model = self.final_model(rows, splits, rounds, run)
        tested = self.test(model, run.threads, run.dir) if data.test_fraction else {}
        if data.refit and data.test_fraction:
            everything = splits._replace(train=np.arange(len(rows.y)))
            model = replace(self.final_model(rows, everything, rounds, run), tested=model)
        model.save(run.dir)
        if model.learned_until:
            is_whole = data.refit or not data.test_fraction
            advice = "" if is_whole else " With data.refit=true it learns from the test rows too."
            log.info(f"The model has learned from the rows up to {model.learned_until}.{advice}")
        return tested | {"train/rounds": model.booster.current_iteration()}

    def final_model(self, rows: Rows, splits: Splits, rounds: int, run: Run) -> Model:
        params = self.params(rows, run.threads, run.device != "cpu")
        with boosting.explained(params):
            booster = boosting.refit(rows, splits, params, rounds)
            diagnosis.warn_if_constant(booster, rows, splits.train, params)
        names = rows.schema["groups"]
        learnt = [names[at] for at in np.unique(rows.groups)] if names else []
        seen = rows.times if rows.due is None else rows.due
        until = None if seen is None else rows.dates(seen[splits.train].max(keepdims=True))[0]
        return Model(booster, rows.schema, learnt, until, boosting.learns_change(rows, params))

    def test(self, model: Model, threads: int, folder: Path | None = None) -> dict[str, float]:
        rows = load_rows(self.config.data)
        train, test, _ = split(rows, self.config.data)
        last = None if rows.last is None else rows.last[test]
        predicted = model.predict(rows.x[test], last, threads)
        baseline, classes = self.baseline(rows, [(train, test)]), len(rows.schema["classes"])
        baseline.judge("test", predicted, self.config.select.metric)
        if folder:
            save_predictions(folder / "test_predictions.csv", baseline, predicted)
        own = {
            f"test/{n}": score(n, rows.y[test], predicted, classes) for n in metric_names(classes)
        }
        return own | baseline.scores("test")

    # A trained run

    def load_model(self, run_dir: Path) -> Model:
        return Model.load(run_dir)

    def evaluate(self, model: Model, split: str) -> Mapping[str, float]:
        threads = int(os.environ.get("OMP_NUM_THREADS", "0"))  # the engine has set it
        if split == "val":  # the final model has seen those rows, so the folds are trained again
            metrics = self.validate(threads, self.config.hardware.device != "cpu")
        elif self.config.data.test_fraction:
            metrics = self.test(model.tested or model, threads)
        else:
            raise InputError("data.test_fraction is 0, so there is no test set. Try --split val.")
        return {
            name: value
            for name, value in metrics.items()
            if name.startswith(split) and (model.has_baselines or "baseline" not in name)
        }

    def combine(self, key: str, models: Mapping[str, Model]) -> Any:
        return (
            {name: model for model in models.values() for name in model.groups}
            if key == "data.only"
            else super().combine(key, models)
        )

    def predict(self, model: Any, inputs: Sequence[str]) -> Iterator[dict[str, Any]]:
        data = self.config.data
        if isinstance(model, Model):
            model = dict.fromkeys(model.groups, model) or {None: model}
        for text in inputs:
            format = data if isinstance(data, Csv) else CsvFormat()
            yield from predict_file(model, Path(os.path.expanduser(text)), format)


def _is_luck(best: boosting.Outcome, baseline: Baseline, params: boosting.Params) -> bool:
    """Trees that were kept for a chance gain make a forecast worse than the last known value."""
    if not boosting.learns_change(baseline.rows, params) or params["objective"] == "quantile":
        return False
    gains = (
        baseline.is_beaten(name, best.predicted, baseline.predicted) for name in ("rmse", "mae")
    )
    return not any(gains)
