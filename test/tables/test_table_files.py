"""Parquet and Arrow files as they are found: in folders, on servers, unlike and damaged."""

import gzip
import pickle
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import servers
from table_cases import ids, rows, stopped_after, whole, write_parquet

import spdl_nodes as sn
from spdl_nodes.testing import check_node

BOTH_WAYS = pytest.mark.parametrize("indexed", [None, False])


def written(folder, **tables):
    for name, table in tables.items():
        pq.write_table(pa.table(table), folder / f"{name}.parquet")
    return folder


@BOTH_WAYS
@pytest.mark.parametrize(
    "filters",
    [
        [("id", ">=", 20), ("id", "<", 45)],
        [[("id", "in", {3, 50})], [("text", "==", "row 23")]],
        pc.field("text").is_null(),
        pc.list_value_length(pc.field("list")) == 2,
        pc.field("id") < 0,
    ],
    ids=["and", "or", "null", "function", "none"],
)
def test_columns_and_filters(parquet_folder, filters, indexed):
    node = sn.read_parquet(parquet_folder, ["list", "text"], filters=filters, indexed=indexed)
    assert (
        list(node)
        == pq.read_table(parquet_folder, columns=["list", "text"], filters=filters).to_pylist()
    )


def test_statistics_do_not_rule_out_nan(tmp_path):
    folder = written(tmp_path, a={"x": [3.0, float("nan")]})
    for filters in pc.field("x") != 3, ~(pc.field("x") < 5), pc.field("x").is_nan():
        assert np.isnan(
            [row["x"] for row in sn.read_parquet(folder, filters=filters)]
        ).tolist() == [True]


@BOTH_WAYS
def test_hive_folders(tmp_path, indexed):
    table = pa.table({"id": [0, 1, 2], "year": [2023, 2024, None], "zip": ["007", "a/b", "007"]})
    root = tmp_path / "run=3"
    pq.write_to_dataset(table, root, partition_cols=["year", "zip"])
    for name in "_SUCCESS", "_metadata", "README.md", "_temporary/0/x.parquet", ".x.parquet.crc":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"")
    for paths in (
        root,
        f"{root}/**/*.parquet",
        [*sorted(root.glob("year=*/*/*")), root / "_SUCCESS"],
    ):
        assert list(sn.read_parquet(paths, indexed=indexed)) == table.to_pylist()
    chosen = sn.read_parquet(root, ["zip"], filters=[("year", "=", 2024)], indexed=indexed)
    assert list(chosen) == [{"zip": "a/b"}]
    (root / "_delta_log").mkdir()
    (root / "_delta_log" / "0.json").write_text("{}")
    with pytest.raises(ValueError, match="Delta Lake"):
        sn.read_parquet(root)


def test_a_hive_folder_on_a_server(parquet_folder):
    data = (parquet_folder / "part-1.parquet").read_bytes()
    with servers.serve(
        {"t/k=1/a.parquet": data, "t/k=2/a.parquet": data, "t/_SUCCESS": b""}
    ) as server:
        found = list(sn.read_parquet(f"{server.url}/t/", np.array(["k", "id"])))
    assert found == [{"k": 1, "id": 23}, {"k": 2, "id": 23}]


def test_each_file_may_have_its_own_categories(tmp_path):
    names = [str(number) for number in range(200)]
    codes = pa.dictionary(pa.int8(), pa.string())
    written(tmp_path, a={"c": pa.array(names[:100], codes)}, b={"c": pa.array(names[100:], codes)})
    assert next(sn.read_parquet(tmp_path, batch_size=200))["c"].to_pylist() == names


def test_schemas_are_widened(tmp_path):
    first = {"n": pa.array([1], pa.int32()), "s": [None], "c": pa.array(["x"]).dictionary_encode()}
    folder = written(tmp_path, a=first, b={"c": ["y"], "s": ["b"], "n": [2**40]})
    expected = pa.table({"n": [1, 2**40], "s": [None, "b"], "c": ["x", "y"]})
    assert whole(sn.read_parquet(folder, batch_size=2)) == expected
    with pytest.raises(ValueError, match=r"(?s)'n' is int64.*schema=.*b\.parquet"):
        list(sn.read_parquet(folder, indexed=False))


@BOTH_WAYS
def test_schemas_that_do_not_fit(tmp_path, indexed):
    folder = written(tmp_path, a={"id": [1], "x": [1]}, b={"id": [2], "x": ["2"], "y": [0.5]})
    with pytest.raises(
        ValueError, match=r"b\.parquet has the column 'y' and .*a\.parquet lacks it"
    ):
        list(sn.read_parquet(folder, indexed=indexed))
    with pytest.raises(
        ValueError, match=r"'x' is int64 in .*a\.parquet and string in .*b\.parquet"
    ):
        list(sn.read_parquet(folder, "x", indexed=indexed, on_error="skip"))
    with pytest.raises(ValueError, match="no column 'idd'; did you mean 'id'"):
        list(sn.read_parquet(folder, ["idd"], indexed=indexed))
    with pytest.raises(ValueError, match="filters= does not fit"):
        list(sn.read_parquet(folder, ["id"], filters=[("id", "=", "one")], indexed=indexed))
    assert ids(sn.read_parquet(folder, ["id"], indexed=indexed)) == [1, 2]
    cast = sn.read_parquet(folder, schema={"x": pa.int8(), "y": pa.float32()}, indexed=indexed)
    assert list(cast) == [{"x": 1, "y": None}, {"x": 2, "y": 0.5}]


@BOTH_WAYS
def test_damage(tmp_path, indexed):
    folder = write_parquet(tmp_path, [10, 20, 10])
    path = folder / "part-1.parquet"
    pq.write_table(rows(10, 30), path, row_group_size=10, write_page_checksum=True)
    good, column = path.read_bytes(), pq.read_metadata(path).row_group(1).column(0)
    at = column.data_page_offset - 3
    flipped = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
    cases = [
        (good[:-9], "cut off", 10),
        (b"", "empty", 10),
        (b"id,x\n", "no Parquet", 10),
        (flipped, "row group 1", 20),
    ]
    for data, cause, first_lost in cases:
        path.write_bytes(data)
        with pytest.raises(sn.FormatError, match=rf"part-1\.parquet: .*{cause}"):
            list(sn.read_parquet(folder, indexed=indexed))
        node = sn.read_parquet(folder, indexed=indexed, on_error="skip")
        assert ids(node) == [*range(first_lost), *range(30, 40)]
        assert [failure.item for failure in node.failures()] == [str(path)]


def test_a_file_that_changes_is_refused(tmp_path):
    node = sn.read_parquet(write_parquet(tmp_path, [10]))
    assert len(node) == 10
    pq.write_table(rows(5, 15), tmp_path / "part-0.parquet")
    with pytest.raises(OSError, match="has changed"):
        list(node)


def test_times_that_python_cannot_hold(tmp_path):
    far = np.datetime64("50000-01-01", "ms")
    times = pa.array(np.array([0, far], "datetime64[ms]"))
    folder = written(tmp_path, a={"x": pa.ListArray.from_arrays([0, 2], times)})
    assert list(sn.read_parquet(folder)) == [{"x": [datetime(1970, 1, 1), far]}]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_nothing_is_unpickled(tmp_path):
    metadata = {
        b"ARROW:extension:name": b"arrow.py_extension_type",
        b"ARROW:extension:metadata": pickle.dumps(Touch(tmp_path / "ran")),
    }
    table = pa.table([[1]], pa.schema([pa.field("id", pa.int64(), metadata=metadata)]))
    write_arrow(tmp_path / "a.arrow", table, pa.ipc.new_file)
    assert ids(sn.read_parquet(written(tmp_path, a=table))) == ids(sn.read_arrow(tmp_path)) == [1]
    assert not (tmp_path / "ran").exists()


def test_remote_parquet_is_read_by_ranges(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**62, 4000)
    pq.write_table(
        pa.table({"noise": noise, "id": range(4000)}), tmp_path / "a.parquet", row_group_size=1000
    )
    metadata = pq.read_metadata(tmp_path / "a.parquet")
    starts = [metadata.row_group(number).column(1).dictionary_page_offset for number in range(4)]
    data = (tmp_path / "a.parquet").read_bytes()
    with servers.serve({"a.parquet": data, "a.parquet.gz": gzip.compress(data, 1)}) as server:
        url = f"{server.url}/a.parquet"
        node = sn.read_parquet(url, ["id"], batch_size=500, retries={"backoff": 0.001})
        assert not server.gets() and len(node) == 8
        surveyed = len(server.gets())
        server.fail("a.parquet", servers.Fault(status=503))
        assert ids(node.shard(1, 2)) == list(range(2000, 4000))
        assert {request.offset for request in server.gets()[surveyed:]} == set(starts[2:])
        _, state = stopped_after(node.shuffle(), 3)
        local = sn.read_parquet(tmp_path, ["id"], batch_size=500).shuffle()
        expected = ids(local)[1500:]
        local.load_state_dict(state)
        assert ids(local) == expected
        for streamed in (
            sn.read_parquet(url, "id", indexed=False),
            sn.read_parquet(f"{url}.gz", "id"),
        ):
            assert ids(streamed) == list(range(4000))


def write_arrow(path, table, writer, **options):
    with writer(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as file:
        file.write_table(table, max_chunksize=7)
    return path


@pytest.mark.parametrize("writer", [pa.ipc.new_file, pa.ipc.new_stream], ids=["file", "stream"])
@pytest.mark.parametrize("variant", ["plain", "zstd", "dictionary"])
def test_arrow_files(tmp_path, small_slices, writer, variant):
    table = rows(0, 30)
    if variant == "dictionary":
        table = table.set_column(1, "text", table["text"].dictionary_encode())
    path = write_arrow(
        tmp_path / "a.arrow", table, writer, compression=variant if variant == "zstd" else None
    )
    with servers.serve({"a": path.read_bytes()}) as server:
        assert list(sn.read_arrow(f"{server.url}/a")) == table.to_pylist()
    for indexed in None, False:
        node = sn.read_arrow(path, ["text", "id"], batch_size=11, indexed=indexed)
        mixed = check_node(node.shuffle())[0]
        found = sorted(whole(mixed).to_pylist(), key=lambda row: row["id"])
        assert found == table.select(["text", "id"]).to_pylist()
    assert ids(sn.read_arrow(path).shard(2, 3)) == list(range(20, 30))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(sn.FormatError, match=r"a\.arrow: .*cut off"):
        list(sn.read_arrow(path))


def test_files_that_polars_wrote(tmp_path):
    import polars

    frame = polars.from_arrow(rows(0, 30)).with_columns(
        kind=polars.col("text").cast(polars.Categorical), texts=polars.concat_list("text")
    )
    frame.write_ipc(tmp_path / "a.arrow")
    frame.write_parquet(tmp_path / "a.parquet")
    for read in sn.read_arrow, sn.read_parquet:
        assert sorted(read(tmp_path).shuffle(), key=lambda row: row["id"]) == frame.to_dicts()
    with pytest.raises(sn.FormatError, match="use read_arrow"):
        len(sn.read_parquet(tmp_path / "a.arrow"))
    with pytest.raises(sn.FormatError, match="use read_parquet"):
        len(sn.read_arrow(tmp_path / "a.parquet"))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"columns": []},
        {"columns": ["id", "id"]},
        {"filters": "id > 3"},
        {"drop_last": True},
        {"shuffle_rows": "yes"},
        {"schema": 3},
        {"workers": 2},
        {"indexed": True, "filters": [("id", "<", 3)]},
    ],
    ids=str,
)
def test_bad_options(parquet_folder, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sn.read_parquet(parquet_folder, **options)
