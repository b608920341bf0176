"""CSV and JSON Lines as record batches: the values and the errors are those of their rows."""

import gzip
import json
from datetime import date, datetime

import pyarrow as pa
import pytest
from table_cases import ids, whole

import spdl_nodes as sn
from spdl_nodes.sources import table_parsers, table_text, text_format
from spdl_nodes.testing import check_node

FIELDS = {
    int: ["7", "-0", "+5", " 4 ", "", "12.0", "0x1F", "1e3", "1_0", "NA", "-999"],
    float: ["1.5", ".5", "1e-3", "inf", "NaN", "nan(1)", "0x1p3", " 2", "", "1,5", "1e999", "NA"],
    bool: ["TRUE", "false", "1", "0", " true", "yes", "", "NA"],
    date: ["2024-02-29", "2023-02-29", "0000-01-01", "20240229", "2024-02-29 10:00", ""],
    datetime: [
        "2024-02-29",
        "2024-02-29 10",
        "2024-02-29T10:11:12.1234567",
        "2024-02-29T10:11+02:00",
        "2024-02-29T24:00",
    ],
    str: ["", "null", "007", " a ", "NA", 'é\n"x"'],
}
LINES = [
    '{"a": "2024-01-01", "b": {"c": [1, 2]}}',
    '{"a": 9007199254740993}',
    '{"a": NaN}',
    '{"a": Inf}',
    '{"a": 1, "a": 2}',
    '{"a": 01}',
    '{"a": 1} {"a": 2}',
    '{"a": "\\ud83d\\ude00"}',
    '{"a": 0.1e-320}',
    '{"a": [[], [null]]}',
    '  {"a": true}  ',
    '{"a":\n1}',
    '{"a": "\t"}',
    '{"a": -0}',
]


def outcome(rows):
    try:
        return list(rows)
    except sn.FormatError as error:
        return str(error)


def assert_alike(read, path, **options):
    expected = outcome(read(path, indexed=False, **options))
    found = outcome(read(path, batch_size=2, indexed=False, **options).unbatch())
    assert found == expected or repr(found) == repr(expected), path.read_text()


@pytest.mark.parametrize("kind", FIELDS, ids=lambda kind: kind.__name__)
def test_csv_values_and_errors(tmp_path, kind):
    path = tmp_path / "a.csv"
    for field in FIELDS[kind]:
        path.write_text('id,x\n1,"{}"\n'.format(field.replace('"', '""')))
        assert_alike(sn.read_csv, path, types={"id": int, "x": kind}, nulls=["NA", "-999"])


def test_csv_as_people_save_it(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Sales\r\n\r\n id ;x\r\n1;1,5\r\n\r\n2;2", "utf-16")
    assert whole(sn.read_csv(path, types={"x": float}, decimal=",", batch_size=5)) == pa.table(
        {"id": ["1", "2"], "x": [1.5, 2.0]}
    )
    for text in "id,x\n1,a\n2\n3,c\n", 'id,x\n1,"a"b\n', "id,x\n", "":
        path.write_text(text)
        assert_alike(sn.read_csv, path)


def test_json_values_and_errors(tmp_path):
    path = tmp_path / "a.jsonl"
    for line in LINES:
        path.write_text(f"{line}\n{line}\n")
        assert_alike(sn.read_jsonl, path)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text_format, "_ARROW_BYTES", 64)
    monkeypatch.setattr(table_text, "_GROUP_ROWS", 4)


def write_both(folder, name, numbers, bad=None):
    lines = {
        "csv": ["id,x", *(f"{n},a,b" if n == bad else f'{n},"a\n{n}"' for n in numbers)],
        "jsonl": ["{" if n == bad else json.dumps({"id": n, "x": f"a\n{n}"}) for n in numbers],
    }
    for extension, each in lines.items():
        (folder / f"{name}.{extension}").write_text("\n".join(each))


def readers(folder, **options):
    yield sn.read_csv(f"{folder}/*.csv", types={"id": int}, **options)
    yield sn.read_jsonl(f"{folder}/*.jsonl", **options)


@pytest.mark.parametrize("indexed", [None, False])
def test_order_and_resume(tmp_path, small_blocks, small_slices, indexed, monkeypatch):
    monkeypatch.setattr(table_parsers._Csv, "_from_rows", None)  # Plain files need no slow way.
    monkeypatch.setattr(table_parsers._Json, "_from_rows", None)
    write_both(tmp_path, "a", range(21))
    write_both(tmp_path, "b", range(21, 30))
    for node in readers(tmp_path, batch_size=8, indexed=indexed):
        assert whole(node).to_pylist() == [{"id": n, "x": f"a\n{n}"} for n in range(30)]
        parts = [check_node(node.shuffle().shard(rank, 2))[0] for rank in range(2)]
        assert ids(parts[0] + parts[1]) != sorted(ids(parts[0] + parts[1])) == list(range(30))
        assert indexed is False or [len(batch) for batch in parts[1]] == [8, 7]


@pytest.mark.parametrize("indexed", [None, False])
def test_bad_rows_are_skipped(tmp_path, small_blocks, indexed):
    write_both(tmp_path, "a", range(40), bad=29)
    for node in readers(tmp_path, batch_size=8, indexed=indexed, on_error="skip"):
        assert ids(node) == [*range(29), *range(30, 40)]
        assert len(node.failures()) == 1 and " line " in str(node.failures()[0].error)


def test_one_schema_for_all_blocks_and_files(tmp_path, small_blocks):
    first, second = tmp_path / "a.jsonl", tmp_path / "b.jsonl.gz"
    first.write_text('{"id": 1, "x": null}\n' * 9 + '{"x": {"k": 0.5}, "id": 2}\n')
    for line, cause in [
        ('{"id": 1.5}', "1.5"), ('{"y": 1}', "new key 'y'"), ('{"x": {"j": 1}}', "its 'x'"),
        ('{"id": "1"}', "string"), ("null", "no JSON object"), ('{"id": NaN}', "int64|0.5"),
    ]:  # fmt: skip
        second.write_bytes(gzip.compress(f'{{"x": {{"k": 1}}}}\n\n{line}'.encode()))
        with pytest.raises(ValueError, match=rf"b\.jsonl\.gz: line 3 .*({cause}).*schema="):
            list(sn.read_jsonl([first, second], batch_size=4))
    second.write_bytes(gzip.compress(b'{"x": 1}\n{"id": 1.5}'))
    given = whole(sn.read_jsonl([first, second], batch_size=4, schema={"id": pa.float64()}))
    assert given.to_pydict() == {"id": [1] * 9 + [2, None, 1.5]}
    (tmp_path / "a.csv").write_text("id,x\n1,2\n")
    (tmp_path / "b.csv").write_text("x;id\n4;3\n")
    assert whole(sn.read_csv(f"{tmp_path}/*.csv", batch_size=2)) == pa.table(
        {"id": ["1", "3"], "x": ["2", "4"]}
    )
    (tmp_path / "b.csv").write_text("id,y\n3,4\n")
    with pytest.raises(ValueError, match=r"b\.csv has the column 'x'"):
        list(sn.read_csv(f"{tmp_path}/*.csv", batch_size=2))


def json_lines(tmp_path, rows):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_lines_of_json_over_a_megabyte(tmp_path):
    short = {"text": "a", "parts": [{"ids": [1]}], "day": "2024-02-29"}
    long = {**short, "text": "é" * 600_000, "parts": [{"ids": [10**17] * 60_000}]}
    path = json_lines(tmp_path, [short, long])
    assert whole(sn.read_jsonl(path, batch_size=2)).to_pylist() == [short, long]
    schema = {"text": pa.string(), "day": pa.timestamp("s")}
    rows = whole(sn.read_jsonl(path, batch_size=2, schema=schema)).to_pylist()
    assert rows[1] == {"text": long["text"], "day": datetime(2024, 2, 29)}
    long["parts"][0]["ids"][-1] = 1.5
    schema = {"parts": pa.list_(pa.struct({"ids": pa.list_(pa.int64())}))}
    with pytest.raises(ValueError, match=r"line 2 does not fit.*1\.5"):
        list(sn.read_jsonl(json_lines(tmp_path, [short, long]), batch_size=2, schema=schema))


def test_unsigned_hashes_in_json(tmp_path):
    rows = [{"hash": 1}, {"hash": None}, {"hash": 2**64 - 1}]
    assert whole(sn.read_jsonl(json_lines(tmp_path, rows), batch_size=2)).to_pylist() == rows


def test_half_a_surrogate_pair_is_named(tmp_path):
    path = json_lines(tmp_path, [{"text": "a"}, {"text": "\ud83d"}])
    with pytest.raises(ValueError, match=r"line 2 .* half a surrogate pair"):
        list(sn.read_jsonl(path, batch_size=2))
