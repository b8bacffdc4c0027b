import datetime
import json
import shutil
import time
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import datasets, metrics

from engine import InputError
from harness import alive, config_of, real_data, record, results, table, until
from tasks.tabular import boosting
from tasks.tabular.columns import feature_names
from tasks.tabular.folds import split
from tasks.tabular.models import Model
from tasks.tabular.params import lightgbm_params
from tasks.tabular.rows import load_rows
from tasks.tabular.scores import score
from tasks.tabular.task import TabularTask

pytestmark = pytest.mark.usefixtures("data_cache")

CSV = ["data.name=csv", "data.path=sales.csv", "data.target=units"]
SALES = [*CSV, "data.time=date", "data.group=shop"]
QUICK = ["model.rounds=30", "model.learning_rate=0.3", "model.min_data_in_leaf=5"]
SHOPS = {"BRK/B": 0, "7203.T": 100, "NA": 200, "../x": 300, "=1+1": 400}


def write_sales(shops=SHOPS, days=120, tiny=False):
    """Shuffled. Each shop has a level of its own, and sells more on Sundays and in the sun."""
    rng, first = np.random.default_rng(0), datetime.date(2024, 1, 1)
    frame = pd.DataFrame(
        [(shop, first + datetime.timedelta(day)) for shop in shops for day in range(days)]
        + [("tiny", first + datetime.timedelta(day)) for day in range(4 * tiny)],
        columns=["shop", "date"],
    )
    frame["sky"] = rng.choice(["sun", "rain", "fog"], len(frame))
    frame["price"] = np.where(
        rng.random(len(frame)) < 0.1, np.nan, rng.integers(99, size=len(frame)) * 25.5
    )
    frame["units"] = frame.shop.map(shops).fillna(0) + rng.normal(size=len(frame)).round(2)
    frame["units"] += 10 * (frame.sky == "sun") + 20 * (
        pd.to_datetime(frame.date).dt.day_of_week == 6
    )
    frame = frame.sample(frac=1, random_state=0)
    frame.to_csv("sales.csv", index=False)
    return frame


def rows_and_splits(*overrides):
    data = config_of("tabular", *overrides).data
    return (rows := load_rows(data)), split(rows, data)


# Folds


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(1, 30), min_size=25, max_size=40), st.integers(0, 3), st.randoms())
def test_every_folds_training_times_precede_its_validation_times(repeats, gap, random):
    """The target is the day itself, so that the check does not rest on how dates were read."""
    days = [day for day, count in enumerate([9, *repeats]) for _ in range(count)]
    random.shuffle(days)
    lines = [f"{datetime.date(2024, 1, 1) + datetime.timedelta(d):%-m/%-d/%Y},{d}" for d in days]
    Path("sales.csv").write_text("\n".join(["date,units", *lines]))
    rows, splits = rows_and_splits(*CSV, "data.time=date", f"data.gap={gap}", "data.folds=3")
    train, test = rows.y[splits.train], rows.y[splits.test]
    assert test.min() - train.max() == gap + 1 and test.max() == max(days)
    validated = np.concatenate([train[val] for _, val in splits.folds])
    assert sorted(validated) == sorted(day for day in days if validated[0] <= day <= train.max())
    for learn, val in splits.folds:
        assert sorted(train[learn]) == sorted(day for day in days if day < train[val].min() - gap)
        assert len(val) == sum(train[val].min() <= day <= train[val].max() for day in days)


def test_without_a_time_folds_are_seeded_and_stratified():
    rows, splits = rows_and_splits("data.name=breast_cancer")
    assert sorted([*splits.train, *splits.test]) == list(range(569)) and len(splits.test) == 85
    assert sorted(np.concatenate([val for _, val in splits.folds])) == list(range(484))
    for numbers in [splits.test, *(splits.train[val] for _, val in splits.folds)]:
        assert abs(rows.y[numbers].sum() - len(numbers) * 357 / 569) <= 1.5
    assert all(sorted([*learn, *val]) == list(range(484)) for learn, val in splits.folds)
    tests = [
        rows_and_splits("data.name=breast_cancer", k)[1].test
        for k in ("seed=1", "data.split_seed=1")
    ]
    assert (tests[0] == splits.test).all() and (tests[1] != splits.test).any()


@pytest.mark.parametrize("name, classes", [("diabetes", 0), ("breast_cancer", 2), ("wine", 3)])
def test_cross_validation_agrees_with_lightgbms_own_and_never_sees_the_test_rows(name, classes):
    rows, splits = rows_and_splits(f"data.name={name}")
    params = lightgbm_params(config_of("tabular").model, classes, 0, 1, gpu=False)
    x, y = rows.x[splits.train], rows.y[splits.train]
    stopping = [lgb.early_stopping(10, verbose=False)]
    theirs = lgb.cv(
        params, lgb.Dataset(x, y), 500, splits.folds, callbacks=stopping, return_cvbooster=True
    )
    rows.x, rows.y = rows.x.copy(), rows.y.copy()
    rows.x[splits.test], rows.y[splits.test] = 1e30, np.nan
    ours = boosting.cross_validate(rows, splits, params, 500, 10, lambda *_: None)
    boosters = zip(theirs["cvbooster"].boosters, splits.folds, strict=True)
    expected = [b.predict(x[val], num_iteration=ours.rounds) for b, (_, val) in boosters]
    assert abs(ours.rounds - theirs["cvbooster"].best_iteration) <= 2  # it weighs folds equally
    np.testing.assert_allclose(ours.predicted, np.concatenate(expected), rtol=1e-9)
    loss = metrics.log_loss if classes else metrics.mean_squared_error
    assert ours.loss == pytest.approx(loss(ours.truth, ours.predicted))
    assert score("loss", ours.truth, ours.predicted, classes) == pytest.approx(ours.loss)


# Config and data


@pytest.mark.parametrize(
    "keys, message",
    [
        ("model.num_leafs=3", "Did you mean model.num_leaves"),
        ("model.params.max_binn=3", "no parameter max_binn. Did you mean max_bin"),
        ("model.params.application=l1", "conflicts with model.objective"),
        ("model.params.n_estimators=5", "conflicts with model.rounds"),
        ("model.params.n_jobs=64", "conflicts with hardware.threads"),
        ("model.params={min_child_weight:\t1,min_hessian:\t2}", "are one parameter"),
        ("model.params.drop_rate=0.2", "only when model.name is dart"),
        ("model.params.max_bin='9\tnum_threads=64'", "cannot hold a space"),
        ("model.bagging_fraction=0.5 model.params.subsample_freq=0", "bagging_fraction conflicts"),
        ("model.name=dart model.rounds=100000", "less than or equal to 2000"),
        ("model.name=dart model.patience=5", "only when model.name is gbdt"),
        ("model.params.weight_column=1", "has no effect"),
        ("model.params.top_rate=0.1", "only with data_sample_strategy"),
        ("model.params.monotone_constraints=[1]", "for each feature"),
        ("model.objective=binary", "data.kind regression"),
        ("select.metric=val/accuracy", "must be one of val/loss, val/rmse"),
        ("optim.lr=0.1", "model.learning_rate"),
    ],
)
def test_a_misspelt_or_conflicting_parameter_is_an_error(keys, message):
    with pytest.raises(InputError, match=message):
        TabularTask(config_of("tabular", *keys.split(" "))).prepare()


def test_an_exported_file_gives_the_same_arrays_as_a_clean_one():
    frame = write_sales(SHOPS | {"東京": 5}, days=40)
    clean = rows_and_splits(*SALES)[0]
    assert clean.schema["groups"] == sorted([*SHOPS, "東京"])
    assert feature_names(clean.schema) == ["shop", "sky", "price"] + [
        f"date_{part}" for part in ("month", "day", "day_of_week", "day_of_year")
    ]
    frame["date"] = pd.to_datetime(frame.date).dt.strftime("%d.%m.%Y")
    frame["price"] = [f"{p:_.1f}".replace(".", ",").replace("_", ".") for p in frame.price]
    frame.columns = [f" {name.upper()} " for name in frame]
    text = "Sales 2024\n\n" + frame.to_csv(index=False, sep=";", decimal=",") + ";;;;\nx;;;;\n"
    Path("sales.csv").write_text(text, encoding="cp932", newline="\r\n")
    assert rows_and_splits(*SALES, "data.encoding=shift_jis")[0].digest == clean.digest


@pytest.mark.parametrize(
    "cells, kind, classes",
    [
        ("0 1.0 1 0", "auto", ["0", "1.0"]),
        ("NA EU NA EU", "auto", ["EU", "NA"]),
        ("1 2.5", "auto", []),
    ]
    + [
        ("10 9 10", "auto", ["9", "10"]),
        ("1 2 3", "regression", []),
        ("007 008", "auto", ["007", "008"]),
    ],
)
def test_the_kind_follows_from_the_target_or_the_key(cells, kind, classes):
    Path("sales.csv").write_text("x,units\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    data = config_of("tabular", *CSV, f"data.kind={kind}").data
    assert load_rows(data).schema["classes"] == classes


def test_rows_without_a_target_are_warned_of():
    frame = write_sales(days=30)
    frame.astype({"units": object}).replace({"units": {frame.units.iloc[0]: "－"}}).to_csv(
        "sales.csv", index=False
    )
    rows = rows_and_splits(*SALES)[0]
    assert len(rows.y) < 150 and np.isfinite(rows.y).all()
    assert "row 2 is one" in rows.schema["notes"][0]


def test_the_loss_compares_between_objectives_and_class_bagging_is_not_ignored():
    def validated(*keys):
        return TabularTask(config_of("tabular", *QUICK, *keys)).validate(1, gpu=False)

    poisson = validated(
        "model.objective=poisson", "model.params.interaction_constraints=[[2,3],[8]]"
    )
    assert poisson["val/loss"] == pytest.approx(poisson["val/rmse"] ** 2)
    assert poisson["val/objective_loss"] < 0
    plain = validated("data.name=breast_cancer")
    assert validated("data.name=breast_cancer", "model.params.neg_bagging_fraction=0.2") != plain


def test_each_groups_rows_are_encoded_for_its_own_model():
    write_sales({"a": 0, "b": 100})
    models, found = {}, {}
    for shop, unused in (("a", "price"), ("b", "sky")):
        keys = [*SALES, *QUICK, f"data.only={shop}", f"data.drop=[{unused}]"]
        (rows, splits), task = rows_and_splits(*keys), TabularTask(config_of("tabular", *keys))
        models[shop] = Model(
            boosting.refit(rows, splits, task.params(rows, 1, False), 20), rows.schema, [shop]
        )
        found[shop] = sorted(models[shop].booster.predict(rows.x))
    predicted = list(task.predict(models, ["sales.csv"]))
    assert found == {s: sorted(r["prediction"] for r in predicted if r["shop"] == s) for s in "ab"}


def test_keys_that_only_networks_read_are_named():
    config = config_of("tabular", "train.epochs=3", "hardware={precision: bf16, threads: 1}")
    assert config.idle_keys() == ["train.epochs", "hardware.precision"]


@pytest.mark.parametrize("rows, threads", [(400, 1), (4000, 2), (9000, 3)])
def test_a_small_table_gets_fewer_threads_and_the_same_trees(rows, threads):
    x, y = datasets.make_friedman1(rows, 10, noise=1.0, random_state=0)
    pd.DataFrame(x).add_prefix("x").assign(units=y).to_csv("sales.csv", index=False)
    task = TabularTask(config := config_of("tabular", *CSV))
    params = task.params(load_rows(config.data), 3, gpu=False)
    assert params["num_threads"] == threads
    ours, other = (
        lgb.train(params | {"num_threads": n}, lgb.Dataset(x, y), 5) for n in (threads, 4)
    )
    assert np.array_equal(ours.predict(x), other.predict(x))


# Whole runs


@pytest.mark.parametrize("name, model", [("diabetes", "gbdt"), ("wine", "dart")])
def test_a_run_saves_a_model_that_plain_lightgbm_opens(cli, name, model):
    keys = [f"data.name={name}", f"model.name={model}", "model.rounds=80", "hardware.threads=1"]
    found = cli.train("tabular", "run", *keys).result["metrics"]
    booster, (rows, splits) = lgb.Booster(model_file="run/model.txt"), rows_and_splits(*keys)
    assert (
        booster.current_iteration() == found["train/rounds"] and booster.params["num_threads"] == 1
    )
    assert (found["train/rounds"] == 80) == (model == "dart") and booster.params[
        "boosting"
    ] == model
    truth, predicted = rows.y[splits.test], booster.predict(rows.x[splits.test])
    if name == "wine":
        assert found["test/accuracy"] == metrics.accuracy_score(truth, predicted.argmax(1)) > 0.9
    else:
        assert found["test/rmse"] == pytest.approx(
            metrics.root_mean_squared_error(truth, predicted)
        )
        assert found["test/r2"] == pytest.approx(metrics.r2_score(truth, predicted))
    importances = json.loads(Path("run/importances.json").read_text())["features"]
    assert importances[0]["gain"] == pytest.approx(booster.feature_importance("gain").max())
    for part in ("val", "test"):
        assert cli.run("evaluate.py", "run", "--split", part).result.items() <= found.items()

    frame = getattr(datasets, f"load_{name}")(as_frame=True).data
    frame.iloc[:3, ::-1].to_csv("new.csv", index=False)
    expected = booster.predict(frame.to_numpy()[:3])
    expected = (
        [f"class_{n}" for n in expected.argmax(1)] if name == "wine" else [*map(str, expected)]
    )
    assert [row["prediction"] for row in table(cli.run("predict.py", "run", "new.csv"))] == expected
    Path("run/model.txt").write_text(Path("run/model.txt").read_text()[:5000])
    assert "damaged" in cli.run("predict.py", "run", "new.csv", status=2).err


@pytest.mark.parametrize("device", ["cuda", "gpu"])
def test_a_gpu_that_this_build_cannot_use_gets_a_clear_message(cli, device):
    run = cli.start("train.py", "-c", cli.config("tabular"), f"model.params.device={device}")
    if until(lambda: run.poll() is not None) and run.poll() == 0:
        pytest.skip(f"this LightGBM can use the {device} device")
    assert f"cannot use the {device} device" in run.wait(2).err and "Traceback" not in run.err


@pytest.fixture(scope="module")
def searched(once):
    """A search for each shop, in a folder that also holds sales.csv."""
    with once() as cli:
        write_sales(tiny=True)
        return cli.sweep("sweeps/tabular", "sweep", *SALES, *QUICK, "sweep.trials=2")


@pytest.fixture
def best(searched):
    """The rows of best.csv, from a copy of that sweep in the test's own folder."""
    shutil.copytree(searched.result["sweep"], "sweep")
    return {row["group"].lstrip("'"): row for row in results(Path("sweep"), "best.csv")}


def test_a_group_that_is_too_small_is_left_out_by_name(searched, best):
    assert "too few" in best.pop("tiny")["error"] and "data.only=tiny is left out" in searched.err
    assert best.keys() == SHOPS.keys() and searched.result["best"]["tiny"] is None


def test_each_group_has_its_own_winner(searched, best):
    trials, folder = results(Path("sweep")), Path(searched.result["sweep"])
    for shop, row in ((shop, best[shop]) for shop in SHOPS):
        own = [trial for trial in trials if trial["data.only"].lstrip("'") == shop]
        assert len(own) == 2 and float(row["test/rmse"]) < 4
        assert row["trial"] == min(own, key=lambda trial: float(trial["val/loss"]))["trial"]
        assert Path(searched.result["best"][shop]["run"]) == folder / row["run"]
        assert Path(row["config"]).parent == Path("best") and row["run"] in searched.err
    assert '"groupKey":"data.only"' in Path("sweep/report.html").read_text()


def test_only_the_winners_get_a_final_model(best):
    with_model = {path.parent.name for path in Path("sweep").glob("trials/*/model.txt")}
    assert with_model == {best[shop]["trial"] for shop in SHOPS}


def test_each_row_is_predicted_by_its_groups_winner(cli, best):
    new = write_sales().iloc[:40]
    new[["price", "date", "sky", "shop"]].rename(columns=str.title).to_csv(
        "new.csv", sep=";", index=False
    )
    rows = table(cli.run("predict.py", "sweep", "new.csv"))
    assert [row["shop"].lstrip("'") for row in rows] == new.shop.tolist()
    assert np.abs(np.array([row["prediction"] for row in rows], float) - new.units).mean() < 3


def test_rows_that_no_winner_can_predict_are_refused(cli, best):
    new = write_sales().iloc[:40]
    new.drop(columns="sky").to_csv("new.csv", index=False)
    assert "no column sky" in cli.run("predict.py", "sweep", "new.csv", status=2).err
    new.assign(shop=["NA", "東京"] * 20).to_csv("new.csv", index=False, encoding="cp932")
    refused = cli.run("predict.py", "sweep", "new.csv", "--set", "data.encoding=cp932", status=2)
    assert "row 3, column shop: '東京' is not a group" in refused.err


def test_a_winners_config_repeats_its_score(cli, best):
    again = cli.run("train.py", "-c", Path("sweep", best["NA"]["config"])).result["metrics"]
    assert again["test/rmse"] == pytest.approx(float(best["NA"]["test/rmse"]))


def test_a_loser_gets_its_final_model_on_request(cli, best):
    loser = next(path for path in Path("sweep/trials").iterdir() if not any(path.glob("model.*")))
    assert "train.py --resume" in cli.run("evaluate.py", loser, status=2).err
    assert "test/rmse" in cli.run("train.py", "--resume", loser).result["metrics"]


def test_other_data_is_named_in_an_evaluation_and_refused_in_a_resume(cli, best):
    write_sales(days=121, tiny=True)
    winner, other = Path("sweep", best["NA"]["run"]), "data.path=sales.csv"
    assert "other data" in cli.run("evaluate.py", winner, other).err
    resumed = cli.run("sweep.py", "--resume", "sweep", "sweep.trials=3", other, status=2)
    assert "other data" in resumed.err


def test_weather_is_predicted_within_three_degrees_in_each_city(cli):
    keys = [f"data.path={real_data('weather.csv')}", "data.target=temp_max", "data.time=date"]
    sweep = cli.start_sweep(
        "sweeps/tabular", "sweep", "data.name=csv", *keys, "data.group=location"
    )
    seen = set()
    until(
        lambda: time.sleep(0.2) or sweep.poll() is not None or seen.update(sweep.descendants()), 300
    )
    best = sweep.wait().result["best"]
    assert sorted(best) == ["New York", "Seattle"] and len(results(Path("sweep"))) == 60
    assert all(record(Path(city["run"]))["metrics"]["test/rmse"] <= 3.0 for city in best.values())
    assert len(seen) > 10 and not any(map(alive, seen))
