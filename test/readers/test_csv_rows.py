import csv
import io
import random
from datetime import UTC, date, datetime

import pytest
from text_cases import both, read, refusal, saved

import spdl_nodes as sn

CLEAN = 'id,name,note\n1,Zoë,"a, b"\n2,Bo,"say ""hi"""\n3,Ann,\n'
ROWS = list(csv.DictReader(io.StringIO(CLEAN)))
BODY = CLEAN.split("\n", 1)[1]


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def again(**dialect):
    return written(csv.reader(io.StringIO(CLEAN)), **dialect)


SAME = {
    "clean": CLEAN,
    "bom": "\ufeff" + again(quoting=csv.QUOTE_ALL),
    "utf-16": again(delimiter="\t").encode("utf-16"),
    "utf-16-be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "cr": again(lineterminator="\r"),
    "double-spaced": again(lineterminator="\r\r\n"),
    "no last newline": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n2", "\n \n,,\n2") + "\n,,\n",
    "blank below the header": "id,name,note\n\n" + BODY,
    "semicolons": again(delimiter=";"),
    "bars": again(delimiter="|"),
    "sep line": "sep=;\n" + again(delimiter=";"),
    "spaced names": ' id , "name" ,note\t\n' + BODY,
    "spaced": 'id, name, note\n1, Zoë, "a, b"\n2, Bo, "say ""hi"""\n3, Ann, \n',
    "spaced but for quotes": 'id, name, note\n1, Zoë,"a, b"\n2, Bo,"say ""hi"""\n3, Ann, \n',
    "last delimiter": again(lineterminator=",\n"),
    "last delimiter in rows": "id,name,note\n" + BODY.replace("\n", ",\n"),
    "last delimiter in header": "id,name,note,\n" + BODY,
    "title": "People\n" + CLEAN,
    "title and gap": "People, 2024\n\n" + again(delimiter=";"),
    "title with comma": "People, 2024\n" + CLEAN,
    "padded title": "People,,\n,,\n" + CLEAN,
    "comments": "# exported\n# today\n" + CLEAN,
    "metadata": "Exported,2024-01-01\nBy,Bo\n\n" + CLEAN,
    "padded metadata": "Exported,2024-01-01,\nBy,Bo,\n,,\n" + CLEAN,
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, caplog, name):
    assert read(sn.read_csv, saved(tmp_path, SAME[name])) == ROWS
    has_title = any(word in name for word in ("title", "comments", "metadata"))
    assert ("as a title; pass skip_lines=" in caplog.text) == has_title


def test_random_tables_equal_the_csv_module(tmp_path):
    rng = random.Random(0)
    pieces = [*'ab ,;|\t"\n\r\\é\0\u2028', "\r\n", "上", "😀", "1.5", "x" * 300]
    for trial in range(24):
        names = [f"c{i}" for i in range(rng.randint(2, 5))]
        rows = [
            ["k", *("".join(rng.choices(pieces, k=rng.randrange(5))) for _ in names[1:])]
            for _ in range(rng.choice([5, 200]))
        ]
        quoting = rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        text = written([names, *rows], delimiter=rng.choice(",;\t|"), quoting=quoting)
        path = saved(tmp_path, text.encode(rng.choice(["utf-8", "utf-16"])), f"{trial}.csv")
        assert read(sn.read_csv, path) == [dict(zip(names, row, strict=True)) for row in rows]


def test_mutated_files_give_the_same_either_way(tmp_path):
    rng, refused = random.Random(0), 0
    for trial in range(60):
        data = bytearray((CLEAN + BODY).encode())
        for _ in range(2):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(2)] = bytes([rng.choice(b'",;\n\r \xff')])
        options = {"on_error": rng.choice(["raise", "skip"]), "types": {"id": int}}
        path = saved(tmp_path, bytes(data), f"{trial}.csv")
        refused += both(sn.read_csv, path, **options)[1] is not None
    assert 0 < refused < 60


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("name;price\nfoo;1,5\nbar;2,5\n", [["foo", "1,5"], ["bar", "2,5"]]),
        ("id,tags\n1,a;b\n2,c;d\n", [["1", "a;b"], ["2", "c;d"]]),
        ('text\n"a, b"\n""\nc; d\ne\nf\n', [["a, b"], [""], ["c; d"], ["e"], ["f"]]),
        ('a,b\n 007 ,5" disk\nNA, x\n', [[" 007 ", '5" disk'], ["NA", " x"]]),
        ('a,b\n"",""\n"x\r\ny",\n', [["", ""], ["x\r\ny", ""]]),
        (",a\n0,x\n", [["0", "x"]]),
        ("a,b,\n1,2,3\n", [["1", "2", "3"]]),
        ("Towns of note\nname,land\nOslo,Norway\n", [["Oslo", "Norway"]]),
    ],
)
def test_values_stay_as_they_are(tmp_path, text, rows):
    assert [list(row.values()) for row in read(sn.read_csv, saved(tmp_path, text))] == rows


def test_a_very_long_field(tmp_path):
    long = 'é,"\n' * 120_000
    path = saved(tmp_path, written([["a", "b"], [long, "1"], ["x", "2"]]))
    assert read(sn.read_csv, path) == [{"a": long, "b": "1"}, {"a": "x", "b": "2"}]
    assert "line 2 starts a record of more than 999" in refusal(sn.read_csv, path, max_bytes=999)


REFUSED = {
    "short row": ('a,b\n"1\n1",2\n\n3\n', "line 5 has 1 field, but the header on line 1 has 2"),
    "all rows long": ("a,b\n1,2,3\n4,5,6\n", "line 2 has 3 fields"),
    "all words long": ("a,b\nx,y,z\nu,v,w\n", "line 2 has 3 fields"),
    "one empty too many": ("a,b\n1,2\n3,4,\n", "line 3 has 3 fields"),
    "wider later": ("a,b\n1,2\nx,y,z\n5,6,7\n8,9,0\n", "line 3 has 3 fields"),
    "second table": ("a,b\n1,2\n3,4\n5,6\n\nx,y,z\n7,8,9\n", "line 1", "on line 6"),
    "sentences": ("text\nhello, world\nfoo, bar\n", "line 2 has 2 fields", "read_lines"),
    "decimal commas": ("price\n1,5\n2,5\n", "line 2 has 2 fields"),
    "lists or title": ("tags\na;b\nc;d\n", "line 1, 'tags', may be the header", "skip_lines=1"),
    "wide title": ("Sales, 2024\n\nname,age\nAnn,3\n", "line 1", "skip_lines=2", "skip_lines=0"),
    "titled column": ("Our report\n\nname\nAnn\n", "line 1", "skip_lines=2"),
    "titled cells": ('Our report\n""\nname\nAnn\n', "line 1", "skip_lines=2"),
    "commented column": ("# made\n# today\nname\nAnn\n", "line 1", "skip_lines=2"),
    "code fence": ("```csv\na,b\n1,2\n```\n", "line 1 is a Markdown code fence"),
    "two delimiters": ("a;b,c\n1;2,3\n", "line 1", "delimiter=','", "delimiter=';'"),
    "same name": ("a,b,a\n1,2,3\n", "line 1", "'a', for columns 1 and 3", "names="),
    "group names": ("x,,y,,z\na,b,c,d,e\n", "line 1", "no name", "skip_lines="),
    "open quote": ('a,b\n1,2\n3,"x\n4,y\n', "line 3 has a quote that is never", "quote=None"),
    "plain quotes": ('a\tb\n1\t"Hi" he said\n', "line 2 has text after a closing", "quote=None"),
    "legacy": ('a,b\n1,"x\nZoë"\n'.encode("cp1252"), "line 3 is not UTF-8", "encoding='cp1252'"),
    "legacy header": ("é,b\n1,2\n".encode("cp1252"), "line 1 is not UTF-8", "encoding="),
    "no mark": ("a,b\n1,2\n".encode("utf-16-le"), "line 1", "encoding='utf-16-le'"),
    "workbook": (b"PK\3\4" + bytes(40), "this is not text", "Excel"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_the_cause_and_the_option(tmp_path, name):
    text, start, *words = REFUSED[name]
    message = refusal(sn.read_csv, saved(tmp_path, text))
    assert message.startswith(start) and all(word in message for word in words), message


@pytest.mark.parametrize(
    ("name", "options", "last"),
    [
        ("lists or title", {"skip_lines": 1}, {"a": "c", "b": "d"}),
        ("lists or title", {"skip_lines": 0}, {"tags": "c;d"}),
        ("lists or title", {"delimiter": ","}, {"tags": "c;d"}),
        ("wide title", {"skip_lines": 2}, {"name": "Ann", "age": "3"}),
        ("two delimiters", {"delimiter": ";"}, {"a": "1", "b,c": "2,3"}),
        ("same name", {"names": [*"xyz"], "skip_lines": 1, "columns": ["z"]}, {"z": "3"}),
        ("plain quotes", {"quote": None}, {"a": "1", "b": '"Hi" he said'}),
        ("legacy", {"encoding": "cp1252"}, {"a": "1", "b": "x\nZoë"}),
        ("no mark", {"encoding": "utf-16-le"}, {"a": "1", "b": "2"}),
    ],
)
def test_the_option_that_a_refusal_names_works(tmp_path, name, options, last):
    assert read(sn.read_csv, saved(tmp_path, REFUSED[name][0]), **options)[-1] == last


def test_files_without_a_header(tmp_path, caplog):
    path = saved(tmp_path, "1\tx, y\t\n\t\t\n2\t\tz\n")
    rows = [{"a": "1", "b": "x, y", "c": ""}, {"a": "2", "b": "", "c": "z"}]
    assert read(sn.read_csv, path, names=[*"abc"]) == rows
    assert len(read(sn.read_csv, path, names=[*"abc"], skip_blank=False)) == 3
    assert read(sn.read_csv, saved(tmp_path, CLEAN, "h"), names=list(ROWS[0])) == ROWS
    assert not caplog.text


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("5.1,iris\n4.9,iris\n", "pass names=[...] if the file has no header"),
        ("Report\n\nname\nAnn\n", "pass skip_lines=2 if it is a title"),
        ("Report\nprice\n1\n2\n", "pass skip_lines=1 if it is a title"),
        ("a,b\n,kg\nx,1\ny,2\n", "line 2, ',kg', as a row, though it may be units"),
        ("a,b\n" + "x,1\n" * 200 + "Total,200\n", "line 202, 'Total,200', as a row"),
        ("a,b\nx,y\n\ufeffa,b\nz,w\n", "as a row, though it repeats the header"),
    ],
    ids=["numbers", "gap", "word above numbers", "units", "total", "joined files"],
)
def test_a_doubtful_row_is_kept_and_logged(tmp_path, caplog, text, warning):
    assert len(read(sn.read_csv, saved(tmp_path, text))) == len(text.split()) - 1
    assert warning in caplog.text


def test_rows_that_stray_quotes_join_are_logged(tmp_path, caplog):
    assert len(read(sn.read_csv, saved(tmp_path, 'id\ttext\n1\t"Two\nlines"\n', "good"))) == 1
    assert not caplog.text
    path = saved(tmp_path, 'id\ttext\n1\t"Hello.\n2\tYes.\n3\tBye."\n')
    assert len(read(sn.read_csv, path, quote=None)) == 3 and not caplog.text
    assert len(read(sn.read_csv, path)) == 1
    assert "gives line 2" in caplog.text and "pass quote=None" in caplog.text


def test_bad_rows_are_skipped_one_by_one(tmp_path):
    lines = [f"{n},x" if n % 700 else ["1", "a,b", "1,2,3"][n // 700] for n in range(1, 2100)]
    path = saved(tmp_path, "\n".join(["n,s", *lines]))
    rows, error, failures = both(sn.read_csv, path, types={"n": int}, on_error="skip")
    assert [row["n"] for row in rows] == [n for n in range(1, 2100) if n % 700] and error is None
    assert [failure.split()[2] for failure in failures] == ["701", "1401"]
    assert len(sn.read_csv(path, types={"n": int}, on_error="skip")) == 2097
    assert len(sn.read_csv(path, on_error="skip")) == 2098
    assert len(both(sn.read_csv, path, types={"n": int})[0]) == 699


def typed(tmp_path, kind, *fields, **options):
    text = written([["k", "v"], *(["k", field] for field in fields)], delimiter=";")
    return saved(tmp_path, text), {"types": {"v": kind}, **options}


@pytest.mark.parametrize(
    ("kind", "options", "values"),
    [
        (int, {}, {"007": 7, "-3": -3, " +4 ": 4, "12.0": 12, "": None, "9" * 30: int("9" * 30)}),
        (int, {"nulls": ["NA", "-999"]}, {"NA": None, "-999": None, "-99": -99}),
        (int, {"thousands": ","}, {"1,234,567": 1234567, "12,34,567": 1234567}),
        (float, {}, {"0.1": 0.1, "17.125": 17.125, "-1": -1.0, "1e-3": 0.001, "inf": float("inf")}),
        (float, {"decimal": ","}, {"1,5": 1.5, "2": 2.0}),
        (float, {"decimal": ",", "thousands": "."}, {"1.234,5": 1234.5, "1.234": 1234.0}),
        (float, {"decimal": ",", "thousands": " "}, {"1\u00a0234,5": 1234.5}),
        (bool, {}, {"TRUE": True, "false": False, "1": True, "0": False}),
        (date, {}, {"2024-01-02": date(2024, 1, 2)}),
        (date, {"date_format": "%d/%m/%Y"}, {"01/02/2024": date(2024, 2, 1)}),
        (datetime, {}, {"2024-01-02T03:04Z": datetime(2024, 1, 2, 3, 4, tzinfo=UTC)}),
    ],
)
def test_types(tmp_path, kind, options, values):
    path, options = typed(tmp_path, kind, *values, **options)
    assert repr([row["v"] for row in read(sn.read_csv, path, **options)]) == repr(
        [*values.values()]
    )


@pytest.mark.parametrize(
    ("kind", "field", "options", "advice"),
    [
        (float, "1,5", {}, "decimal=','"),
        (float, "1.234", {}, "decimal='.'"),
        (float, "1.234,5", {}, "thousands='.'"),
        (float, "1,234.5", {}, "thousands=','"),
        (float, "1\u00a0234,5", {}, "thousands=' '"),
        (float, "1.5", {"decimal": ","}, "decimal='.'"),
        (float, "1,5", {"thousands": ","}, "decimal=','"),
        (float, "1_0", {}, "types="),
        (int, "1.000", {}, "thousands='.'"),
        (int, "1.5", {}, "the type float"),
        (int, "n/a", {}, "nulls=['n/a']"),
        (bool, "yes", {}, "types="),
        (date, "01/02/2024", {}, "date_format='%d/%m/%Y' or '%m/%d/%Y'"),
        (date, "20240102", {}, "date_format="),
    ],
)
def test_a_value_that_could_mean_two_things_is_refused(tmp_path, kind, field, options, advice):
    path, options = typed(tmp_path, kind, field, **options)
    message = refusal(sn.read_csv, path, **options)
    assert message.startswith(f"line 2 has {field!r} in column 'v'") and advice in message, message


def test_a_wrong_column_is_named_and_leaves_no_wrong_index(tmp_path):
    path = saved(tmp_path, CLEAN)
    assert "did you mean 'name'?" in refusal(sn.read_csv, path, ["Name"])
    assert "which types= names" in refusal(sn.read_csv, path, types={"age": int})
    assert read(sn.read_csv, path, ["note", "id"])[0] == {"note": "a, b", "id": "1"}


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": "::"},
        {"delimiter": '"'},
        {"columns": ["id", "id"]},
        {"names": "id"},
        {"names": ["a", "a"]},
        {"types": {"id": list}},
        {"decimal": ","},
        {"types": {"id": int}, "thousands": "."},
        {"skip_lines": -1},
        {"encoding": "nope"},
        {"encoding": "iso2022_jp"},
        {"shuffle_rows": True},
        {"sep": ";"},
    ],
    ids=str,
)
def test_bad_options_are_refused_when_built(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=f"{[*options][-1]}|convert the files"):
        sn.read_csv(saved(tmp_path, CLEAN), **options)


def test_columns_are_given_as_for_parquet(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,b,a\n1,2,3\n")
    assert list(sn.read_csv(path, "id")) == [{"id": "1"}]
    assert list(next(sn.read_csv(path, {"b", "id", "a"}))) == ["a", "b", "id"]
    with pytest.raises(IsADirectoryError, match=r"/\*\.csv'"):
        sn.read_csv(tmp_path)
