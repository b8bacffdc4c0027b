"""Splits that do not leak, as all tasks and recipes share them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from engine import InputError
from tasks._files.config import CsvFormat, SplitKeys
from tasks._files.splits import assign, copies, deal, joined, read_plan
from tasks._files.table import Table

RNG = np.random.default_rng(0)
ROWS = np.arange(300)
DAYS = pd.date_range("2020-01-01", periods=300)
SIDES = np.repeat([0, 1, 2], 100)


def plan(columns, **keys):
    pd.DataFrame({"y": RNG.normal(size=300)} | columns).to_csv("t.csv", index=False)
    return read_plan(Table(Path("t.csv"), CsvFormat(), "y"), SplitKeys(**keys), ["y"])


@pytest.mark.parametrize(
    "columns",
    [
        {"split": np.array(["train", "val", "test"])[SIDES]},
        {"usage": np.array(["Training", "dev", "TEST set"])[SIDES]},
        {"is_valid": SIDES == 1, "is_test": 1 * (SIDES == 2)},
    ],
)
def test_a_files_split_is_used_and_is_no_feature_even_if_a_random_one_is_asked_for(columns):
    found, random = plan(columns), plan(columns, split="random")
    assert found.given.tolist() == SIDES.tolist() and random.given is None
    assert found.columns == random.columns == {*columns}


def test_a_misspelt_side_is_named():
    with pytest.raises(InputError, match="row 301, column split: 'tset'"):
        plan({"split": ["train"] * 299 + ["tset"]})


@pytest.mark.parametrize(
    "columns, named",
    [({"d": DAYS.strftime(f)}, "dated by d") for f in ("%F", "%Y%m%d", "%d%m%Y", "%b %d, %Y")]
    + [({"d": DAYS.strftime(f)}, "dated by d") for f in ("%Y%m", "%Y%m%d%H%M", "%G-W%V")]
    + [
        ({"timestamp": 1_600_000_000 + 977 * ROWS}, "dated by timestamp"),
        ({"Date": 45_000 + ROWS}, "dated by date"),
        ({"SaleYear": DAYS.year, "SaleMonth": DAYS.month}, r"\[saleyear,salemonth\]"),
        ({"PatientID": ROWS // 30}, "data.subject=patientid"),
        ({"who": [f"P{n:03}" for n in ROWS // 4]}, "data.subject=who"),
    ],
)
def test_dates_and_repeating_ids_are_split_at_random_only_on_request(columns, named):
    with pytest.raises(InputError, match=f"{named}.*data.split=random"):
        plan(columns)
    assert plan(columns, split="random").given is None


def test_ordinary_columns_neither_stop_a_split_nor_are_left_out():
    columns = {
        "mode": ["train", "car", "bus"] * 100,
        "test": ROWS % 2,
        "year": 1990 + ROWS % 30,
        "price": np.sort(RNG.choice(range(190_000, 210_000), 300, replace=False)),
        "region_id": ROWS % 4,
        "patient_age": 20 + ROWS % 60,
        "room": [*ROWS[1:], "A12"],
        "paid": ROWS % 50,
        "version": [f"1.{n % 9}.{n % 4}" for n in ROWS],
    }
    assert plan(columns) == (None, None, set())


def test_columns_that_count_the_rows_are_no_features():
    columns = {"a": ROWS + 1, "b": RNG.permutation(300), "c": ROWS + ROWS // 9, "CarID": 7 * ROWS}
    assert plan(columns).columns == {"a", "b", "c", "carid"}


def test_a_subject_stays_on_one_side():
    found = plan({"user": ROWS // 7}, subject="user")
    sides = assign(None, found.subjects, ROWS // 7 % 2, 0.2, 0.2, seed=0)
    assert pd.Series(sides).groupby(ROWS // 7).nunique().max() == 1 and found.columns == {"user"}
    np.testing.assert_allclose(np.bincount(sides), [180, 60, 60], atol=7)
    with pytest.raises(InputError, match="row 102, column user: '14' is on two sides"):
        plan({"user": ROWS // 7, "s": np.array(["train", "val", "test"])[SIDES]}, subject="user")


@pytest.mark.parametrize("x", [RNG.normal(size=(300, 1)), RNG.integers(0, 2, (300, 12))])
def test_copies_are_those_that_pandas_finds(x):
    frame = pd.DataFrame(np.tile(x, (4, 1)))
    found = copies(frame.to_numpy(), np.tile(ROWS % 2, 4))
    assert found.tolist() == frame.groupby([*frame], sort=False).ngroup().tolist()


def test_categories_repeat_by_nature():
    city = RNG.integers(0, 80, 2000)
    assert copies(RNG.integers(0, 5, (2000, 3))) is None
    assert copies(np.c_[city, city // 10, 1.5 * city], RNG.integers(0, 2, 2000)) is None


def test_a_copy_joins_two_subjects():
    units = joined(np.array([0, 0, 1, 1, 2, 2, 3]), None, np.array([0, 1, 1, 2, 2, 3, 4]))
    assert pd.factorize(units)[0].tolist() == [0] * 6 + [1]


def test_each_class_gives_its_share_and_no_part_is_empty():
    classes = np.repeat([0, 1, 2], [200, 99, 1])
    counts = pd.crosstab(classes, deal(ROWS, classes, [0.8, 0.1, 0.1], 0)).to_numpy()
    np.testing.assert_allclose(counts, [[160, 20, 20], [79, 10, 10], [1, 0, 0]], atol=1)
    assert counts[2, 0] == 1 and {*deal(SIDES, None, [0.98, 0.01, 0.01], 0)} == {0, 1, 2}
    with pytest.raises(InputError, match="too few"):
        deal(SIDES, None, [0.25] * 4, 0)


def test_a_given_split_keeps_its_test_rows_and_loses_their_copies():
    given, units = np.repeat(np.int8([0, 2]), [200, 100]), np.r_[299, ROWS[1:]]
    sides = assign(given, units, None, 0.1, 0.3, 0)
    assert sides[0] == -1 and (sides[200:] == 2).all() and (sides == 1).sum() == 20
