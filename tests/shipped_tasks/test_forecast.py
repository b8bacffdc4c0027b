"""The tabular task's forecasts, baselines and warnings."""

import json
import logging
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn import metrics

from engine import InputError
from harness import config_of, real_data, results, table
from tabular_runs import train
from tasks.tabular import boosting
from tasks.tabular.columns import feature_names
from tasks.tabular.folds import split
from tasks.tabular.rows import load_rows
from tasks.tabular.task import TabularTask
from tasks.tabular.timeline import find_clock, spelt

pytestmark = pytest.mark.usefixtures("data_cache")

DATED = ["data.name=csv", "data.path=prices.csv", "data.target=close", "data.time=date"]
GROUPED = [*DATED, "data.group=ticker"]
QUICK = ["model.rounds=30", "model.learning_rate=0.2", "data.folds=2"]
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


def series(values, frequency="D", start="2023-01-02", **columns):
    dates = pd.date_range(start, periods=len(values), freq=frequency)
    return pd.DataFrame({"date": dates, "close": values, **columns})


def waves(steps, season, noise=0.0, seed=0):
    shape = 100 + 30 * np.sin(np.arange(steps) * 2 * np.pi / season)
    return shape + np.random.default_rng(seed).normal(0, noise, steps)


# Features and folds


@pytest.mark.parametrize("horizon", [0, 1, 3])
def test_the_target_and_the_features_equal_a_plain_loops(horizon):
    frame = save(walks(30).drop([7, 8, 40]))  # Those days still count as steps.
    rows = load_rows(
        config_of("tabular", *GROUPED, *PAST, f"data.horizon={horizon or 'null'}").data
    )
    x = pd.DataFrame(rows.x, columns=feature_names(rows.schema))
    sizes = x[[f"close_{name}" for name in ("last", "lag_1", "lag_3", "mean_4", "std_4")]]
    levels = sizes.to_numpy() * rows.start.scale[:, None] + np.outer(rows.start.base, [1] * 4 + [0])
    has_scale = rows.start.scale > 0
    assert has_scale.mean() > 0.85 and {*x.close_step} == {*range(1, max(1, horizon) + 1)}
    for row in np.flatnonzero(has_scale):
        close = frame[frame.ticker == "AB"[rows.groups[row]]].set_index("date").close.asfreq("B")
        due = pd.Timestamp(rows.stamps[rows.due[row]])
        known = close[: due - pd.offsets.BDay(int(x.close_step[row]))]
        expected = [known.dropna().iloc[-1], *(known.shift(n).iloc[-1] for n in (1, 3))]
        expected += [known[-4:].mean(), known[-4:].std(ddof=0)]
        np.testing.assert_allclose([rows.y[row], *levels[row]], [close[due], *expected], atol=1e-6)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 5), st.integers(0, 3), st.integers(0, 99))
def test_changing_rows_after_a_cut_changes_no_feature_or_model_from_before_it(horizon, fold, seed):
    """The cut is the first origin of a fold's validation, or with `fold` 3 of the test."""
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
        return rows.stamps[cut], rows.x[rows.due <= cut], booster.model_to_string()

    save(frame)
    cut, x, model = before_the_cut()
    later = frame.date > cut
    frame.loc[later, ["close", "volume"]] = rng.integers(-9999, 9999, (later.sum(), 2))
    frame.loc[later, "sky"] = rng.choice(["fog", "rain", "hail"], later.sum())
    save(frame)
    np.testing.assert_equal(before_the_cut(), (cut, x, model))


def test_a_day_without_a_value_still_counts_as_a_step():
    frame = walks(30, "A")
    frame.loc[10, "close"] = np.nan
    close = save(frame).close.to_numpy()
    rows = load_rows(config_of("tabular", *DATED, "data.horizon=1").data)
    assert rows.y[8:10].tolist() == close[[9, 12]].tolist()
    assert rows.start.naive[8:10, 0].tolist() == close[[8, 11]].tolist()


@pytest.mark.parametrize(
    "keys, message",
    [
        ("data.horizon=1", r"row \d+, column date.*earlier row.*data\.group"),
        ("data.horizon=1 data.time=null", "need data.time"),
        ("data.group=ticker data.horizon=500", "too few rows.*data.horizon"),
        ("data.group=ticker data.horizon=1 data.only=B", "too few"),
        ("data.group=ticker data.horizon=1 data.split=random", "split by time"),
        ("data.group=ticker data.horizon=1 data.frequency=W", "less than a step of 7 day"),
        ("data.group=ticker data.horizon=1 data.frequency=fortnight", "must be such as 15min"),
        ("data.group=ticker data.horizon=1 data.frequency=2", "needs a unit"),
    ],
)
def test_a_forecast_that_cannot_be_made_is_refused(keys, message):
    save(walks(40))
    with pytest.raises(InputError, match=message):
        train(*DATED, *keys.split())


# Scores and baselines


@pytest.mark.parametrize("horizon", [1, 10])
@pytest.mark.parametrize("seed", range(4))
def test_a_random_walk_is_forecast_by_its_last_value_at_every_step(seed, horizon, caplog):
    close = save(walks(600, "A", seed)).set_index("date").close
    run = train(*GROUPED, *QUICK, f"data.horizon={horizon}")
    forecast = run.predict()
    assert forecast.prediction.tolist() == [close.iloc[-1]] * horizon
    assert {*forecast.method} == {"last value"} and "is the forecast for A" in caplog.text
    tested = pd.read_csv(run.dir / "test_predictions.csv", parse_dates=["time"])
    naive = metrics.root_mean_squared_error(tested.truth, close[tested.time])
    assert run.metrics["test/baseline_rmse"] == run.metrics["test/rmse"] == pytest.approx(naive)
    assert "no better than the last known value: test/rmse" in caplog.text
    assert "The model beats" not in caplog.text


def test_each_series_gets_the_better_of_the_model_and_its_baseline_in_any_unit():
    rng, steps = np.random.default_rng(0), np.arange(207)
    shapes = {f"wave {n}": waves(207, 7, 1, n) + steps for n in range(3)}
    shapes |= {
        "walk": rng.normal(size=207).cumsum(),
        "repeat": np.resize([3.0, 9, 4, 4, 1, 7, 8], 207),
    }

    def forecast(units):
        save(
            pd.concat(
                series(y[:200] * units.get(name, 1), ticker=name) for name, y in shapes.items()
            )
        )
        run = train(*GROUPED, *QUICK, "data.horizon=7")
        return run.metrics["val/loss"], run.predict().sort_values("forecast_for").groupby("ticker")

    units = {"walk": 2.0**20, "wave 0": 2.0**-10}
    (loss, plain), (scaled_loss, scaled) = forecast({}), forecast(units)
    assert scaled_loss == pytest.approx(loss, rel=0.01)
    assert scaled.method.first().tolist() == ["last season", "last value", *["model"] * 3]
    for name, own in scaled:
        found = own.prediction / units.get(name, 1)
        np.testing.assert_allclose(found, plain.get_group(name).prediction, rtol=0.01)
        assert name == "walk" or np.abs(found - shapes[name][200:]).mean() < 2


@pytest.mark.parametrize(
    "frequency, season", [("15min", 96), ("h", 24), ("B", 5), ("W", 52), ("ME", 12), ("QS", 4)]
)
def test_the_season_of_a_frequency_is_followed_across_missing_rows(frequency, season):
    whole = series(waves(7 * season + 6, season, 0.3), frequency, "1990-01-01")
    past, future = whole[:-6], whole[-6:]
    save(past.drop([len(past) - 2, len(past) // 2]))
    found = train(*DATED, *QUICK, "data.horizon=6").predict()
    assert pd.to_datetime(found.forecast_for).tolist() == future.date.tolist()
    assert np.abs(found.prediction - future.close.to_numpy()).max() < 1.5


@pytest.mark.parametrize("season", [10, 24])
def test_the_season_of_numbered_times_is_found_from_the_values(season):
    values = waves(300 + season, season, 2) - 100
    save(pd.DataFrame({"date": 5 * np.arange(300), "close": values[:300]}))
    found = train(*DATED, *QUICK, f"data.horizon={season}").predict()
    assert found.forecast_for.tolist() == [str(1500 + 5 * n) for n in range(season)]
    assert np.abs(found.prediction - values[300:]).mean() < 3


@pytest.mark.parametrize("objective", ["null", "poisson"])
def test_intermittent_demand_is_forecast_by_its_mean_and_never_below_zero(objective):
    rates = np.array([0, 0.3, 0.3, 0.3, 0.3, 0.3, 1.5])
    sold = np.random.default_rng(0).poisson(np.resize(rates, 700))
    save(series(sold))
    found = train(*DATED, *QUICK, "data.horizon=7", f"model.objective={objective}").predict()
    assert found.prediction.min() >= 0 and found.prediction.argmax() == 6
    assert found.prediction.sum() == pytest.approx(rates.sum(), rel=0.25)


def test_without_a_horizon_a_rows_own_columns_explain_its_target():
    rng = np.random.default_rng(0)
    promoted, price = rng.integers(2, size=400), rng.uniform(1, 3, 400)
    save(series(100 + 50 * promoted - 20 * price, promoted=promoted, price=price))
    found = train(*DATED, "data.lags=[7]", "model.learning_rate=0.2", "data.folds=2").metrics
    assert found["test/rmse"] < 4 < 30 < found["test/baseline_rmse"]


def test_missing_days_are_counted_and_named(caplog):
    frame = series(np.resize([1.0, 1, 1, 1, 2, 14, 9], 210))
    save(frame.drop(np.random.default_rng(0).choice(np.arange(1, 209), 60, replace=False)))
    found = train(*DATED, *QUICK, "data.horizon=7").predict()
    assert found.prediction.tolist() == pytest.approx([1, 1, 1, 1, 2, 14, 9], abs=0.1)
    assert "60 of 210 times have no row" in caplog.text


def test_a_short_series_and_a_constant_one_are_forecast():
    save(series(50 + 4.0 * np.arange(12), "YE"))
    assert train(*DATED, "data.horizon=3").predict().prediction.tolist() == pytest.approx(
        [98, 102, 106], abs=0.3
    )
    save(pd.concat([series([2.5] * 40, ticker="A"), series([7.5], ticker="B")]))
    found = train(*GROUPED, "data.horizon=2").predict().sort_values("ticker")
    assert found.prediction.tolist() == [2.5, 2.5, 7.5, 7.5]


@pytest.mark.parametrize("has_offset", [False, True])
@pytest.mark.parametrize("start", ["2024-10-15 12:00", "2024-03-12 12:00"])
def test_a_clock_change_shifts_no_hour(start, has_offset):
    """The clocks change on the file's last day."""
    hours = pd.date_range(start, periods=312 if "10-" in start else 480, freq="h", tz="Europe/Rome")
    frame = pd.DataFrame({"date": hours if has_offset else hours.tz_localize(None)})
    frame.assign(close=10.5 + hours.hour).to_csv("prices.csv", index=False)
    found = train(*DATED, *QUICK, "data.horizon=24").predict()
    dates = pd.DatetimeIndex(found.forecast_for)
    assert [*dates] == [*pd.date_range(hours[-1].tz_localize(None), periods=25, freq="h")[1:]]
    np.testing.assert_allclose(found.prediction, 10.5 + dates.hour, atol=0.01)


@pytest.mark.parametrize(
    "frequency, parts",
    [
        ("h", lambda t: {"Day": t.date, "Hour": t.hour + 1}),
        ("h", lambda t: {"Y": t.year, "M": t.month, "D": t.day, "H": t.hour}),
        ("30min", lambda t: {"Day": t.strftime("%d %b %Y"), "At": t.strftime("%I:%M %p")}),
        ("30min", lambda t: {"Day": t.date, "Hour": t.hour, "Minute": t.minute}),
        ("MS", lambda t: {"Year": t.year, "Month": t.month_name()}),
        ("QS", lambda t: {"Year": t.year, "Quarter": t.quarter}),
        (
            "W-MON",
            lambda t: {"Year": t.isocalendar().year.array, "Week": t.isocalendar().week.array},
        ),
    ],
)
def test_several_columns_name_a_series_and_give_its_time(frequency, parts):
    times = pd.date_range("2020-01-01", periods=64, freq=frequency)
    one = pd.DataFrame(parts(times)).assign(close=np.arange(64) / 2)
    keys = [(1, 11), (1, 1), (11, 1)]
    save(pd.concat(one[:62].assign(shop=s, item=i, close=one.close + 100 * s + i) for s, i in keys))
    time = f"data.time=[{','.join(parts(times))}]"
    run = train(*DATED, *QUICK, time, "data.group=[shop,item]", "data.horizon=2")
    found = run.predict().groupby(["shop", "item"])
    for shop, item in keys:
        own = found.get_group((str(shop), str(item)))
        assert pd.to_datetime(own.forecast_for).tolist() == [*times[62:]]
        assert own.prediction.tolist() == pytest.approx(one.close[62:] + 100 * shop + item)


def test_a_forecast_is_tested_on_the_rows_that_the_file_marks():
    frame = save(series(waves(100, 7, 1), split=["train"] * 70 + ["val"] * 20 + ["test"] * 10))
    run, days = train(*DATED, *QUICK, "data.horizon=3"), frame.date.astype(str)
    for name, first, end in (("out_of_fold", 70, 90), ("test_predictions", 90, 100)):
        saved = pd.read_csv(run.dir / f"{name}.csv")
        assert {*saved.forecast_for} == {*days[first:end]} and saved.time.min() == days[first - 1]
    save(frame.assign(split=frame.split.sample(frac=1, random_state=0).array))
    with pytest.raises(InputError, match="train, val and test in that order"):
        train(*DATED, "data.horizon=3")


def test_a_trend_is_followed_past_all_values_that_were_learnt(caplog):
    frame = save(walks(300, "A", drift=3))
    run = train(*GROUPED, *QUICK, "data.horizon=5")
    assert run.metrics["test/rmse"] < 3 < 9 < run.metrics["test/baseline_rmse"]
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


def test_a_class_is_forecast_and_compared_with_the_last_season():
    frame = walks(200, "A")
    save(frame.assign(close=np.resize(["=up", "=up", "down"], 200)))
    run = train(*GROUPED, "data.horizon=1", "data.lags=[1]", "model.min_data_in_leaf=3")
    assert run.metrics["test/accuracy"] == 1
    assert run.metrics["test/baseline_accuracy"] == 1  # The season of three days has been found.
    assert run.predict()[["last_known", "prediction"]].values.tolist() == [["=up", "down"]]
    assert set(pd.read_csv(run.dir / "out_of_fold.csv").truth) == {"'=up", "down"}


def test_saved_predictions_give_the_metrics_and_point_to_their_rows():
    close = save(walks()).set_index(["ticker", "date"]).close
    run, file = train(*GROUPED, *PAST, *QUICK, "data.horizon=2"), pd.read_csv("prices.csv")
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


def following(times, count):
    return find_clock(times, np.ones(len(times) - 1, bool)).following(times, count)


@pytest.mark.parametrize(
    "frequency",
    [
        "D",
        "B",
        "W-FRI",
        "2W",
        "SMS",
        "4W",
        "MS",
        "ME",
        "BME",
        "QS",
        "QE",
        "YS",
        "h",
        "bh",
        "15min",
        "s",
    ],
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


@pytest.mark.parametrize("frequency", ["W-FRI", "BME"])
def test_a_holiday_that_moves_the_last_date_moves_no_later_one(frequency):
    dates = pd.date_range("2022-01-01", "2024-08-01", freq=frequency).as_unit("us").values
    past = dates[dates <= np.datetime64("2024-03-29")]
    past[-1] -= np.timedelta64(1, "D")  # That was Good Friday.
    np.testing.assert_array_equal(following(past, 3), dates[len(past) :][:3])


def test_a_forecast_from_a_files_rows_so_far_is_what_the_test_scored():
    frame = walks(300)
    save(frame.assign(close=frame.close + 9 * (np.arange(len(frame)) % 4 == 0)))
    run = train(*GROUPED, *PAST, *QUICK, "data.horizon=3", "data.refit=false")
    file = pd.read_csv("prices.csv")
    file[file.date <= "2023-02-09"].to_csv("recent.csv", index=False)
    ours = run.predict("recent.csv").set_index(["ticker", "forecast_for"]).sort_index()
    assert [*ours.index] == [(t, f"2023-02-{day}") for t in "AB" for day in (10, 13, 14)]
    tested = pd.read_csv(run.dir / "test_predictions.csv").query("time == '2023-02-09'")
    tested = tested.set_index(["group", "forecast_for"])
    assert {*ours.method} == {"model"}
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
    keys = [*DATED, *PAST, "data.path=prices", "data.horizon=1"]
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
