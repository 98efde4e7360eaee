"""The same table, written in the ways that people and programs write it."""

from datetime import datetime, time

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

import sdefit

CLEAN = "t,x,u\n0,1.5,0\n0.5,,1\n2,-3.25,1\n"


@pytest.fixture
def read(tmp_path):
    def read_text(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return sdefit.read(tmp_path / name, **options or {"time": "t", "state": "x", "control": "u"})

    return read_text


def assert_clean(runs):
    (run,) = runs
    assert_array_equal(run.times, [0, 0.5, 2])
    assert_array_equal(run.states.ravel(), [1.5, np.nan, -3.25])
    assert_array_equal(run.control.values.ravel(), [0, 1, 1])


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 't,x,u\n0,"1,5",0\n"0,5",,1\n2,"-3,25",1',
    "NumPy": "# t x u\n 0.0e+00  1.5 0\n5.0e-01   nan 1\n2.0e+00 -3.25 1\n",
    "byte-order mark": "\ufeff" + CLEAN,
    "CR LF": CLEAN.replace("\n", "\r\n"),
    "CR CR LF": CLEAN.replace("\n", "\r\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "capitals": CLEAN.upper(),
    "spaces": CLEAN.replace(",", " , "),
    "title": 'Run of the 3" pump\nrate,10\nserial,4,5\n\n' + CLEAN,
    "units": CLEAN.replace("u\n", "u\ns,°C,1/s\n"),
    "rows of other names and units": CLEAN.replace("u\n", "u\nTime,Position,Input\ns,mm,V\n,,Avg\n"),
    "header as a comment": "#" + CLEAN,
    "COMSOL": "% Model: tank.mph\n% t  x  u\n0  1.5  0\n0.5  NaN  1\n2  -3.25  1\n",
    "inches": 't,x,u,note\n0,1.5,0,3" pipe\n0.5,,1,\n2,-3.25,1,4" pipe\n',
    "a spreadsheet's error value": CLEAN.replace(",,1", ",#DIV/0!,1"),
    "blank lines and comments": CLEAN.replace("\n", "\n\n# a note, with, many, commas\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n") + ",,,\n",
    "words for values": CLEAN.replace(",,1", ",N/A,TRUE").replace("-", "−"),
    "any order": 'note,u,x,t\n"two\nlines",1,-3.25,2\n,0,1.5,0\n"a, b",1,NaN,0.5\n',
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_give_the_clean_result(read, name):
    assert_clean(read(VARIANTS[name]))


def test_no_header(read):
    body = CLEAN.partition("\n")[2]
    assert_clean(read(body, time=0, state="column_2", control=[2]))
    assert_clean(read("A title\n" + body, header=["t", "x", "u"], time="t", state="x", control="u"))
    assert_clean(read(CLEAN, time=0, state=1, control=2))
    assert_clean(read(body.replace("\n", ",a;b c\n"), time=0, state=1, control=np.array([2])))


def test_empty_rows_keep_their_time_step(read):
    for text in ("x\n1\n\n3\n", "1\nNaN\n3\n", "x,y\n1,1\n\n,\n3,3\n,\n"):
        assert_array_equal(read(text, dt=1, state=0)[0].states.ravel(), [1, np.nan, 3])


def test_a_first_row_without_numbers_is_not_taken_for_units(read):
    assert read("x,y\ntrue,false\nfalse,true\n", dt=1, state="x")[0].states.ravel().tolist() == [1, 0]
    with pytest.raises(ValueError, match="line 2, column 'x': 'oops'"):
        read("id,x\nA,oops\nA,2\n", dt=1, state="x")


def test_one_column_with_decimal_commas_is_not_two(read):
    for text, options in (("x\n1,5\n2,25\n", {"state": "x"}), ("1,5\n2,25\n", {"state": 0, "decimal": ","})):
        assert read(text, dt=1, **options)[0].states.ravel().tolist() == [1.5, 2.25]


def test_titles_may_have_line_breaks(read):
    text = '"Time\n(s)","Depth\n(m)"\n0,1\n1,2\n'
    (run,) = read(text, time="Time (s)", state="Depth (m)")
    assert (run.names.inputs, run.states.ravel().tolist()) == (("Time (s)", "Depth (m)"), [1, 2])
    with pytest.raises(ValueError, match="line 6, column 'Depth"):
        read(text + "2,oops\n", time=0, state=1)


@pytest.mark.parametrize(
    ("pattern", "first", "second"),
    [
        ("%d/%m/%Y %H:%M:%S.%f", "01/02/2024 10:00:00.5", "01/02/2024 10:00:01.250"),
        ("%d.%m.%y %H:%M:%S,%f", "01.02.24 10:00:00,5", "01.02.24 10:00:01,250"),
        ("%H:%M:%S:%3f", "10:00:00:500", "10:00:01:250"),
        (None, "2024-02-01 10:00:00,500", "2024-02-01 10:00:01,250"),
    ],
)
def test_fractions_of_a_second_are_kept(read, pattern, first, second):
    (run,) = read(f"t;x\n{first};1\n{second};2\n", time="t", state="x", time_format=pattern)
    assert run.times.tolist() == [0, 0.75]


@pytest.mark.parametrize(
    ("pattern", "stamp", "message"),
    [
        ("%H:%M:%S:%f", "10:00:00:500", "%3f"),
        ("%Y-%m-%d %H:%M %Z", "2024-03-31 03:00 CEST", "%z for an offset"),
        ("%Y-%m-%d %H", "2024-03-31 03", "--time-format.*hour and minute"),
        ("%Y/%m/%d", "01/02/24", "four digits"),
    ],
)
def test_a_pattern_that_would_misread_is_refused(read, pattern, stamp, message):
    with pytest.raises(ValueError, match=message):
        read(f"t,x\n{stamp},1\n", time="t", state="x", time_format=pattern)


def test_times_of_day_are_not_sorted_across_midnight(read, tmp_path):
    text, options = "id,t,x\na,22:00,1\na,23:00,2\nb,00:00,3\n", {"time": "t", "state": "x"}
    assert read(text, **options, time_format="%H:%M", path="id")[0].times[-1] == 23
    with pytest.raises(ValueError, match=r"line 4.*midnight"):
        read(text, **options, time_format="%H:%M")
    pl.DataFrame({"t": [time(23), time(0, 30)], "x": [1, 2]}).write_excel(tmp_path / "log.xlsx")
    with pytest.raises(ValueError, match=r"row 3.*midnight"):
        sdefit.read(tmp_path / "log.xlsx", **options)


def test_names_that_differ_only_in_case_stay_apart(read):
    (run,) = read("T,t\n20,0\n21,1\n", time="t", state="T")
    assert (run.times.tolist(), run.states.ravel().tolist()) == ([0, 1], [20, 21])


@pytest.mark.parametrize("column", [None, "", "time", "column_1", 0])
def test_an_unnamed_column_of_timestamps_with_changing_offsets(read, column):
    text = ",x\n2024-03-31 01:00:00+01:00,1\n2024-03-31T03:00+0200,2\n2024-03-31T02:30:00.0Z,3\n"
    (run,) = read(text, time=column, state="x")
    assert run.names == sdefit.Names("time", ("x",), (), "hours", "2024-03-31T00:00:00+00:00")
    assert_array_equal(run.times, [0, 1, 2.5])


def test_options_settle_what_the_file_leaves_open(read):
    text = "day;°C\n01/02/2024;1,234\n03/02/2024;2,000\n".encode("cp1252")
    (run,) = read(text, time="day", state="°C", time_format="%d/%m/%Y", decimal=",", encoding="cp1252")
    assert (run.times.tolist(), run.names.time_unit) == ([0, 2], "days")
    assert_array_equal(run.states.ravel(), [1.234, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\r\n\r\nt,x,u\r\n0,1,0\r\n\r\n1,oops,0\r\n", "line 6, column 'x': 'oops' is not a number"),
        ("t,x,u\n0,1,0\n1,inf,0\n", "line 3, column 'x'.*infinite"),
        ("t,x,u\n0,1,0\n,2,0\n", "line 3, column 't'.*empty"),
        ("t,x,u\n0,1,0\n1,2,5,0\n", "line 3: there are more cells"),
        ("t x u\n0 1 0\n1   0\n", "line 3: there are fewer cells"),
        ("t,x,u\n0,1,0\n1,2,0\n0,3,0\n", "line 4.*repeated.*line 2.*--path.*--snapshots"),
        ("t\tx\tu\n0\t1,234\t0\n", "'1,234'.*--decimal"),
        ("t;x;u\n0,5;1.234;0\n", "'1.234'.*one decimal mark"),
        ("t,x,u\n01/02/2024,1,0\n", "--time-format"),
        ("t,x,u\n2024-01-01 00:00,1,0\n2024-01-01 01:00Z,1,0\n", "line 3.*time zone"),
        ("t,x,u\n2024-02-28,1,0\n2024-02-30,1,0\n", "line 3.*not a timestamp"),
        ('t,x,u,note\n0,1,0,"open\n1,2,0,\n', "line 2: a quote is not closed"),
        ("t,x,x,u\n0,1,2,0\n", "column_2 or column_3"),
        ("t,x (mm),u\n0,1,0\n", r"closest is 'x \(mm\)'"),
        ("0,1,0\n1,2,0\n", "'column_1', 'column_2', 'column_3'.*--header"),
        (CLEAN.encode("utf-16"), "--encoding"),
        ("t,x,u\n0,,1\n", "no row with a value"),
        ("t,x,u\n", "no row"),
        ("", "is empty"),
    ],
)
def test_errors_name_the_line_and_the_remedy(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


@pytest.mark.parametrize("name", ["log.parquet", "log.xlsx"])
def test_a_damaged_binary_file_is_named(read, name):
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        read(CLEAN, name)


def test_a_folder_of_formats_is_an_experiment_each(tmp_path):
    table = pl.read_csv(CLEAN.encode())
    table.write_parquet(tmp_path / "a[1].parquet")
    table.write_excel(tmp_path / "b.XLSX")
    table.rename(str.upper).select("U", "X", "T").write_csv(tmp_path / "c.tsv", separator="\t")
    (tmp_path / "notes.md").write_text("not a table")
    runs = sdefit.read(tmp_path, time="t", state="x", control="u")
    assert [run.label for run in runs] == ["a[1].parquet", "b.XLSX", "c.tsv"]
    for run in runs:
        assert_clean([run])
        assert run.names == runs[0].names
    with pytest.raises(ValueError, match="given 2 times"):
        sdefit.read([tmp_path, tmp_path / "c.tsv"], time="t", state="x")


def test_a_workbook_keeps_dates_and_every_digit_below_a_title(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx", {"default_date_format": "dd/mm/yy hh:mm"}) as book:
        book.add_worksheet("notes").write(0, 0, "nothing here")
        sheet = book.add_worksheet("data")
        sheet.write(1, 0, "Trial 4")
        sheet.write_row(3, 1, ["when", "x", "y"])
        for i, x in enumerate([1.23456789012345e-12, "NA", 1 / 3]):
            sheet.write_row(4 + i, 1, [datetime(2024, 1, 1, 0, 10 * i), x, "?"])
    (run,) = sdefit.read(tmp_path / "log.xlsx", state="x")
    assert_array_equal(run.times, [0, 10, 20])
    assert_array_equal(run.states.ravel(), [1.23456789012345e-12, np.nan, 1 / 3])
    with pytest.raises(ValueError, match="sheet 'data', row 5, column 'y'"):
        sdefit.read(tmp_path / "log.xlsx", state="y")


def test_two_sheets_with_the_columns_need_a_choice(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "log.xlsx") as book:
        pl.DataFrame({"t": [0], "x": [9], "u": [9]}).write_excel(book, "first")
        pl.read_csv(CLEAN.encode()).write_excel(book, "second")
    with pytest.raises(ValueError, match=r"'first', 'second'.*--sheet"):
        sdefit.read(tmp_path / "log.xlsx", time="t", state="x")
    assert_clean(sdefit.read(tmp_path / "log.xlsx", time="t", state="x", control="u", sheet="second"))
