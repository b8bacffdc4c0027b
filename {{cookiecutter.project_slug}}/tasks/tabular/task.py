"""The tabular task. It trains in its own way, so it is a plain `Task`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import InputError, Run, Task, atomic_write
from tasks._files.config import CsvFormat
from tasks._files.folder import has_groups
from tasks.tabular import boosting, diagnosis, fallback
from tasks.tabular.baselines import Baseline, Parts
from tasks.tabular.columns import feature_names
from tasks.tabular.config import Csv, TabularConfig
from tasks.tabular.fallback import Fallback
from tasks.tabular.folds import Splits, split
from tasks.tabular.held_out import save_predictions
from tasks.tabular.models import Model
from tasks.tabular.params import check_against_data, lightgbm_params, patience
from tasks.tabular.predicting import predict_file
from tasks.tabular.rows import Rows, groups, load_rows, some
from tasks.tabular.scores import metric_names

log = logging.getLogger(__name__)

OBJECTIVE = "objective_loss"  # LightGBM's own measure of model.objective
CELLS_PER_THREAD = 20_000  # with fewer, waking a thread takes longer than its share of the work
OUT_OF_FOLD = "out_of_fold.npy"  # quick to write in each trial; `finish` makes the CSV file


class TabularTask(Task):
    config: TabularConfig

    def prepare(self) -> str:
        config, rows = self.config, load_rows(self.config.data)
        classes = len(rows.schema["classes"])
        known = [f"val/{name}" for name in [*metric_names(classes, bool(rows.forecast)), OBJECTIVE]]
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
        if not isinstance(data, Csv) or not (data.group or has_groups(data.path, data)):
            return "data.only", []
        return "data.only", groups(data) if data.only is None else [data.only]

    def params(self, rows: Rows, threads: int, gpu: bool) -> dict[str, Any]:
        classes = len(rows.schema["classes"])
        threads = max(1, min(threads, rows.x.size // CELLS_PER_THREAD))
        usual: dict[str, Any] = {}
        if getattr(self.config.data, "rules", 1) > 1:
            # LightGBM's own limits on a category's rows forbid every split in a small table.
            usual["min_data_per_group"] = min(100, 1 + len(rows.y) // 50)
            usual["cat_smooth"] = min(10, 1 + len(rows.y) // 100)
        if rows.forecast:
            usual["max_bin"] = 63
            # The median is robust, but where many values are 0 it is mostly 0 too.
            if not (classes or rows.forecast["is_intermittent"]):
                usual["objective"] = "l1"
        return lightgbm_params(self.config.model, classes, self.config.seed, threads, gpu, usual)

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
        kind = f"{classes} classes" if classes else "regression"
        log.info(
            f"Data: {len(splits.train):,} {'forecasts' if rows.forecast else 'rows'} in "
            f"{len(splits.folds)} fold(s), {len(splits.test):,} for the test; {kind} (data.kind); "
            f"features {some(names, 30)}."
        )
        diagnosis.warn_of_leaks(rows, splits.train)

        baseline, select = self.baseline(rows, splits.parts()), self.config.select.metric

        def report(at: boosting.Outcome) -> None:
            if run:
                name = select.removeprefix("val/")
                value = at.loss if name == OBJECTIVE else baseline.score(name, at.predicted)
                run.log({select: value}, at.rounds)

        with boosting.explained(params):
            best = boosting.cross_validate(
                rows, splits, params, model.rounds, patience(model), report
            )
            if patience(model) and _is_luck(best, baseline, params):
                best = boosting.cross_validate(rows, splits, params, 0, None, lambda _: None)
        if run:
            with atomic_write(run.dir / OUT_OF_FOLD) as partial, partial.open("wb") as file:
                np.save(file, best.predicted)
        predicted, _ = self.with_fallback(baseline, best.predicted)
        baseline.judge("val", predicted, select)
        metrics = baseline.scores("val", predicted) | {f"val/{OBJECTIVE}": best.loss}
        return metrics | {"train/rounds": best.rounds}

    def baseline(self, rows: Rows, parts: Parts, chosen: Fallback | None = None) -> Baseline:
        return Baseline(rows, parts, getattr(self.config.data, "gap", 0), chosen and chosen.naive)

    def with_fallback(
        self, baseline: Baseline, predicted: NDArray[Any]
    ) -> tuple[NDArray[Any], Fallback | None]:
        """Put the baseline in the place of the validation's forecasts, where it is better."""
        if not (baseline.rows.forecast and baseline.rows.start):
            return predicted, None
        # A quantile is not meant to be closest.
        chosen = fallback.choose(baseline, predicted, self.config.model.objective != "quantile")
        naive = baseline.rows.start.naive[baseline.numbers]
        return chosen.apply(predicted, naive, baseline.series), chosen

    def finish(self, run: Run, metrics: Mapping[str, float]) -> Mapping[str, float]:
        data, rows = self.config.data, load_rows(self.config.data)
        splits, rounds, chosen = split(rows, data), int(metrics["train/rounds"]), None
        if (run.dir / OUT_OF_FOLD).exists():
            sizes = [len(val) for _, val in splits.folds]
            folds = np.repeat(np.arange(len(sizes)) + 1, sizes)
            baseline = self.baseline(rows, splits.parts())
            predicted, chosen = self.with_fallback(baseline, np.load(run.dir / OUT_OF_FOLD))
            save_predictions(run.dir / "out_of_fold.csv", baseline, predicted, chosen, folds)
        if chosen:
            fallback.report(chosen, rows.schema["groups"], rows.groups)
        model = replace(self.final_model(rows, splits, rounds, run), fallback=chosen)
        params = self.params(rows, run.threads, run.device != "cpu")
        diagnosis.warn_if_constant(model.booster, rows, splits.train, params)
        tested = self.test(model, run.threads, run.dir) if len(splits.test) else {}
        refits = data.is_forecast if data.refit is None else data.refit
        if refits and tested:
            everything = np.arange(len(rows.y))
            if rows.sides is not None and not rows.forecast:
                everything = np.union1d(splits.train, splits.test)
            whole = self.final_model(rows, splits._replace(train=everything), rounds, run)
            model = replace(whole, fallback=chosen, tested=model)
        model.save(run.dir)
        if model.learned_until:
            is_whole = refits or not tested
            advice = "" if is_whole else " With data.refit=true it learns from the test rows too."
            log.info(f"The model has learned from the rows up to {model.learned_until}.{advice}")
        return tested | {"train/rounds": model.booster.current_iteration()}

    def final_model(self, rows: Rows, splits: Splits, rounds: int, run: Run) -> Model:
        params = self.params(rows, run.threads, run.device != "cpu")
        with boosting.explained(params):
            booster = boosting.refit(rows, splits, params, rounds)
        names = rows.schema["groups"]
        learnt = [names[at] for at in np.unique(rows.groups)] if names else []
        if rows.forecast and getattr(self.config.data, "only", None) is None:
            learnt = names  # A series of one row has taught nothing, but can be forecast.
        seen = rows.times if rows.due is None else rows.due
        until = None if seen is None else rows.dates(seen[splits.train].max(keepdims=True))[0]
        return Model(booster, rows.schema, learnt, until, boosting.learns(rows, params))

    def test(self, model: Model, threads: int, folder: Path | None = None) -> dict[str, float]:
        rows = load_rows(self.config.data, model.schema)
        train, test, _ = split(rows, self.config.data)
        if not len(test):
            why = "data.test_fraction is 0" if rows.sides is None else "The file marks no test rows"
            raise InputError(f"{why}, so there is no test set. Try --split val.")
        start = rows.start and rows.start.take(test)
        predicted = model.predict(rows.x[test], start, rows.groups[test], threads)
        baseline = self.baseline(rows, [(train, test)], model.fallback)
        baseline.judge("test", predicted, self.config.select.metric)
        if folder:
            save_predictions(folder / "test_predictions.csv", baseline, predicted, model.fallback)
        return baseline.scores("test", predicted)

    # A trained run

    def load_model(self, run_dir: Path) -> Model:
        return Model.load(run_dir)

    def evaluate(self, model: Model, split: str) -> Mapping[str, float]:
        threads = int(os.environ.get("OMP_NUM_THREADS", "0"))  # the engine has set it
        if split == "val":  # the final model has seen those rows, so the folds are trained again
            metrics = self.validate(threads, self.config.hardware.device != "cpu")
        else:
            metrics = self.test(model.tested or model, threads)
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
    """Under data.rules 1, a forecast keeps no tree for what may be a chance gain."""
    is_change = boosting.learns(baseline.rows, params) == "change" and not baseline.rows.forecast
    if not is_change or params["objective"] == "quantile":
        return False
    gains = (
        baseline.is_beaten(name, best.predicted, baseline.predicted) for name in ("rmse", "mae")
    )
    return not any(gains)
