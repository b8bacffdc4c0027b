"""The tabular task's forecasts, baselines and warnings."""

import json
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import metrics

from engine import InputError
from harness import config_of, real_data, results, table
from tasks.tabular import boosting
from tasks.tabular.columns import feature_names
from tasks.tabular.folds import split
from tasks.tabular.rows import load_rows
from tasks.tabular.task import TabularTask
from tasks.tabular.timeline import following, spelt

pytestmark = pytest.mark.usefixtures("data_cache")

DATED = ["data.name=csv", "data.path=prices.csv", "data.target=close", "data.time=date"]
GROUPED = [*DATED, "data.group=ticker"]
PAST = ["data.lags=[1,3]", "data.windows=[4]"]


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO)


def walks(days=200, tickers="AB", seed=0, drift=0.0):
    """Random walks on working days, of which each ticker starts a week after the one before."""
    rng, frames = np.random.default_rng(seed), []
    for n, ticker in enumerate(tickers):
        close = (100 * (n + 1) + rng.normal(drift, size=days).cumsum()).round(2)
        frame = pd.DataFrame({"date": pd.bdate_range("2022-01-03", periods=days), "close": close})
        frames.append(frame.assign(ticker=ticker, volume=rng.integers(999, size=days))[5 * n :])
    return pd.concat(frames, ignore_index=True)


def save(frame):
    frame.sample(frac=1, random_state=0).to_csv("prices.csv", index=False)
    return frame


def train(*keys):
    task = TabularTask(config_of("tabular", *keys))
    task.prepare()
    folder = Path(tempfile.mkdtemp(dir="."))
    run = SimpleNamespace(dir=folder, threads=1, device="cpu", log=lambda *_: None)
    found = task.fit(run)
    found |= task.finish(run, found)
    model = task.load_model(folder)

    def predict(path="prices.csv"):
        return pd.DataFrame(task.predict(model, [path]))

    return SimpleNamespace(task=task, dir=folder, metrics=found, model=model, predict=predict)


# Features and folds


@pytest.mark.parametrize("horizon", [0, 1, 3])
def test_the_target_and_the_features_equal_a_plain_loops(horizon):
    frame = save(walks(30))
    rows = load_rows(
        config_of("tabular", *GROUPED, *PAST, f"data.horizon={horizon or 'null'}").data
    )
    names = [f"close_{name}" for name in ("last", "lag_1", "lag_3", "mean_4", "std_4")]
    x = rows.x[:, [feature_names(rows.schema).index(name) for name in names]]
    for number, ticker in enumerate("AB"):
        close, expected = frame.close[frame.ticker == ticker].tolist(), []
        for now in range(not horizon, len(close) - horizon):
            known = close[: now + bool(horizon)]
            lags = [close[now - n] - known[-1] if n <= now else np.nan for n in (1, 3)]
            spread = np.std(known[-4:], ddof=1) if known[1:] else np.nan
            mean = np.mean(known[-4:]) - known[-1]
            expected.append([close[now + horizon], known[-1], *lags, mean, spread])
        ours = np.column_stack([rows.y, x])[rows.groups == number]
        np.testing.assert_allclose(ours, expected, atol=1e-8)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 5), st.integers(0, 3), st.integers(0, 99))
def test_changing_rows_after_a_cut_changes_no_feature_or_model_from_before_it(horizon, fold, seed):
    """The cut is where a fold's validation rows begin, or with `fold` 3 the test rows."""
    keys = [*GROUPED, *PAST, f"data.horizon={horizon}", "data.folds=3", "model.min_data_in_leaf=3"]
    config, rng = config_of("tabular", *keys), np.random.default_rng(seed)
    frame = walks(90, seed=seed).assign(sky=lambda f: rng.choice(["sun", "rain"], len(f)))
    frame = frame.drop(rng.choice(len(frame), 15, replace=False))

    def before_the_cut():
        rows = load_rows(config.data)
        splits, params = split(rows, config.data), TabularTask(config).params(rows, 1, False)
        cut = rows.times[[*splits.parts(), splits][fold][1][0]]
        sets = [train for train, _ in boosting.fold_sets(rows, splits, params)]
        booster = lgb.train(params, [*sets, boosting.binned(rows, splits.train, params)][fold], 5)
        assert booster.feature_importance().any()
        return rows.stamps[cut], rows.x[rows.times < cut], booster.model_to_string()

    save(frame)
    cut, x, model = before_the_cut()
    later = frame.date >= cut
    frame.loc[later, ["close", "volume"]] = rng.integers(-9999, 9999, (later.sum(), 2))
    frame.loc[later, "sky"] = rng.choice(["fog", "rain", "hail"], later.sum())
    save(frame)
    np.testing.assert_equal(before_the_cut(), (cut, x, model))


def test_a_day_without_a_value_still_counts_as_a_step():
    frame = walks(30, "A")
    frame.loc[10, "close"] = np.nan
    close = save(frame).close.to_numpy()
    rows = load_rows(config_of("tabular", *DATED, "data.horizon=1").data)
    assert rows.y[8:11].tolist() == close[[9, 11, 12]].tolist()
    assert rows.last[8:11].tolist() == close[[8, 9, 11]].tolist()


@pytest.mark.parametrize(
    "keys, message",
    [
        ("data.horizon=1", r"row \d+, column date.*earlier row.*data\.group"),
        ("data.horizon=1 data.time=null", "need data.time"),
        ("data.group=ticker data.horizon=500", "too few rows.*data.horizon"),
        ("data.group=ticker data.horizon=15", "too few.*data.horizon"),
        ("data.group=ticker data.horizon=37 data.only=B", "0 rows.*too few"),
    ],
)
def test_a_forecast_that_cannot_be_made_is_refused(keys, message):
    save(walks(40))
    with pytest.raises(InputError, match=message):
        train(*DATED, *keys.split())


# Scores and baselines


@pytest.mark.parametrize("horizon", [1, 20])
@pytest.mark.parametrize("seed", range(6))
def test_a_random_walk_is_forecast_as_well_as_by_its_last_value_and_no_better(
    seed, horizon, caplog
):
    changes = save(walks(600, "A", seed)).close.diff(horizon)[-round(0.15 * (600 - horizon)) :]
    run = train(*GROUPED, *PAST, f"data.horizon={horizon}")
    found, forecast = run.metrics, run.predict()
    assert found["train/rounds"] == 0 and (forecast.prediction == forecast.last_known).all()
    assert found["test/baseline_rmse"] == pytest.approx(np.sqrt((changes**2).mean()))
    assert found["test/rmse"] == pytest.approx(found["test/baseline_rmse"], rel=0.05)
    assert "no better than the last known value: test/rmse" in caplog.text
    assert "The model beats" not in caplog.text


def test_a_trend_is_followed_past_all_values_that_were_learnt(caplog):
    frame = save(walks(300, "A", drift=3))
    run = train(*GROUPED, "data.horizon=5")
    assert run.metrics["test/rmse"] < 4 < 13 < run.metrics["test/baseline_rmse"]
    assert run.predict().prediction.iloc[0] > frame.close.max()
    assert "The model beats the last known value" in caplog.text


@pytest.mark.parametrize("city", ["Seattle", "New York"])
def test_tomorrows_temperature_beats_todays(city, caplog):
    keys = [f"data.path={real_data('weather.csv')}", "data.target=temp_max", "data.group=location"]
    keys += ["data.horizon=1", "data.lags=[1,2,7]", "data.windows=[7,28]", f"data.only={city}"]
    found = train(*DATED, *keys).metrics
    assert found["test/rmse"] < 0.95 * found["test/baseline_rmse"]
    assert "The model beats the last known value" in caplog.text


def test_a_target_that_was_shifted_by_hand_is_compared_with_its_last_value(caplog):
    frame = walks(400, "A", drift=0.2)
    save(frame.assign(today=frame.close, close=frame.close.shift(-1)))
    found = train(*GROUPED).metrics
    naive = np.sqrt((frame.close.diff()[-60:] ** 2).mean())
    assert found["test/baseline_rmse"] == pytest.approx(naive) and found["test/rmse"] > naive
    assert "no better than the last known value: test/rmse" in caplog.text


def test_beating_the_last_value_of_mere_noise_is_no_gain(caplog):
    save(walks(400, "A").assign(close=np.random.default_rng(1).normal(size=400)))
    found = train(*GROUPED).metrics
    assert found["test/rmse"] < 0.8 * found["test/baseline_rmse"]
    assert "no better than the mean: test" in caplog.text and "model beats" not in caplog.text


@pytest.mark.parametrize("name", ["diabetes", "wine"])
def test_without_times_the_baseline_is_scikit_learns_dummy(name):
    from sklearn.dummy import DummyClassifier, DummyRegressor

    run = train(f"data.name={name}", "model.rounds=5")
    rows = load_rows(run.task.config.data)
    learnt, test, _ = split(rows, run.task.config.data)
    dummy = (DummyClassifier if name == "wine" else DummyRegressor)()
    expected = dummy.fit(rows.x[learnt], rows.y[learnt]).score(rows.x[test], rows.y[test])
    key = "accuracy" if name == "wine" else "r2"
    assert run.metrics[f"test/baseline_{key}"] == pytest.approx(expected)


def test_a_class_is_forecast_and_compared_with_the_last_one():
    frame = walks(200, "A")
    save(frame.assign(close=np.resize(["=up", "=up", "down"], 200)))
    run = train(*GROUPED, "data.horizon=1", "data.lags=[1]", "model.min_data_in_leaf=3")
    assert run.metrics["test/accuracy"] == 1
    assert run.metrics["test/baseline_accuracy"] == pytest.approx(1 / 3)
    assert run.predict()[["last_known", "prediction"]].values.tolist() == [["=up", "down"]]
    assert set(pd.read_csv(run.dir / "out_of_fold.csv").truth) == {"'=up", "down"}


def test_saved_predictions_give_the_metrics_and_point_to_their_rows():
    close = save(walks()).set_index(["ticker", "date"]).close
    run, file = train(*GROUPED, *PAST, "data.horizon=2"), pd.read_csv("prices.csv")
    for name, part in (("out_of_fold", "val"), ("test_predictions", "test")):
        saved = pd.read_csv(run.dir / f"{name}.csv", parse_dates=["forecast_for"])
        assert file.date[saved.row - 2].tolist() == saved.time.tolist()
        assert file.close[saved.row - 2].tolist() == saved.baseline.tolist()
        assert close[zip(saved.group, saved.forecast_for, strict=True)].tolist() == [*saved.truth]
        error = metrics.root_mean_squared_error(saved.truth, saved.prediction)
        assert error == pytest.approx(run.metrics[f"{part}/rmse"])


# Warnings


@pytest.mark.parametrize("horizon, leak", [("null", "high"), (1, "tomorrow")])
def test_a_feature_that_all_but_equals_the_target_is_named(horizon, leak, caplog):
    frame = walks(300, "A", drift=0.3)
    frame["high"] = frame.close + np.random.default_rng(1).random(300)
    save(frame.assign(tomorrow=frame.close.shift(-1)) if horizon == 1 else frame)
    train(*GROUPED, f"data.horizon={horizon}", "model.rounds=2")
    assert f"all but equals, or follows from, {leak}. " in caplog.text


@pytest.mark.parametrize(
    "key, cause",
    [
        ("model.params.min_split_gain=1e9", "by min_gain_to_split (min_split_gain)=1e+09."),
        ("model.min_data_in_leaf=400", "by min_data_in_leaf=400."),
        ("model.lambda_l1=1e9", "by lambda_l1=1e+09."),
        ("data.drop=[date,volume]", "no feature tells the rows apart"),
    ],
)
def test_a_constant_model_is_named_with_its_cause_and_its_one_tree(key, cause, caplog):
    save(walks(200, "A"))
    run = train(*GROUPED, "model={name: dart, rounds: 20}", key)
    assert "The model is a constant" in caplog.text and cause in caplog.text
    assert run.metrics["train/rounds"] == (run.dir / "model.txt").read_text().count("Tree=") == 1


# Predicting


@pytest.mark.parametrize(
    "frequency",
    ["D", "B", "W-FRI", "2W", "4W", "MS", "ME", "BME", "QS", "QE", "YS", "h", "bh", "15min", "s"],
)
@pytest.mark.parametrize("length", [60, 63])
def test_dates_go_on_as_pandas_would_continue_them(frequency, length):
    dates = pd.date_range("2019-01-01", periods=length + 12, freq=frequency).as_unit("us").values
    np.testing.assert_array_equal(following(dates[:length], 12), dates[length:])


def test_times_that_are_numbers_go_on_as_numbers():
    assert spelt(following(np.array([1990.0, 1995, 2000]), 2)) == ["2005", "2010"]
    assert spelt(following(np.array([200910.0, 200911]), 2)) == ["200912", "201001"]


def test_dates_on_three_days_of_the_week_go_on_so():
    dates = pd.bdate_range("2024-01-01", periods=20, freq="C", weekmask="Mon Wed Fri")
    dates = dates.as_unit("us").values
    np.testing.assert_array_equal(following(dates[:15], 5), dates[15:])


def test_a_forecast_from_a_files_last_rows_is_what_the_test_scored():
    frame = walks(300)
    save(frame.assign(close=frame.close + 9 * (np.arange(len(frame)) % 4 == 0)))
    run = train(*GROUPED, *PAST, "data.horizon=3")
    file = pd.read_csv("prices.csv")
    file[file.date.between("2023-01-20", "2023-02-09")].to_csv("recent.csv", index=False)
    ours = run.predict("recent.csv").set_index(["ticker", "forecast_for"]).sort_index()
    assert [*ours.index] == [(t, f"2023-02-{day}") for t in "AB" for day in (10, 13, 14)]
    tested = pd.read_csv(run.dir / "test_predictions.csv").set_index(["group", "forecast_for"])
    assert run.metrics["train/rounds"] > 10
    np.testing.assert_allclose(ours.prediction, tested.prediction[ours.index])


def test_too_short_a_history_is_warned_of(caplog):
    frame = save(walks(100, "A"))
    run = train(*GROUPED, "data.horizon=1", "data.windows=[20]")
    save(frame[-5:])
    assert (
        len(run.predict()) == 1 and "5 row(s), and the forecast looks back over 20" in caplog.text
    )


def test_without_a_horizon_a_row_with_an_empty_target_is_predicted():
    frame = walks(100, "A")
    frame.loc[99, "close"] = np.nan
    last = save(frame).close[98]
    newest = train(*GROUPED, *PAST).predict().sort_values("date").iloc[-1]
    assert newest.last_known == last and newest.prediction == pytest.approx(last, abs=1)


def test_a_sweep_over_a_folder_refits_each_winner_and_forecasts_past_the_end(cli):
    Path("prices").mkdir()
    frame = walks(150, ["BRK.B", "7203.T"], drift=1)
    for ticker, own in [*frame.groupby("ticker"), ("NEW", frame[:3])]:
        own.drop(columns="ticker").to_csv(f"prices/{ticker}.csv.gz", index=False)
    keys = [*DATED, *PAST, "data.path=prices", "data.horizon=1", "data.refit=true"]
    done = cli.sweep("sweeps/tabular", "sweep", *keys, "sweep.trials=1")
    assert "data.only=NEW is left out" in done.err
    rows = table(cli.run("predict.py", "sweep", "prices"))
    assert [(r["file"], r["forecast_for"], r["learned_until"]) for r in rows] == [
        (ticker, "2022-08-01", "2022-07-29") for ticker in ("7203.T", "BRK.B")
    ]
    assert table(cli.run("predict.py", "sweep", "prices/BRK.B.csv.gz")) == rows[1:]

    best = next(row for row in results(Path("sweep"), "best.csv") if row["group"] == "BRK.B")
    winner = Path("sweep", best["run"])
    assert json.loads((winner / "tested/model.json").read_text())["learned_until"] < "2022-07"
    again = cli.run("evaluate.py", winner).result
    for name in ("test/rmse", "test/baseline_rmse"):
        assert again[name] == pytest.approx(float(best[name]))
