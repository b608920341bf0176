"""Batches, shuffles, shards and resumes of the readers of tables."""

import json
import pickle
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from table_cases import ids, rows, stopped_after, whole, write_parquet

import spdl_nodes as sn
from spdl_nodes import tables as T
from spdl_nodes.nodes.auto_shard import has_equal_lengths, sharded
from spdl_nodes.testing import check_node

ALL = list(range(60))
FROZEN = Path(__file__).parents[1] / "frozen" / "table_states_v1.json"


@pytest.mark.parametrize("indexed", [None, False])
def test_rows_and_exact_batches(parquet_folder, small_slices, indexed):
    assert list(sn.read_parquet(parquet_folder, indexed=indexed)) == rows(0, 60).to_pylist()
    for size, drop_last, sizes in [
        (25, False, [25, 25, 10]),
        (25, True, [25, 25]),
        (3, True, [3] * 20),
    ]:
        node = sn.read_parquet(
            parquet_folder, batch_size=size, drop_last=drop_last, indexed=indexed
        )
        batches = list(node)
        assert [len(batch) for batch in batches] == sizes
        assert {type(batch) for batch in batches} == {pa.RecordBatch}
        assert whole(batches) == rows(0, sum(sizes))
        assert indexed is False or len(node) == len(sizes)


@pytest.mark.parametrize("indexed", [None, False])
def test_a_shuffle_mixes_whole_rows_anew_each_epoch(parquet_folder, indexed):
    def read(**options):
        return sn.read_parquet(parquet_folder, batch_size=8, indexed=indexed, **options)

    orders = set()
    for node in read(shuffle_rows=True), read().shuffle(1), read(shuffle_rows=30).shuffle(2):
        for _ in range(2):
            table = whole(node)
            order = table["id"].to_pylist()
            assert table.sort_by("id") == rows(0, 60)
            assert sum(b == a + 1 for a, b in pairwise(order)) < 10
            orders.add(tuple(order))
    assert len(orders) == 6
    assert ids(read().map(lambda batch: batch).shuffle(1)) == ids(read().shuffle(1))
    groups = ids(read(shuffle_rows=False).shuffle(3))
    assert groups != ALL == sorted(groups)
    assert sum(b == a + 1 for a, b in pairwise(groups)) >= 52


@pytest.mark.parametrize("size", [None, 4, 7])
@pytest.mark.parametrize("world", [2, 7, 13])
def test_ranks_take_equal_steps(parquet_folder, size, world):
    for tail in "pad", "drop", "exact":
        base = sn.read_parquet(parquet_folder, ["id"], batch_size=size).shuffle()
        nodes = [base.shard(rank, world, tail=tail) for rank in range(world)]
        parts = [list(node) for node in nodes]
        assert [len(part) for part in parts] == [len(node) for node in nodes]
        assert has_equal_lengths(nodes[0]) == (tail != "exact")
        assert tail == "exact" or len({len(part) for part in parts}) == 1
        seen = Counter(n for part in parts for n in ids(part))
        if tail == "drop":
            assert len(seen) == seen.total() == 60 // world * world
            continue
        # A row repeats only where a rank would otherwise be a step short.
        pads = tail == "pad" and 60 % world and not 60 // world % (size or 1)
        assert sorted(seen) == ALL
        assert seen.total() == 60 + (world - 60 % world if pads else 0)


def test_shards_in_other_places(parquet_folder, tmp_path):
    base = sn.read_parquet(parquet_folder, batch_size=4)
    own_seeds = [ids(base.shard(rank, 3).shuffle(seed=rank)) for rank in range(3)]
    assert [sorted(part) for part in own_seeds] == [ALL[:20], ALL[20:40], ALL[40:]]
    placed = sharded(base.map(T.Select("id")).prefetch(2), rank=1, world_size=3)
    assert ids(placed) == ALL[20:40] and has_equal_lengths(placed)
    masked = [pair for rank in range(2) for pair in base.shard(rank, 2, tail="mask")]
    assert len(masked) == 16 and sorted(ids(batch for batch, valid in masked if valid)) == ALL
    filtered = sn.read_parquet(parquet_folder, filters=[("id", "!=", 5)], batch_size=4)
    assert not has_equal_lengths(filtered.shard(0, 7))
    assert sorted(n for rank in range(7) for n in ids(filtered.shard(rank, 7))) == ALL[:5] + ALL[6:]
    tiny = sn.read_parquet(write_parquet(tmp_path, [2]), batch_size=4)
    assert [ids(tiny.shard(rank, 3)) for rank in range(3)] == [[0], [1], [0]]
    with pytest.raises(ValueError, match="nothing to train on"):
        list(tiny.shard(0, 3, tail="drop"))


GRAPHS = {
    "plain": lambda folder: sn.read_parquet(folder, ["id"], batch_size=11),
    "rows": lambda folder: sn.read_parquet(folder, ["id"]).shuffle(1).shard(6, 7),
    "mixed": lambda folder: sn.read_parquet(folder, ["id"], batch_size=7).shuffle(2).shard(1, 2),
    "padded": lambda folder: sn.read_parquet(folder, ["id"], batch_size=4, shuffle_rows=5).shard(
        6, 7
    ),
    "filtered": lambda folder: sn.read_parquet(
        folder, ["id"], filters=pc.field("text") > "row 3", batch_size=9, shuffle_rows=True
    ),
    "streamed": lambda folder: sn.read_parquet(
        folder, ["id"], batch_size=13, indexed=False
    ).shuffle(),
    "rebatched": lambda folder: (
        sn.read_parquet(folder, ["id"], batch_size=9)
        .map(T.Filter(pc.field("id") > 20))
        .apply(T.rebatch, 12, shuffle_rows=10)
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_resumes_at_every_place(parquet_folder, small_slices, name):
    check_node(GRAPHS[name](parquet_folder), workers=[2], backends=["thread"])


def test_a_state_fits_another_batch_size_but_no_other_data(parquet_folder, small_slices, tmp_path):
    def build(folder=parquet_folder, size=4, seed=0):
        return sn.read_parquet(folder, batch_size=size).shuffle(seed).shard(6, 7)

    first, state = stopped_after(build(), 1)
    assert len(state["position"]) < 80
    resumed = pickle.loads(pickle.dumps(build(write_parquet(tmp_path / "copy"), size=3)))
    resumed.load_state_dict(state)
    assert ids(first) + ids(resumed) == ids(build(size=3))
    for other in build(seed=1), build(write_parquet(tmp_path / "other", group=11)):
        with pytest.raises(sn.StateMismatch):
            other.load_state_dict(state)


@pytest.mark.parametrize("shuffle_rows", [False, 8])
def test_another_world_size_loses_nothing(parquet_folder, small_slices, shuffle_rows):
    base = sn.read_parquet(parquet_folder, batch_size=3, shuffle_rows=shuffle_rows).shuffle()
    seen, states, repeated = [], None, 0
    for world, steps in (2, 4), (3, 2), (2, None):
        nodes = [base.shard(rank, world, tail="exact") for rank in range(world)]
        if states:
            reports = [node.load_state_dict(states, strict=False) for node in nodes]
            repeated += reports[0].repeated
        if steps is None:
            seen += [n for node in nodes for n in ids(node)]
        else:
            parts, states = zip(*(stopped_after(node, steps) for node in nodes), strict=True)
            seen += [n for part in parts for n in ids(part)]
    assert sorted(set(seen)) == ALL and len(seen) == 60 + repeated < 90
    with pytest.raises(sn.StateMismatch, match="all ranks' states"):
        base.shard(0, 2).load_state_dict(states[0], strict=False)


def test_rows_by_number(parquet_folder, small_slices):
    assert (
        list(sn.read_parquet(parquet_folder).select([59, 23]))
        == rows(0, 60).take([59, 23]).to_pylist()
    )
    indexed = sn.read_parquet(parquet_folder, indexed=True)
    assert ids(indexed.shuffle(4).shard(1, 2)) == list(sn.source(ALL).shuffle(4).shard(1, 2))
    train, held_out = sn.read_parquet(parquet_folder).split([0.7, 0.3])
    assert sorted(ids(train) + ids(held_out)) == ALL


def frozen_graph():
    table = pa.table({"id": pa.array(range(300_000), pa.int32())})
    return sn.read_arrow(table, batch_size=50_000).shuffle(seed=5).shard(1, 2)


def test_frozen_order_and_state():
    frozen, node = json.loads(FROZEN.read_text()), frozen_graph()
    assert [batch["id"][:4].to_pylist() for batch in node] == frozen["starts"]
    node = frozen_graph()
    node.load_state_dict(frozen["state"])
    assert [batch["id"][:4].to_pylist() for batch in node] == frozen["starts"][1:]


def test_a_shuffle_keeps_each_type_and_null():
    numbers = pa.array([None if n % 3 == 0 else n % 100 for n in range(150)], pa.int32())
    kinds = ["bool", "int8", "uint16", "float32", "int64", "date32", "string", pa.decimal128(12)]
    columns = {str(kind): numbers.cast(kind) for kind in kinds}
    lists = [None if n % 5 == 0 else [n] * (n % 4) for n in range(150)]
    columns["lists"] = pa.array(lists, pa.large_list(pa.field("own name", pa.int16(), False)))
    columns["deep"] = [[each, [None]] for each in lists]
    batch = pa.record_batch({"id": range(150), "null": pa.nulls(150), **columns})
    for parts in [batch[3:]], [batch[3:70], batch[70:]]:
        (mixed,) = sn.source(parts).apply(T.rebatch, 200, shuffle_rows=200)
        mixed.validate(full=True)
        assert mixed != batch[3:] == mixed.sort_by("id")


def test_batches_through_other_nodes(parquet_folder, tmp_path):
    from spdl_nodes.engine.pickling import dumps

    base = sn.read_parquet(parquet_folder, batch_size=25)
    assert list(base.unbatch()) == rows(0, 60).to_pylist()
    assert ids(base.map(pc.negate, key="id")) == [-n for n in ALL]
    for cached in base.cache(), base.cache(tmp_path):
        negated = cached.map(lambda batch: T.Dense("id")(batch).neg_().tolist())
        assert list(negated.unbatch().repeat(3)) == [-n for n in ALL] * 3
        assert whole(cached) == rows(0, 60)
    large = rows(0, 5000)
    for part in (
        large[4000:4005],
        large.to_batches()[0][9:14],
        large["list"][9:14],
        large["text"].chunk(0)[9:14],
    ):
        assert len(sent := dumps(part)) < 2000
        assert type(pickle.loads(sent)) is type(part) and pickle.loads(sent).equals(part)


@pytest.mark.parametrize("tail", ["pad", "drop", "exact"])
def test_the_repr_shows_the_tail_that_applies(parquet_folder, tail):
    assert f"shard(tail={tail!r})" in repr(sn.read_parquet(parquet_folder).shard(0, 2, tail=tail))
    filtered = sn.read_parquet(parquet_folder, filters=[("id", "<", 9)])
    assert "shard(tail='exact')" in repr(filtered.shard(0, 2, tail=tail))
