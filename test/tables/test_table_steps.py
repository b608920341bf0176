"""The steps of `tables`, against plain Python on whole and on sliced batches."""

import doctest
import math
import pickle
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
import xxhash

import spdl_nodes as sn
from spdl_nodes import tables as T
from spdl_nodes.tables import _frames, _tensors, _values

BIG = 2**53 + 1


def sample(count=100):
    rng = random.Random(0)

    def maybe(value):
        return None if rng.random() < 0.2 else value

    def number():
        return maybe(rng.randrange(-2, 50))

    def numbers(size=None):
        return maybe([number() for _ in range(rng.randrange(5) if size is None else size)])

    makers = {
        "n": (number, pa.int32()),
        "coded": (number, pa.dictionary(pa.int8(), pa.int64())),
        "list": (numbers, pa.list_(pa.int64())),
        "large": (numbers, pa.large_list(pa.int16())),
        "pair": (lambda: numbers(2), pa.list_(pa.int64(), 2)),
        "deep": (lambda: maybe([numbers(), numbers()]), None),
        "user": (lambda: maybe({"age": number(), "name": "x"}), None),
        "events": (lambda: maybe([maybe({"age": number()}) for _ in range(3)]), None),
    }
    return pa.record_batch(
        {
            name: pa.array([make() for _ in range(count)], kind)
            for name, (make, kind) in makers.items()
        }
    )


PARTS = [sample(), sample()[11:90], sample()[100:]]
NAMES = ["n", "coded", "list", "large", "pair", "deep", "user.age", "events.age"]


def on_numbers(function, value):
    if isinstance(value, list):
        return [on_numbers(function, member) for member in value]
    if isinstance(value, dict):
        return {key: on_numbers(function, member) for key, member in value.items()}
    return function(value) if isinstance(value, int | float) else value


def hashed(value, buckets=2**63, seed=0):
    if isinstance(value, int):
        value = (value % 2**64).to_bytes(8, "little")
    return (
        xxhash.xxh64_intdigest(value.encode() if isinstance(value, str) else value, seed) % buckets
    )


STEPS = {
    "clip": (T.Clip(NAMES, 0, 20), lambda x: min(max(x, 0), 20)),
    "log": (T.Log(NAMES, offset=3), lambda x: pytest.approx(math.log(x + 3))),
    "bucketize": (
        T.Bucketize(NAMES, [-1e30, 0, 9.5, 20]),
        lambda x: 1 + (x > 0) + (x > 9.5) + (x > 20),
    ),
    "hash": (T.Hash(NAMES, 1000, seed=7), lambda x: hashed(x, 1000, 7)),
    "cast": (T.Cast(NAMES, "string"), str),
}


@pytest.mark.parametrize("name", STEPS)
def test_values_change_at_any_depth(name):
    step, reference = STEPS[name]
    for batch in PARTS:
        before = batch.to_pylist()
        result = pickle.loads(pickle.dumps(step))(batch)
        result.validate(full=True)
        assert result.to_pylist() == on_numbers(reference, before)
        assert batch.to_pylist() == before and result.schema == step(PARTS[0]).schema


def test_fill_null_and_first_n():
    def filled(value):
        return -1 if value is None else value

    for batch in PARTS:
        data = batch.to_pydict()
        result = T.FillNull(["n", "coded", "list", "pair", "user.age"], -1)(batch).to_pydict()
        for name in "n", "coded":
            assert result[name] == list(map(filled, data[name]))
        for name in "list", "pair":
            assert result[name] == [row and list(map(filled, row)) for row in data[name]]
        assert result["user"] == [
            row and {**row, "age": filled(row["age"])} for row in data["user"]
        ]
        assert T.FillNull("list", [])(batch)["list"].to_pylist() == [
            row or [] for row in data["list"]
        ]
        for name in "list", "large", "pair", "deep", "events":
            assert T.FirstN(name, 1)(batch)[name].to_pylist() == [
                row and row[:1] for row in data[name]
            ]
    floats = pa.record_batch({"x": [math.nan, None, 1.0]})
    assert T.FillNull("x", 0, nan=True)(floats)["x"].to_pylist() == [0, 0, 1]
    assert T.Bucketize("x", [0])(floats)["x"].to_pylist() == [None, None, 1]
    assert math.isnan(T.Clip("x", 2)(floats)["x"][0].as_py())


def test_hashes_are_xxh64():
    texts = ["é" * (size % 3) + "abcdefghij"[size % 10] * size for size in range(100)]
    for kind in (
        pa.string(),
        pa.large_binary(),
        pa.string_view(),
        pa.dictionary(pa.int32(), pa.string()),
    ):
        batch = pa.record_batch({"x": pa.array(texts * 2).cast(kind)})[3:]
        for buckets, seed in (2**63, 0), (1, 1), (2**40 + 3, 2**64 - 1), (1024, 5):
            found = T.Hash("x", buckets, seed=seed)(batch)["x"].to_pylist()
            assert found == [hashed(text, buckets, seed) for text in (texts * 2)[3:]]
    wide = pa.record_batch({"x": pa.array([2**64 - 1], pa.uint64()), "y": [""]})
    assert T.Hash(["x", "y"])(wide).to_pylist() == [{"x": hashed(-1), "y": 0x6F46DB3751D8E999}]


def test_large_numbers_stay_exact():
    batch = pa.record_batch({"id": [BIG, None, BIG - 1], "ids": [[BIG, None], None, []]})
    assert T.Bucketize("id", [float(BIG - 1)])(batch)["id"].to_pylist() == [1, None, 0]
    assert T.Clip("id", 0)(batch) == batch
    assert T.Dense("id", fill=0)(batch).tolist() == [BIG, 0, BIG - 1]
    assert T.Pandas(lambda frame: frame)(batch).to_pydict() == batch.to_pydict()


def test_bucketize_is_torchs():
    values = torch.tensor([0.1, 0.3, 0.5, -1.0, 2.0])
    for right in False, True:
        found = T.Bucketize("x", [0.1, 0.5], right=right)(pa.record_batch({"x": values.numpy()}))
        assert (
            found["x"].to_pylist()
            == torch.bucketize(values, torch.tensor([0.1, 0.5]), right=right).tolist()
        )


def test_tensors(monkeypatch):
    monkeypatch.setattr(_tensors, "_BAND_ROWS", 32)
    for batch in PARTS:
        data = batch.to_pydict()
        dense = T.Dense(["n", "pair", "user.age"], torch.float32, fill=-9)(batch)
        assert dense.is_contiguous() and dense.shape == (len(batch), 4)
        rows = zip(data["n"], data["pair"], data["user"], strict=True)
        expected = [[n, *(pair or [None] * 2), user and user["age"]] for n, pair, user in rows]
        assert dense.tolist() == [[-9 if x is None else x for x in row] for row in expected]
        valid = T.Valid(["n", "user.age"])(batch)
        assert valid.tolist() == [[row[0] is not None, row[3] is not None] for row in expected]
        lists = [[-9 if x is None else x for x in row or []] for row in data["list"]]
        for length in None, 2, 6:
            padded = T.Padded("list", length, pad=-1, fill=-9)(batch)
            width = length or max(map(len, lists), default=0)
            assert padded["values"].tolist() == [(row + [-1] * width)[:width] for row in lists]
            assert padded["mask"].tolist() == [
                [at < len(row) for at in range(width)] for row in lists
            ]
            assert padded["lengths"].tolist() == [len(row[:width]) for row in lists]
        jagged = T.Jagged(["list", "n"], fill=-9)(batch)
        bags = [
            jagged["values"][a:b].tolist()
            for a, b in zip(jagged["offsets"], jagged["offsets"][1:], strict=False)
        ]
        assert bags == lists + [[] if n is None else [n] for n in data["n"]]


def test_what_lies_under_a_null_list_is_left_out():
    lists = pa.ListArray.from_arrays(
        [0, 1, 3, 4], [1, -7, -7, 2], mask=pa.array([False, True, False])
    )
    pairs = pa.FixedSizeListArray.from_arrays(pa.array([1, -7, 2]), 1, mask=lists.is_null())
    batch = pa.record_batch({"x": lists, "y": pairs})
    assert T.Jagged(["x", "y"])(batch)["values"].tolist() == [1, 2, 1, 2]
    assert T.Log(["x", "y"])(batch)[1:2].to_pylist() == [{"x": None, "y": None}]


def test_natural_forms():
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    batch = pa.record_batch(
        {
            "flag": [False, True],
            "time": pa.array([0, 5], pa.timestamp("ms")),
            "text": pa.array(["a", "b"]).dictionary_encode(),
            "image": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "user": [{"ids": [1]}, {"ids": [2, 3]}],
            "scores": pa.array([[], [("k", 0.5)]], pa.map_(pa.string(), pa.float32())),
        }
    )
    found = T.ToTensors()(batch[1:])
    assert (
        found["flag"].tolist() == [True]
        and found["time"].tolist() == [5]
        and found["text"] == ["b"]
    )
    assert found["image"].tolist() == images[1:].tolist()
    assert {k: v.tolist() for k, v in found["user"]["ids"].items()} == {
        "values": [2, 3],
        "offsets": [0, 2],
    }
    assert found["scores"]["values"]["key"] == ["k"] and found["scores"]["values"][
        "value"
    ].tolist() == [0.5]
    assert T.Dense("time", torch.bfloat16)(batch).dtype == torch.bfloat16


def test_memory_is_shared_only_where_a_write_is_safe():
    batch = pa.record_batch({"x": [1, 2, 3], "list": [[1], [2, 3], [4]]})[1:]
    assert T.Dense("x")(batch).data_ptr() == batch["x"].buffers()[1].address + 8
    assert T.Jagged("list")(batch)["values"].data_ptr() == batch["list"].buffers()[3].address + 8
    stored = np.arange(3).tobytes()
    frozen = pa.record_batch(
        {"x": pa.Array.from_buffers(pa.int64(), 3, [None, pa.py_buffer(stored)])}
    )
    assert T.Dense("x")(frozen).neg_().tolist() == [0, -1, -2] and stored == np.arange(3).tobytes()


def test_steps_on_whole_batches():
    import polars

    batch = pa.record_batch({"a": [1, 2, None], "u": [{"k": "x"}, {"k": "y"}, None]})
    steps = T.Compose(
        T.Derive(a=pc.field("a") * 10, old=pc.field("a"), size=lambda b: np.full(len(b), len(b))),
        T.Filter(pc.field("u", "k") != "x"),
        T.Select("a", "old", "size", key="u.k"),
        T.Drop("old"),
        T.Pandas(lambda frame: frame.assign(b=frame["a"] + 1).set_index("key")),
        T.Polars(lambda frame: frame.lazy().with_columns(c=polars.col("b") * 2)),
    )
    assert steps(batch).to_pylist() == [{"key": "y", "a": 20, "size": 3, "b": 21, "c": 42}]
    assert len(steps(batch[:1])) == 0
    many = pa.record_batch({"a": np.arange(70_000)})
    assert T.Select(b=pc.field("a") + 1)(many)["b"] == pa.array(np.arange(1, 70_001))


BAD = pa.record_batch(
    {
        "n": [-1, None],
        "big": [BIG, 1],
        "f": [0.5, 1e300],
        "s": ["a", "b"],
        "list": [[1], [2, 3]],
        "d": [Decimal(1)] * 2,
    }
)
REFUSALS = {
    "Log of the column 'n': it holds -1": T.Log("n", offset=1),
    "did you mean 'list'": T.Hash("lists"),
    "holds double, not whole numbers": T.Hash("f"),
    "holds string, not numbers": T.Clip("s", 0),
    "do not fit int64": T.Clip("n", 0.5),
    "0.5 does not fit int64": T.FillNull("n", 0.5),
    "holds int64, not lists": T.FirstN("n", 1),
    "Cast of the column 'big'": T.Cast("big", "int32"),
    "1 of its values are null": T.ToTensors(x="n"),
    "not numbers; put T.Cast": T.ToTensors(x="d"),
    "without rounding": T.Dense(["big", "f"]),
    "does not fit torch.int32": T.Dense("big", torch.int32),
    "0.5, which does not fit torch.int64": T.Dense("f", torch.int64),
    "does not fit torch.float32": T.Dense("f", torch.float32),
    "nan does not fit": T.Dense("n", fill=math.nan),
    "use T.Padded": T.Dense("list"),
    "there are .'n'": T.Derive(x=pc.field("m") + 1),
    "1 values for 2 rows": T.Derive(x=lambda batch: [1]),
    "true or false": T.Filter("n"),
    "must return a DataFrame": T.Pandas(lambda frame: None),
    "give the reader a batch_size=": T.Compose(pa.RecordBatch.to_pydict, T.ToTensors()),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message](BAD)


@pytest.mark.parametrize("module", [_frames, _tensors, _values], ids=lambda module: module.__name__)
def test_docstring_examples(module):
    result = doctest.testmod(module, extraglobs={"sn": sn})
    assert result.attempted and not result.failed
