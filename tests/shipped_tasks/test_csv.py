"""The CSV reader that the graph and tabular tasks share."""

import csv
import datetime
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from engine import InputError
from tasks._files.cache import cached
from tasks._files.config import CsvFormat
from tasks._files.table import Table
from tasks.tabular.columns import read_times

CLEAN = "ticker,id,close price\nNA,007,1234.5\n東京,012,-0.25\nBRK/B,100,\n"
TWELVE = [f"2024-{month:02}-{month + 12}" for month in range(1, 13)]


def read(content, expected=None, **keys):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(Path("t.csv"), CsvFormat(**keys), expected)


def column(cells, **keys):
    return read("".join(f"{cell}\tx\n" for cell in ["a", *cells]), **keys)


def days(cells, **keys):
    return read_times(column(cells, **keys), "a").dates.clock.astype("datetime64[D]").astype(str)


EXPORTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n \n"),
    "title": "Prices, close price\nExported: today\n\n" + CLEAN,
    "padded title": "Prices,,\nExported,2024-01-01,\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "header spelling": CLEAN.replace("ticker,id,close price", " Ticker , ID,Close_Price "),
    "spaces": CLEAN.replace(",", " , "),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "thousands by points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands by spaces": CLEAN.replace("1234", "1\u202f234"),
    "currency and brackets": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "missing words": CLEAN.replace("100,", "100,#N/A"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "an index column": "".join(f"{n or ''},{row}\n" for n, row in enumerate(CLEAN.splitlines())),
    "Markdown's fence": f"Here it is:\n```csv\n{CLEAN}```\n",
    "Markdown's table": "".join(f"| {row} |\n" for row in CLEAN.splitlines())
    .replace(",", " | ")
    .replace("\n", "\n|---|:--|---:|\n", 1),
    "notes at the end": CLEAN + "\nSource: the exchange,,\nAll rights reserved\n",
    "a count at the end": CLEAN + "(3 rows)\n",
    "joined files": CLEAN.replace("BRK", CLEAN.splitlines()[0] + "\nBRK"),
}


@pytest.mark.parametrize("expected", [None, "close price"])
@pytest.mark.parametrize("export", EXPORTS)
def test_exports_read_like_the_clean_file(export, expected):
    table = read(EXPORTS[export], expected)
    assert table.columns == ["ticker", "id", "close_price"]
    assert [table.is_numeric(name) for name in table.columns] == [False, False, True]
    assert table.text("ticker") == ["NA", "東京", "BRK/B"]
    assert table.text("id") == ["007", "012", "100"]
    np.testing.assert_array_equal(table.numbers("close_price"), [1234.5, -0.25, np.nan])


@pytest.mark.parametrize("units", [",kg,°C", "[-],(kg),[°C]", ",-,-"])
def test_a_row_of_units_is_no_data(units):
    table = read(f"name,mass,heat\n{units}\na,1,2\nb,3,4\nc,5,6\n", "heat")
    assert table.numbers("mass").tolist() == [1, 3, 5] and "row 2 is a remark" in table.notes[0]


@pytest.mark.parametrize("last", ["Ada King Lovelace", "#python", "7", "c,-,-"])
def test_a_last_row_without_values_is_data(last):
    assert len(read(f"name,a,b\nx,NA,NA\ny,1,2\nz,3,4\n{last}\n", "b")) == 4


def test_shift_jis_is_named_with_the_key_that_reads_it():
    with pytest.raises(InputError, match=r"row 3.*Shift-JIS.*data\.encoding=cp932"):
        read(CLEAN.encode("cp932"))
    assert read(CLEAN.encode("cp932"), encoding="cp932").text("ticker")[1] == "東京"


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "is empty"),
        ("a,A\n1,2\n", "two columns are named a"),
        ("a,b\n1,2\n\n3,4\n5,6,7\n", r"row 5: it has 3 cells.*data\.sep"),
        ('a,b\n1,2\n"3,4\n5,6\n', "row 3: a quote is not closed"),
        (b"PK\x03\x04....", "workbook"),
        ("a,b\n1,2\n3,4\0\n", "NUL"),
    ],
)
def test_a_broken_file_is_refused_with_its_row(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_stray_word_is_named_with_its_row_and_the_keys_that_settle_it():
    text = 'title\nnote,price\n"two\nlines",1.5\n\nx,2\ny,closed\n'
    with pytest.raises(InputError, match=r"row 7, column price: 'closed'.*data\.missing"):
        read(text).numbers("price")
    assert np.isnan(read(text, missing=("closed",)).numbers("price")[2])
    assert not read(text, categorical=("Price",)).is_numeric("price")


def test_a_mark_that_could_be_either_is_settled_by_the_file_or_by_the_key():
    with pytest.raises(InputError, match=r"row 2, column a: '1.234'.*data\.decimal"):
        read("a;b\n1.234;1\n").numbers("a")
    assert read("a;b\n1.234;1\n", decimal="comma").numbers("a") == [1234]
    assert read("a;b\n1.234;0,5\n").numbers("a") == [1234]
    assert read("a;b\n1.234;0.500\n").numbers("a") == [1.234]
    assert read('a,b\n"1,234",1\n').numbers("a") == [1234]
    with pytest.raises(InputError, match="row 4, column a: '3,5'"):
        read("a;b\n1.5;1\n2.5;1\n3,5;1\n").numbers("a")


@pytest.mark.parametrize(
    "cell, value",
    [("1e-3", 0.001), ("1,5E+03", 1500), ("+.5", 0.5), ("12%", 0.12), ("\u22123", -3), ("１２", 12)]
    + [("1'234.5", 1234.5), ("1,23,456.5", 123456.5), ("5,25 €", 5.25), ("7-", -7), ("TRUE", 1)],
)
def test_spellings_of_numbers(cell, value):
    table = column([cell])
    assert table.is_numeric("a") and table.numbers("a") == [value]


@pytest.mark.parametrize(
    "format",
    ["%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%Y", "%-m/%-d/%y", "%d.%m.%Y"]
    + [
        "%d-%b-%y",
        "%b %-d, %Y",
        "%A, %B %-d, %Y",
        "%-d %B %Y",
        "%Y年%-m月%-d日",
        "%Y-%m-%d 00:00:00",
    ]
    + ["%Y-%m-%dT09:30:00.000Z", "%Y-%m-%d 00:00:00+09:00", "%-m/%-d/%Y 3:05 PM", "%d.%m.%Y 15:05"],
)
def test_spellings_of_dates(format):
    cells = [datetime.date.fromisoformat(day).strftime(format) for day in TWELVE]
    assert days(cells).tolist() == TWELVE


def test_ambiguous_dates_are_not_guessed():
    cells = ["01/01/2024", "01/02/2024"]
    with pytest.raises(InputError, match=r"row 3, column a: '01/02/2024'.*date_format='%d/%m/%Y'"):
        days(cells)
    assert days(cells, date_format="%d/%m/%Y")[1] == "2024-02-01"
    assert days(cells, date_format="%m/%d/%Y")[1] == "2024-01-02"
    with pytest.raises(InputError, match="data.date_format='%d/%m/%y'.*'%y/%m/%d'"):
        days(["24/01/25", "24/01/26"])
    with pytest.raises(InputError, match=r"row 4, column a: '01/13/2024'.*data\.date_format"):
        days(["13/01/2024", "14/01/2024", "01/13/2024"])
    with pytest.raises(InputError, match="row 3, column a: '2023-02-29' is no date"):
        days(["2023-02-28", "2023-02-29"])


def test_two_digit_years_are_never_far_in_the_future(monkeypatch):
    monkeypatch.setattr("tasks._files.dates.this_year", lambda: 2025)
    assert days(["01/15/62", "03/16/11"]).tolist() == ["1962-01-15", "2011-03-16"]
    assert days(["23.01.31"]) == days(["31.01.23"]) == ["2023-01-31"]
    with pytest.raises(InputError, match="no row shows which"):
        days(["23.01.21"])


@pytest.mark.parametrize("years", [(1935, 1974), (1901, 1930), (1890, 2020), (1995, 2026)])
def test_two_digit_years_follow_the_order_of_the_file(years, monkeypatch):
    monkeypatch.setattr("tasks._files.dates.this_year", lambda: 2025)
    months = pd.date_range(f"{years[0]}-01-31", f"{years[1]}-12-31", freq="ME")
    panel = months[-900:].append(months[-900:])
    for dates in (months, months[::-1], panel):
        assert days(dates.strftime("%d-%b-%y")).tolist() == dates.strftime("%Y-%m-%d").tolist()


@pytest.mark.parametrize(
    "cells", ["12.2019 01.2020 10.2020", "2019.12 2020.1 2020.10", "Dec-19 Jan-20 Oct-20"]
)
def test_months_that_look_like_numbers_are_months(cells):
    assert days(cells.split()).tolist() == ["2019-12-01", "2020-01-01", "2020-10-01"]


def test_other_dates_that_look_like_numbers_are_not_sorted_as_numbers():
    with pytest.raises(InputError, match="data.date_format"):
        days(["31012023", "15022023"])
    assert days(["31012023"], date_format="%d%m%Y") == ["2023-01-31"]
    with pytest.raises(InputError, match="row 4, column a: 'foo'"):
        days(["1", "2", "foo"])


def test_a_row_of_data_that_holds_the_targets_name_is_not_the_header():
    table = read(",rain,sky\n0,0.5,sun\n1,10.9,rain\n", "rain")
    assert table.numbers("rain").tolist() == [0.5, 10.9]


def test_a_number_for_missing_is_found_however_it_is_spelt():
    values = column(["-999.0", "-999", "-999.5"], missing=("-999",)).numbers("a")
    np.testing.assert_array_equal(values, [np.nan, np.nan, -999.5])


def test_numbers_are_dates_only_when_the_key_says_so():
    assert read_times(column(["45292", "45293"]), "a").dates is None
    assert days(["45292"], date_format="excel") == days(["1704067200"], date_format="unix")
    assert days(["45292"], date_format="excel") == ["2024-01-01"]


def test_utc_offsets_decide_the_order_and_leave_the_calendar_local():
    times = read_times(column(["2024-01-02 08:00+09:00", "2024-01-01 20:00-05:00"]), "a")
    assert times.order[0] < times.order[1] and times.dates.clock[0] > times.dates.clock[1]


WORDS = st.text('ab ,;\t"\n猫', max_size=6).map(lambda text: f"x{text}y")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(WORDS, st.floats(-1e12, 1e12)), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(rows, sep):
    csv.writer(text := io.StringIO(), delimiter=sep).writerows([("word", "number"), *rows])
    table = read(text.getvalue(), "number", decimal="point")
    assert list(zip(table.text("word"), table.numbers("number"), strict=True)) == rows


def test_the_cache_is_rebuilt_when_its_source_settings_or_code_change(data_cache):
    source, code, builds = Path("source"), Path("code"), []

    def value(settings="a"):
        return cached([source], settings, [code], lambda: builds.append(0) or {"n": len(builds)})[
            "n"
        ]

    source.write_text("1"), code.write_text("1")
    assert [value(), value(), value("b"), value()] == [1, 1, 2, 1]
    source.write_text("22")
    assert [value(), value()] == [3, 3]
    code.write_text("2")
    assert value() == 4 and len(files := list(data_cache.iterdir())) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:100])
    assert value() == 5
