"""Where a trainer's shard goes."""

import plain
import pytest
from graphs import indexed, stream

import spdl_nodes as sn
from spdl_nodes.nodes.auto_shard import has_equal_lengths, is_sharded, sharded

ITEMS = range(24)


#: Each takes `here`, to apply where the shard belongs; and whether the ranks stay in step.
GRAPHS = [
    (lambda here: here(indexed(ITEMS).shuffle()).random_map(plain.draw).batch(2).prefetch(), True),
    (lambda here: here(indexed(ITEMS).map(abs).shuffle().take(10)).batch(2), True),
    (lambda here: here(indexed(ITEMS).shuffle().repeat()).batch(2).map(sum).take(5), True),
    (lambda here: here(indexed(ITEMS)).filter(bool).batch(2).epoch_length(3), True),
    (lambda here: here(indexed(ITEMS).cache()).map(abs), True),
    (lambda here: here(stream(ITEMS)).map(abs).shuffle(buffer=4).batch(2), True),
    (lambda here: here(stream(ITEMS).take(7)).batch(2), True),
    (lambda here: here(sn.zip(stream(ITEMS), indexed(ITEMS).filter(bool))).batch(2), True),
    (lambda here: here(stream(ITEMS).group_by(plain.is_odd, size=2)), True),
    (lambda here: here(indexed(ITEMS).shuffle()).filter(plain.is_odd).batch(2), False),
    (lambda here: here(indexed(ITEMS)).batch(2, by=plain.is_odd), False),
    (lambda here: here(indexed(ITEMS), "exact").flat_map(plain.copies).batch(2), False),
    (lambda here: sn.merge(here(stream(ITEMS)), here(indexed("abcde")).map(str)), True),
]


@pytest.mark.parametrize(("build", "even"), GRAPHS)
def test_it_is_the_graph_that_one_would_write(build, even):
    whole = build(lambda node, tail=None: node)
    node = sharded(whole, rank=1, world_size=3)
    by_hand = build(lambda node, tail="pad": node.shard(1, 3, tail=tail))
    assert (repr(node), list(node)) == (repr(by_hand), list(by_hand))
    assert node.state_dict() == by_hand.state_dict()
    assert is_sharded(node) and not is_sharded(whole) and sharded(node) is node
    assert has_equal_lengths(node) == even and has_equal_lengths(node.sync_ranks())


@pytest.mark.parametrize("tail", ["exact", "mask"])
def test_evaluation_scores_each_sample_once(tail):
    val = indexed(range(23)).filter(plain.is_odd).map(abs).batch(2).collate()
    ranks = [list(sharded(val, tail, rank=rank, world_size=4)) for rank in range(4)]
    if tail == "mask":
        assert len(set(map(len, ranks))) == 1
        ranks = [[batch[valid] for batch, valid in rank] for rank in ranks]
    scored = sorted(x for rank in ranks for batch in rank for x in batch.tolist())
    assert scored == list(range(1, 23, 2))
