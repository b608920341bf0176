"""Sharding, and resuming on other ranks."""

import plain
import pytest
from graphs import both_sources, check, indexed, pull, run_script, stream
from torch.utils.data import DistributedSampler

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


def training(rank, world_size, tail="exact"):
    shard = indexed(range(50)).shuffle().shard(rank, world_size, tail=tail)
    augmented = shard.map(plain.fail_on_fives, on_error="replace").random_map(plain.draw, workers=2)
    return augmented.batch(12 // world_size).prefetch()


def global_batches(nodes, count=None):
    ranks = [list(node) if count is None else pull(node, count) for node in nodes]
    steps = range(max(map(len, ranks)))
    return [sorted(x for rank in ranks for batch in rank[s : s + 1] for x in batch) for s in steps]


def test_any_world_size_goes_on_with_the_same_global_batches():
    got, state = [], None
    for world_size, count in ((4, 1), (3, 3), (6, None)):
        nodes = [training(rank, world_size) for rank in range(world_size)]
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
