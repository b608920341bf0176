"""Sharding, and resuming on other ranks."""

import json
import tracemalloc

import plain
import pytest
from graphs import both_sources, bytes_a_thread, check, indexed, pull, run_script, stream
from torch.utils.data import DataLoader, DistributedSampler

import spdl_nodes as sn


@pytest.mark.parametrize("total", [4, 10, 12, 13])
@pytest.mark.parametrize("tail", ["pad", "drop"])
def test_shards_equal_the_distributed_samplers(total, tail):
    for rank in range(4):
        sampler = DistributedSampler(range(total), 4, rank, shuffle=False, drop_last=tail == "drop")
        node = indexed(range(total)).shard(rank, 4, tail=tail)
        assert (check(node)[0], len(node)) == (list(sampler), len(sampler))


@both_sources
@pytest.mark.parametrize(
    ("tail", "lengths"), [("pad", [3] * 4), ("drop", [2] * 4), ("exact", [3, 3, 2, 2])]
)
def test_tails(source, tail, lengths):
    node = source(range(10)).shuffle(buffer=5)
    shards = [check(node.shard(rank, 4, tail=tail))[1] for rank in range(4)]
    assert list(map(len, shards)) == lengths
    assert len({x for shard in shards for x in shard}) == min(sum(lengths), 10)


def training(rank, world_size, workers=0):
    shard = indexed(range(50)).shuffle().shard(rank, world_size, tail="exact")
    replaced = shard.map(plain.fail_on_fives, on_error="replace")
    return replaced.random_map(plain.draw, workers=workers).batch(12 // world_size).prefetch()


def global_batches(nodes, count=None):
    ranks = [list(node) if count is None else pull(node, count) for node in nodes]
    steps = range(max(map(len, ranks)))
    return [sorted(x for rank in ranks for batch in rank[s : s + 1] for x in batch) for s in steps]


def test_any_world_size_goes_on_with_the_same_global_batches():
    got, state = [], None
    for world_size, workers, count in ((4, 8, 1), (3, 2, 3), (6, 1, None)):
        nodes = [training(rank, world_size, workers) for rank in range(world_size)]
        for node in nodes if state else ():
            node.load_state_dict(state)
        got += global_batches(nodes, count)
        state = nodes[-1].state_dict()
    assert got == global_batches([training(0, 1)])


def test_all_ranks_save_the_same_state():
    nodes = [indexed(range(50)).shuffle().shard(rank, 3).batch(4) for rank in range(3)]
    global_batches(nodes, 2)
    assert nodes[0].state_dict() == nodes[1].state_dict() == nodes[2].state_dict()


def test_a_filtered_graph_refuses_another_ranks_state():
    def build(rank, world_size):
        return indexed(range(20)).shard(rank, world_size).filter(bool)

    node = build(0, 2)
    next(node)
    for other, text in ((build(1, 2), "rank 0, and this is rank 1"), (build(0, 3), "world_size 2")):
        with pytest.raises(sn.StateMismatch, match=text):
            other.load_state_dict(node.state_dict())


def test_a_subset_shuffles_and_shards():
    node = indexed(range(100)).select(range(50, 100)).shuffle()
    assert sorted(x for rank in (0, 1) for x in node.shard(rank, 2)) == list(range(50, 100))


def test_ranks_draw_differently():
    nodes = [stream([0] * 8).shard(rank, 2).repeat(2).random_map(plain.draw) for rank in (0, 1)]
    assert len({x for node in nodes for x in node}) == 16


def test_a_rank_reads_only_its_own_items():
    dataset = plain.Squares(12)
    assert list(sn.source(dataset).batch(2).shard(1, 3)) == [[4, 9], [64, 81]]
    assert dataset.reads == [2, 3, 8, 9]


def test_the_rank_is_found_when_an_epoch_starts(monkeypatch):
    node = indexed(range(6)).shard().prefetch()
    assert list(node) == list(range(6))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (len(node), list(node)) == (2, [1, 4])
    monkeypatch.setenv("RANK", "3")
    with pytest.raises(ValueError, match="RANK='3'"):
        list(node)


def test_the_rank_comes_from_the_process_group_also_for_a_subprocess():
    output = run_script("""
        import torch.distributed as dist, spdl_nodes as sn
        from torch.testing._internal.distributed.fake_pg import FakeStore
        node = sn.source(range(8)).shard()
        dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=4)
        pair = sn.source(range(4)).shard(group=dist.new_group([1, 3]))
        print(list(node), list(node.prefetch(backend="process")), list(pair))
    """)
    assert output.strip() == "[3, 7] [3, 7] [1, 3]"


def test_empty_ranks_are_an_error():
    with pytest.raises(ValueError, match="3 items for 4 ranks"):
        list(indexed(range(3)).shard(0, 4, tail="drop"))


def test_an_unordered_stage_ties_the_state_to_its_rank():
    first, second = (
        indexed(range(12)).shard(r, 2).map(abs, workers=3, ordered=False) for r in (0, 1)
    )
    next(first)
    with pytest.raises(sn.StateMismatch, match="rank"):
        second.load_state_dict(first.state_dict())


@both_sources
@pytest.mark.parametrize("total", [2, 10, 12])
def test_a_mask_marks_the_padding_through_any_function(source, total):
    def build(rank):
        shard = source(range(total)).shuffle(buffer=4).shard(rank, 4, tail="mask")
        return shard.map(lambda x: {"x": x}).batch(2).fields().map(lambda b: b["x"]).prefetch()

    ranks = [check(build(rank))[0] for rank in range(4)]
    assert len({sum(len(batch) for batch, _ in rank) for rank in ranks}) == 1
    valid = [x for rank in ranks for batch, mask in rank for x in batch[mask].tolist()]
    assert sorted(valid) == list(range(total))


def test_a_mask_follows_skipped_samples_groups_and_subprocesses():
    node = indexed([1, 2, 3, 5, 4, 6, 7]).shard(1, 2, tail="mask")
    assert list(node) == [(2, True), (5, True), (6, True), (1, False)]
    kept = node.map(plain.fail_on_fives, on_error="skip").batch(4).collate()
    for graph in (kept.to_device("cpu"), kept.prefetch(backend="process")):
        ((batch, valid),) = graph
        assert (batch.tolist(), valid.tolist()) == ([2, 6, 1], [True, True, False])
    groups = [(batch, valid.tolist()) for batch, valid in node.batch(2, by=plain.is_odd).take(9)]
    assert groups == [([2, 6], [True, True]), ([5, 1], [True, False])]
    assert next(kept.to_device("meta"))[1].is_meta


def test_what_would_lose_a_mask_is_refused():
    node = indexed(range(5)).shard(1, 2, tail="mask")
    for lose in (node.shuffle, node.repeat, node.unbatch, node.cache, lambda: sn.zip(node, node)):
        with pytest.raises(TypeError, match="track of the padding"):
            lose()


@pytest.mark.parametrize(
    "node",
    [
        stream(range(3)).shard(0, 4, tail="drop"),
        indexed(range(40)).shard(0, 4).batch(16, drop_last=True),
        indexed(range(40)).shard(0, 4).filter(plain.is_odd),
    ],
)
def test_a_rank_with_nothing_to_train_on_is_an_error(node):
    with pytest.raises(ValueError, match="rank 0 of 4 has nothing"):
        next(node)


@pytest.mark.parametrize("tail", ["pad", "exact"])
def test_fewer_files_than_ranks_is_an_error_on_every_rank(tail):
    for rank in (0, 1):
        with pytest.raises(ValueError, match="1 for 2"):
            next(indexed(["abc"]).shard(rank, 2, tail=tail).interleave(list))
    assert list(indexed("a").shard(1, 2, tail="exact")) == []  # Evaluation may leave a rank empty.


def test_sharding_twice_is_an_error_however_it_comes_about():
    sampler = DistributedSampler(range(8), 2, 0)
    parts = [indexed("ab").shard(0, 2), indexed("cd").shard(0, 2)]
    loaders = [sampler, DataLoader(range(8), 2, sampler=sampler), sn.DataLoader(parts[0])]
    for node in (parts[0].batch(2), sn.merge(*parts), *map(sn.source, loaders)):
        with pytest.raises(ValueError, match="sharded already"):
            node.shard()
    with pytest.raises(ValueError, match=r"keep one \.shard"):
        list(parts[0].interleave(lambda _: parts[1]))


@pytest.mark.parametrize("combine", [sn.merge, sn.concat, sn.zip])
def test_an_unsharded_input_beside_a_sharded_one_is_an_error(combine):
    part, whole = indexed("abcd").shard(1, 2), indexed("xy")
    with pytest.raises(ValueError, match="every rank would read whole"):
        next(combine(part, whole))
    assert set("".join(map("".join, combine(part, whole.shard(0, 1))))) == set("bdxy")


@pytest.mark.parametrize(
    "node",
    [
        indexed(range(30)).sample(24, weights=range(30)),
        indexed(range(30)).sample(12, weights=range(30), replacement=False),
        indexed(range(30)).split([0.6, 0.4])[1].shuffle(),
        sn.merge(indexed(range(9)).shuffle(), indexed("abc").repeat(), weights=[2, 1]).take(12),
        sn.merge(stream(range(9)), indexed("abc"), weights=[2, 1]),
    ],
)
def test_ranks_divide_any_order_among_them_and_reshuffle_by_themselves(node):
    whole, ranks = check(node), [check(node.shard(rank, 3)) for rank in range(3)]
    assert whole[0] != whole[1]
    assert ranks == [[epoch[rank::3] for epoch in whole] for rank in range(3)]


def test_an_unsharded_graph_warns_once_under_torchrun(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    node = stream(range(100)).map(abs, workers=2)
    with pytest.warns(UserWarning, match=r"no \.shard\(\)") as caught:
        list(node), list(node), list(node.shard()), list(node.shard(0, 1))
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="init_process_group"):
        next(node.shard().sync_ranks())


def test_4096_ranks_cost_a_rank_what_2_do():
    def cost(world_size):
        dataset = plain.Squares(10**10)
        node = sn.source(dataset).shuffle().shard(world_size - 1, world_size).batch(8)
        state = {**node.state_dict(), "position": '{"index": 9000000000}'}
        tracemalloc.start()
        node.load_state_dict(state)
        next(node)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return len(dataset.reads), len(json.dumps(node.state_dict())), peak - bytes_a_thread()

    _, few, many = cost(2), cost(2), cost(4096)
    assert many[:2] == few[:2] and few[0] == 8
    assert many[2] < 1.1 * few[2] < 2 << 20
