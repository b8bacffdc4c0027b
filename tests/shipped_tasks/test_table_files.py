"""Typed files, workbooks, folders of parts and rows of totals, with pandas as the reference."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from engine import InputError
from tasks._files.config import CsvFormat, FilesConfig
from tasks._files.folder import has_groups, read_grouped

RNG = np.random.default_rng(0)
SALES = pd.DataFrame(
    {"region": np.repeat(["East", "North", "West"], 20), "staff": RNG.integers(2, 40, 60)}
).assign(year=2024, sales=RNG.integers(100, 900, 60))


def read(path, expected="sales", **keys):
    return read_grouped(Path(path), CsvFormat(**keys), expected)


@pytest.mark.parametrize("name", ["t.parquet", "t.jsonl", "t.xlsx"])
def test_text_that_looks_like_numbers_stays_text(name):
    frame = SALES.assign(version=["1.1", "1.10"] * 30, room=["101", "205", "A12"] * 20)
    frame.to_parquet("t.parquet"), frame.to_excel("t.xlsx", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    table = read(name)
    assert [c for c in table.columns if table.is_numeric(c)] == ["staff", "year", "sales"]
    assert table.text("version") == frame.version.tolist()
    assert name == "t.jsonl" or read(name, rules=1).is_numeric("version")


def test_amounts_that_a_sheet_stores_as_text_are_numbers():
    SALES.astype(str).to_excel("t.xlsx", index=False)
    assert read("t.xlsx").is_numeric("sales")


def test_durations_are_seconds_and_categories_are_text():
    waits = pd.to_timedelta([1, 90, None, 3000], "min")
    pd.DataFrame({"wait": waits, "0": pd.Categorical([*"1212"])}).to_parquet("t.parquet")
    table = read("t.parquet", None)
    np.testing.assert_array_equal(table.numbers("wait"), waits.total_seconds())
    assert not table.is_numeric("0")


def test_json_lines_keep_their_line_numbers_and_may_lack_a_key():
    Path("t.jsonl").write_text('{"a": "x,\\r\\ny", "n": 1}\n\n{"a": "z", "b": [1]}\n')
    table = read("t.jsonl", "a")
    assert [table.text(name) for name in "anb"] == [["x,\r\ny", "z"], ["1", ""], ["", "[1]"]]
    assert table.lines.tolist() == [1, 3]
    Path("t.jsonl").write_text('{"a": 1}\n[1]\n')
    with pytest.raises(InputError, match="row 2: each line must be one JSON object"):
        read("t.jsonl")


@pytest.mark.parametrize("partitions", [[], ["region"], ["year", "region"]])
def test_a_folder_of_parts_is_one_table(partitions):
    if partitions:
        SALES.to_parquet("t", partition_cols=partitions)
    else:
        Path("t").mkdir()
        for n in range(3):
            SALES[20 * n : 20 * n + 20].to_parquet(f"t/part-{n}.snappy.parquet", index=False)
    table = read("t")
    assert not has_groups(Path("t"), CsvFormat()) and not table.notes
    assert {*table.columns} == {*SALES} and table.is_numeric("year")
    assert table.text("region") == SALES.region.tolist()
    assert table.numbers("sales").tolist() == SALES.sales.tolist()


@pytest.mark.parametrize("names", ["AAPL MSFT", "store_1 store_2", "7203 9984", "train car"])
def test_files_that_are_named_for_something_are_groups(names):
    Path("t").mkdir()
    for name in names.split():
        SALES.to_parquet(f"t/{name}.parquet")
    assert has_groups(Path("t"), CsvFormat())


def test_files_that_are_named_for_sides_give_the_split():
    Path("t").mkdir()
    SALES[:40].to_csv("t/train.csv"), SALES[40:].to_csv("t/test.csv")
    assert read("t").text("split") == ["test"] * 20 + ["train"] * 40


def test_the_sheet_with_the_target_is_read_and_two_such_need_the_key():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"name": ["sales"], "means": ["in euros"]}).to_excel(
            book, sheet_name="Notes", index=False
        )
        SALES.to_excel(book, sheet_name="2023")
        SALES[:7].drop(columns="staff").to_excel(book, sheet_name="2024")
    assert len(read("t.xlsx", "staff")) == 60 and len(read("t.xlsx", sheet="2024")) == 7
    assert read("t.xlsx", "name", rules=1).columns == ["name", "means"]
    for keys in ({}, {"sheet": "2025"}):
        with pytest.raises(InputError, match=r"sheets Notes, 2023, 2024.*data\.sheet"):
            read("t.xlsx", **keys)


@pytest.mark.parametrize("target", ["Harvest", "Rain", "Weather Rain"])
def test_merged_cells_name_each_column_below_them_and_fill_their_rows(target):
    sheet = (book := Workbook()).active
    sheet.append(["Field trial"])
    sheet.append(["Plot", "Temperature", None, "Weather", None, "Harvest"])
    sheet.append([None, "Min", "Max", "Sun", "Rain", None])
    for n in range(4):
        sheet.append([f"plot {n}", n, 2, 3, 4 + n, 4 + n])
    for cells in ("A1:F1", "A2:A3", "B2:C2", "D2:E2", "F2:F3", "A4:A6"):
        sheet.merge_cells(cells)
    book.save("t.xlsx")
    table = read("t.xlsx", target)
    assert table.columns[:3] == ["plot", "min", "max"]
    assert table.numbers(table.find(target, "")).tolist() == [4, 5, 6, 7]
    assert table.text("plot") == ["plot 0"] * 3 + ["plot 3"] and table.lines[0] == 4


def test_the_levels_that_pandas_writes_are_joined():
    columns = pd.MultiIndex.from_product([[2023, 2024], ["in", "out"], ["a", "b"]])
    frame = pd.DataFrame(RNG.normal(size=(5, 8)), [*"vwxyz"], columns).rename_axis("shop")
    frame.to_excel("t.xlsx")
    table = read("t.xlsx", "2024 in b")
    assert table.columns == ["shop", *("_".join(map(str, each)) for each in columns)]
    np.testing.assert_allclose(table.numbers("2024_in_b"), frame[2024, "in", "b"])


def total(rows, name):
    return pd.DataFrame({"region": [name], "staff": rows.staff.sum(), "sales": rows.sales.sum()})


def subtotals(name):
    return [
        part for key, rows in SALES.groupby("region") for part in (rows, total(rows, name(key)))
    ]


MEAN = pd.DataFrame({"region": ["Average"], "sales": round(SALES.sales.mean(), 1)})
TOTALS = {
    "last": [SALES, total(SALES, "Total")],
    "first": [total(SALES, "TOTAL:"), SALES],
    "another language": [SALES, total(SALES, "Yhteensä")],
    "stale": [SALES, total(SALES[5:], "Total")],
    "no label": [SALES, total(SALES, "")],
    "subtotals": [*subtotals("{} Total".format), total(SALES, "Grand Total")],
    "subtotals above": subtotals(lambda key: "小計")[::-1],
    "subtotals without a label": subtotals(lambda key: ""),
    "a mean too": [SALES, total(SALES, "Sum"), MEAN],
    "a name that only begins so": [SALES.replace("East", "Total Energies"), total(SALES, "Total")],
}


@pytest.mark.parametrize("form", TOTALS)
def test_rows_of_totals_are_left_out(form):
    (frame := pd.concat(TOTALS[form])).to_csv("t.csv", index=False)
    table = read("t.csv")
    assert sorted(table.numbers("sales")) == sorted(SALES.sales) and "the sum" in table.notes[0]
    assert len(read("t.csv", keep_totals=True)) == len(read("t.csv", rules=1)) == len(frame)


@pytest.mark.parametrize(
    "frame",
    [
        SALES.assign(region=["Total", "Partial"] * 30, staff=[0, 1, 1, 0] * 15),
        SALES.assign(region=[*SALES.region[1:], "Total"]),
        SALES.assign(region=["Good", "Poor", "Average"] * 20),
        SALES.assign(staff=[5, 1, 1, 1, 1, 1] + [0] * 54),
        pd.DataFrame({"sales": 2 ** np.arange(12)}),
    ],
)
def test_rows_that_only_resemble_totals_are_kept(frame):
    frame.to_csv("t.csv", index=False)
    assert len(read("t.csv")) == len(frame)


def test_only_a_config_that_a_release_saved_has_the_first_rules():
    class Own(FilesConfig):
        data: CsvFormat

    assert Own(task="t", data=CsvFormat()).data.rules == 2
    assert Own(task="t", data=CsvFormat(), format_version=2).data.rules == 1
    assert Own(task="t", data=CsvFormat(rules=2), format_version=2).data.rules == 2
