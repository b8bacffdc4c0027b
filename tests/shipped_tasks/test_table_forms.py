"""Tables as other programs write them, and what must not be lost or misread in them."""

import gzip
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from engine import InputError
from harness import config_of
from tasks._files.config import CsvFormat
from tasks._files.table import Table
from tasks.tabular.columns import read_times
from tasks.tabular.rows import load_rows

pytestmark = pytest.mark.usefixtures("data_cache")

FRAME = pd.DataFrame(
    {"sky": ["NA", "light rain", "sun"] * 4, "x": np.arange(12) / 8, "y": np.arange(12) * 1.001},
    pd.date_range("2024-01-30", periods=12, name="date"),
).round(3)


def read(text, expected=None, is_data=lambda cells: False, **keys):
    Path("t.csv").write_text(text)
    return Table(Path("t.csv"), CsvFormat(**keys), expected, is_data)


def column(*cells, **keys):
    return read("".join(f"{cell}\tx\n" for cell in ["a", *cells]), "a", **keys)


def rows_of(path, *keys):
    return load_rows(config_of("tabular", "data.name=csv", f"data.path={path}", *keys).data)


def is_edge(cells):
    return any(cell.isdecimal() for cell in cells[:2])


def yfinance(path, levels=("Price", "Ticker"), tickers=("AAA",)):
    frame = pd.concat(dict.fromkeys(tickers, FRAME), axis=1, names=["Ticker", "Price"])
    frame.reorder_levels(levels, axis=1).to_csv(path)


def write_table(path, sep):
    """As R does: the header has no cell for the row names."""
    FRAME.reset_index().rename(lambda n: str(n + 1)).to_csv(
        path, sep=sep, index_label=False, quoting=2
    )


WRITERS = {
    "t.csv.gz": FRAME.to_csv,
    "t.parquet": FRAME.to_parquet,
    "unnamed.parquet": FRAME.rename_axis(None).to_parquet,
    "columns.parquet": FRAME.reset_index().to_parquet,
    "t.xlsx": FRAME.to_excel,
    "title.xlsx": lambda path: FRAME.to_excel(path, startrow=2, startcol=1),
    "unnamed.csv": FRAME.rename_axis(None).to_csv,
    "spaces.txt": lambda path: FRAME.to_csv(path, sep=" "),
    "yfinance.csv": yfinance,
    "by_ticker.csv": lambda path: yfinance(path, ("Ticker", "Price")),
    "r.txt": lambda path: write_table(path, " "),
    "r.tsv": lambda path: write_table(path, "\t"),
    "r.csv": lambda path: write_table(path, ","),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_form_gives_the_arrays_of_a_plain_file(name):
    FRAME.to_csv("plain.csv")
    WRITERS[name](name)
    ours, plain = (rows_of(path, "data.target=y", "data.time=date") for path in (name, "plain.csv"))
    assert ours.digest == plain.digest and ours.y.tolist() == FRAME.y.tolist()


def test_several_tickers_side_by_side_are_named_apart():
    yfinance("t.csv", tickers=("AAA", "BBB"))
    rows = rows_of("t.csv", "data.target=y_BBB", "data.time=date")
    assert [f["column"] for f in rows.schema["features"][:3]] == ["sky_aaa", "x_aaa", "y_aaa"]


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_a_damaged_file_is_refused_by_name(name):
    Path(name).write_bytes(gzip.compress(b"a,y\n1,2\n")[:-9])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        rows_of(name, "data.target=y")


def test_row_numbers_are_not_taken_for_a_misspelt_time():
    FRAME.reset_index().to_csv("t.csv")
    with pytest.raises(InputError, match="no column dat .*holds no dates"):
        rows_of("t.csv", "data.target=y", "data.time=dat")


def test_unquoted_decimal_commas_are_not_taken_for_row_names():
    with pytest.raises(InputError, match="row 2: it has 3 cells"):
        read("day,price\n1,2,5\n2,3,5\n", "price")


def test_what_a_format_leaves_out_or_moves_is_in_the_cached_notes():
    FRAME.set_axis(range(1990, 2002)).to_parquet("years.parquet")
    write_table("r.tsv", "\t")
    notes = {"years.parquet": "no name", "r.tsv": "R's row names"}
    for name, note in notes.items():
        assert note in rows_of(name, "data.target=y", "data.split=random").schema["notes"][0]


def test_an_empty_cell_between_spaces_is_refused():
    with pytest.raises(InputError, match="row 3 has 2 of 3 cells"):
        read("a b c\n1 2 3\n4  6\n7 8 9\n", "c")


def test_the_header_of_numpys_savetxt_is_read():
    np.savetxt("t.txt", [[1, 2.5], [3, 4.5]], header="x y")
    assert rows_of("t.txt", "data.target=y").y.tolist() == [2.5, 4.5]


# Headers


@pytest.mark.parametrize(
    "text",
    [
        "9,1.5,7\n3,2.5,8\n5,3.5,9\n",
        "3,a,7\n8,b,8\n5,c,9\n",
        "9,1.5,7\n3,?,8\n5,3.5,9\n",
        "9,1.5,7\n3,oops,8\n5,3.5,9\n",
        "3,NA,7\n8,2.5,8\n5,3.5,9\n",
        "3,1e-05,7\n8,2.5,8\n5,3.5,9\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(text):
    with pytest.raises(InputError, match=r"no header.*data\.header=false"):
        read(text, "3")
    table = read(text, "3", header=False)
    assert table.columns == ["1", "2", "3"] and table.numbers("3").tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    "header, name", [("0,1,2", "2"), ("id,1,2", "2"), ("2019,2020,2021", "2021")]
)
def test_numbers_may_be_the_names_of_columns(header, name):
    assert read(f"{header}\n5,6,7\n8,9,10\n", name).numbers(name).tolist() == [7, 10]


@pytest.mark.parametrize(
    "header, name", [("Title,,,\nname,2019,2020,2021", "2021"), ("name,1,2,3", "3")]
)
def test_years_and_months_may_head_a_table_of_names(header, name):
    assert read(f"{header}\na,5,6,7\nb,8,9,10\n", name).numbers(name).tolist() == [7, 10]


def test_a_missing_name_points_to_the_key_if_the_header_looks_like_data():
    with pytest.raises(InputError, match=r"no column label.*data\.header=false"):
        read("0\ta\n1\tb\n2\ta\n", "label").find("label", "data.target")


def test_without_a_header_sparse_and_repeated_rows_are_kept():
    assert read("1,,\n1,2,3\n1,2,3\n", header=False).text("3") == ["", "3", "3"]


def test_the_log_names_the_header_and_counts_the_rows_above_it(caplog):
    caplog.set_level(logging.INFO)
    read("Sales\nby day\n\na,b\n1,2\n3,4\n", "b")
    assert "row 4 is the header; 2 row(s) above it were skipped" in caplog.text


@pytest.mark.parametrize("first", ["0  1", "0,1", "0"])
def test_a_malformed_first_edge_is_no_title(first):
    with pytest.raises(InputError, match="row 1: .* looks like data"):
        read(f"{first}\n0\t2\n1\t2\n2\t3\n", is_data=is_edge)


@pytest.mark.parametrize("sep", [None, "space", ";"])
def test_each_file_has_its_own_separator(sep):
    edges = read("# Nodes: 4\n# From To\n0 1 \n 1  2\n2 3\n", is_data=is_edge, sep=sep)
    assert [edges.text(end) for end in "12"] == [["0", "1", "2"], ["1", "2", "3"]]
    nodes = read("id,label\nAda Lovelace,a\nAlan Turing,b\n", "label", sep=sep)
    assert nodes.text("id") == ["Ada Lovelace", "Alan Turing"]


def test_a_single_column_is_not_split_at_its_spaces():
    assert read("full name\nAda Lovelace\nAlan Turing\n").columns == ["full_name"]


# Values


def test_amounts_with_suffixes_are_numbers_and_codes_are_not():
    values = column("73.40K", "1.25M", "$2B", "-0.5k", "812", "-").numbers("a")
    np.testing.assert_array_equal(values, [73_400, 1_250_000, 2e9, -500, 812, np.nan])
    for cells in (["5bn", "12 bn"], ["$5B", "$12B"]):
        assert column(*cells).numbers("a").tolist() == [5e9, 12e9]
    assert column("1,25M", "3K").numbers("a").tolist() == [1_250_000, 3000]
    assert column("$12M").numbers("a") == column("12000k").numbers("a") == [12e6]
    for cells in ("1B,2A,3B", "1.5m,1.8km", "12K,14K,12A"):
        assert not column(*cells.split(",")).is_numeric("a")
    for cells in ("4K,8K,2K,HD", "2.0T,1.8T,2.0"):
        assert not column(*cells.split(",") * 9).is_numeric("a")


@pytest.mark.parametrize("unit", ["K", " K", "T", "M", "B", "m", " kg", "°C", " km/h", " m²"])
def test_a_suffix_that_every_number_has_is_a_unit(unit):
    table = column(f"273.15{unit}", f"-2.5{unit}", "0", "NA")
    np.testing.assert_array_equal(table.numbers("a"), [273.15, -2.5, 0, np.nan])
    assert table.is_numeric("a") and table.units == {"a": unit.strip()}


def test_a_later_file_is_read_in_the_units_of_the_first():
    volumes, kelvins = column("73.4K"), column("73.4K", "1.2M")
    volumes.usual_units, kelvins.usual_units = {}, {"a": "K"}
    assert volumes.numbers("a") == column("73.4K", rules=1).numbers("a") == [73_400]
    with pytest.raises(InputError, match="row 3, column a: '1.2M'"):
        kelvins.numbers("a")


def test_infinity_is_a_value_in_a_feature_and_an_error_in_the_target():
    Path("t.csv").write_text("x,y\ninf,1.5\n-Inf,2.5\n3,3.5\n")
    assert rows_of("t.csv", "data.target=y").x[:, 0].tolist() == [np.inf, -np.inf, 3]
    with pytest.raises(InputError, match=r"row 2, column x: 'inf'.*data\.missing"):
        rows_of("t.csv", "data.target=x")


@pytest.mark.parametrize("zeros", [0, 3, 6, 9])
def test_unix_times_may_count_fractions_of_a_second(zeros):
    times = read_times(column(1_700_000_000 * 10**zeros, date_format="unix"), "a")
    assert times.dates.clock == np.datetime64("2023-11-14T22:13:20")


@pytest.mark.parametrize("spelling", ["{0}Q{1}", "{0}-Q{1}", "{0} q{1}", "Q{1} {0}"])
def test_a_quarter_is_its_first_day(spelling):
    times = read_times(column(spelling.format(2000, 4), spelling.format(2001, 1)), "a")
    assert [*times.dates.clock] == [pd.Period(q).start_time for q in ("2000Q4", "2001Q1")]


@pytest.mark.parametrize(
    "cells, keys, classes",
    [
        ("yes no NA N/A", [], ["no", "yes"]),
        ("yes no NA", ["data.categorical=[y]"], ["NA", "no", "yes"]),
        ("None Mild Severe", [], ["Mild", "None", "Severe"]),
    ],
)
def test_rs_na_is_no_class(cells, keys, classes):
    Path("t.csv").write_text("x,y\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    rows = rows_of("t.csv", "data.target=y", *keys)
    assert rows.schema["classes"] == classes and len(rows.y) == len(classes)


def test_values_that_look_the_same_are_one(caplog):
    table = column("Cafe\u0301 Nord", "Café Nord", "Café\xa0Nord", "Café Nord", "Ｂ", "B\u200b")
    assert table.text("a") == ["Café Nord"] * 4 + ["Ｂ"] * 2 and "look the same" in caplog.text
    assert column("O’Neil", "O'Neil", "O'Neil").text("a") == ["O'Neil"] * 3
    assert column("A B").text("a", known=["A\xa0B"]) == ["A\xa0B"]


def test_superscripts_and_their_like_look_different():
    cells = ["x2", "x²", "x₂", "1", "①", "R", "ℝ"]
    assert column(*cells).text("a") == cells and len({*column(*cells, rules=1).text("a")}) == 3
    assert not column("10²", "10³").is_numeric("a")
    table = read("x2,x²,area m²\n1,2,3\n", "x2")
    assert table.columns[:2] == ["x2", "x²"] and table.find("area_m2", "") == "area_m²"


def test_values_that_differ_only_in_case_are_warned_of():
    Path("t.csv").write_text("sky,y\nrain,yes\nRain,no\nsun,no.\n")
    y, sky = rows_of("t.csv", "data.target=y").schema["notes"]
    assert "'Rain' and 'rain'" in sky and "'no' and 'no.'" in y


# Folders


def test_a_folder_is_the_table_of_its_files_with_their_names_as_groups():
    Path("shops").mkdir()
    FRAME.to_csv("shops/a.b.csv")
    FRAME[::-1].iloc[:, ::-1].to_csv("shops/c.csv", sep=";")
    Path("shops/.DS_Store").write_bytes(b"\0")
    both = pd.concat({"a.b": FRAME, "c": FRAME}, names=["shop"])
    both.to_csv("one.csv")
    keys = ["data.target=y", "data.time=date", "data.group=shop"]
    assert rows_of("shops", *keys).digest == rows_of("one.csv", *keys).digest

    FRAME.assign(x=[*range(11), "oops"]).to_csv("shops/d.csv")
    with pytest.raises(InputError, match=r"d\.csv, row 13, column x: 'oops'"):
        rows_of("shops", *keys)
    FRAME.drop(columns="x").to_csv("shops/d.csv")
    with pytest.raises(InputError, match=r"d\.csv has a column x"):
        rows_of("shops", *keys)
