"""The tabular task's splits, and how it takes a table's target and categories."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from engine import InputError
from harness import config_of
from tabular_runs import train
from tasks.tabular.columns import feature_names
from tasks.tabular.folds import split
from tasks.tabular.rows import load_rows

pytestmark = pytest.mark.usefixtures("data_cache")

CSV = ["data.name=csv", "data.path=table.csv", "data.target=y"]
QUICK = ["model.rounds=40", "model.learning_rate=0.2"]


def noise(rows, **columns):
    x = np.random.default_rng(0).normal(size=(rows, 3)).round(3)
    return pd.DataFrame(x, columns=["a", "b", "y"]).assign(**columns)


def parts_of(frame, *keys):
    """The features' names, and the frame's rows in each (learnt, scored) pair. The test is last."""
    frame.to_csv("table.csv", index=False)
    data = config_of("tabular", *CSV, *keys).data
    splits = split(rows := load_rows(data), data)
    pairs = [*splits.parts(), (splits.train, splits.test)]
    return feature_names(rows.schema), [[frame.iloc[rows.lines[n] - 2] for n in p] for p in pairs]


@pytest.mark.parametrize("keys", [[], ["data.time=day"]])
def test_the_files_own_split_is_used_and_is_no_feature(keys):
    frame = noise(120, part=np.resize(["Train", "Train", "valid", "test"], 120))
    frame = frame.assign(day=np.arange(120) // 3) if keys else frame
    features, ((learnt, val), (final, test)) = parts_of(frame, *keys)
    assert features == ["a", "b"] and (len(learnt), len(val), len(final), len(test)) == (
        60,
        30,
        90,
        30,
    )
    assert [{*rows.part} for rows in (learnt, val, test)] == [{"Train"}, {"valid"}, {"test"}]


def test_a_split_without_val_rows_gets_folds_and_one_without_test_rows_no_test():
    _, (*folds, (final, test)) = parts_of(noise(120, split=["train"] * 100 + ["test"] * 20))
    assert sorted(pd.concat(val for _, val in folds).index) == [*final.index] == [*range(100)]
    assert len(folds) == 5 and [*test.index] == [*range(100, 120)]
    noise(120, split=["train"] * 100 + ["val"] * 20).to_csv("table.csv", index=False)
    run = train(*CSV, *QUICK)
    assert "val/rmse" in run.metrics and "test/rmse" not in run.metrics
    with pytest.raises(InputError, match="marks no test rows"):
        run.task.evaluate(run.model, "test")


def test_a_subject_stays_on_one_side_of_the_test_and_of_each_fold():
    frame = noise(240, patient_id=np.resize([f"P{n}" for n in range(40)], 240))
    for keys in ([], ["data.group=patient_id"], ["data.drop=[patient_id]"]):
        with pytest.raises(InputError, match="data.subject=patient_id.*data.split=random"):
            parts_of(frame, *keys)
    features, pairs = parts_of(frame, "data.subject=patient_id")
    assert features == ["a", "b"] and len(pairs[-1][1]) == 36
    assert not any({*learnt.patient_id} & {*scored.patient_id} for learnt, scored in pairs)


def test_with_a_time_too_only_new_subjects_later_rows_are_scored():
    keys = ["data.subject=user", "data.time=day"]
    _, pairs = parts_of(noise(240, user=np.arange(240) // 7, day=np.arange(240)), *keys)
    for learnt, scored in pairs:
        assert learnt.day.max() < scored.day.min() and not {*learnt.user} & {*scored.user}
    with pytest.raises(InputError, match="no new subject.*data.split=random"):
        parts_of(noise(240, user=np.arange(240) % 7, day=np.arange(240)), *keys)


def test_copies_stay_on_one_side_and_a_row_number_is_no_feature():
    frame = pd.concat([noise(100)] * 3).assign(Id=range(300), code=[f"x{n}z" for n in range(300)])
    features, pairs = parts_of(frame)
    assert features == ["a", "b", "code"] and len(pairs[-1][1]) == 45
    assert not any({*learnt.index} & {*scored.index} for learnt, scored in pairs)


def test_dated_rows_are_split_at_random_only_on_request():
    days = pd.date_range("2021-01-01", periods=200)
    frame = noise(200, year=days.year, month=days.month, day=days.day)
    with pytest.raises(InputError, match=r"data.time=\[year,month,day\].*data.split=random"):
        parts_of(frame)
    time = "data.time=[year,month,day]"
    assert [*parts_of(frame, time)[1][-1][1].index] == [*range(170, 200)]
    assert parts_of(frame, time, "data.split=random")[1][-1][1].index.min() < 100


def test_a_count_is_predicted_as_a_number():
    frame = noise(1000)
    frame["y"] = np.random.default_rng(1).poisson(0.2 + 0.6 * (frame.a > 0))
    frame.to_csv("table.csv", index=False)
    assert train(*CSV, *QUICK).predict().prediction.sum() == pytest.approx(frame.y.sum(), rel=0.1)


@pytest.mark.parametrize(
    "name, rows, classes",
    [
        ("y", [50, 50, 50], 3),
        ("y", [120, 60, 20], 3),
        ("y", [190, 10], 2),
        ("y", [90, 5, 100, 3], 4),
        ("label", [120, 60, 18, 2], 4),
        ("y", [120, 60, 18, 2], 0),
        ("y", [170, 25, 5], None),
    ],
)
def test_a_few_whole_numbers_are_classes_unless_they_tail_off(name, rows, classes):
    values = np.repeat(np.arange(len(rows)), rows)
    noise(len(values), **{name: values}).to_csv("table.csv", index=False)
    data = config_of("tabular", *CSV, f"data.target={name}").data
    if classes is None:
        with pytest.raises(InputError, match="data.kind=regression.*data.kind=classification"):
            load_rows(data)
    else:
        assert len(load_rows(data).schema["classes"]) == classes


@pytest.mark.parametrize("rows, districts", [(120, 6), (200, 8), (600, 30)])
def test_a_small_tables_categories_are_used(rows, districts):
    rng = np.random.default_rng(0)
    codes = rng.integers(districts, size=rows)
    frame = noise(rows, district=[f"{chr(65 + n % 26)}{'x' * (n // 26)}" for n in codes])
    frame.assign(y=frame.y + 30 * rng.random(districts)[codes]).to_csv("table.csv", index=False)
    assert train(*CSV, *QUICK).metrics["val/r2"] > 0.8


@pytest.mark.parametrize("keys", [[], ["data.time=day", "data.horizon=2"]])
def test_another_table_is_scored_with_the_models_own_categories(keys):
    """The other table lacks a colour and a shop."""
    colours = np.random.default_rng(0).choice(["blue", "green", "red"], 600)
    frame = noise(600, colour=colours, shop=np.repeat(["a", "b"], 300), day=[*range(300)] * 2)
    frame["y"] += 20 * pd.Series(colours == "red").shift(len(keys) // 2, fill_value=False)
    frame.to_csv("table.csv", index=False)
    run = train(*CSV, *QUICK, *keys, "data.group=shop")
    frame[300:].replace({"blue": "green"}).to_csv("other.csv", index=False)
    other = type(run.task)(
        config_of("tabular", *CSV, *keys, "data.group=shop", "data.path=other.csv")
    )
    found = other.evaluate(run.model, "test")
    assert found["test/rmse"] < 0.7 * found["test/baseline_rmse"]
    frame.assign(shop=frame.shop + "x").to_csv("other.csv", index=False)
    with pytest.raises(InputError, match="'ax' is no group that the model knows"):
        other.evaluate(run.model, "test")


def test_a_folder_of_parts_is_one_table_whose_units_are_remembered():
    frame = noise(200)
    frame = frame.assign(y=10 * frame.a, a=[f"{283 + 10 * a:.2f}K" for a in frame.a])
    Path("parts").mkdir()
    for n in range(2):
        frame[n::2].to_csv(f"parts/part-0000{n}.csv", index=False)
    run = train(*CSV, *QUICK, "data.path=parts")
    assert feature_names(run.model.schema) == ["a", "b"]
    assert run.task.values_of("data.group") == ("data.only", [])
    Path("new.csv").write_text("a,b\n288K,0\n")
    assert run.predict("new.csv").prediction[0] == pytest.approx(5, abs=1.5)
