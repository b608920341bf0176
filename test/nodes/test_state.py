"""Epochs, state and resuming."""

import copy
import io
import itertools
import json
import pickle
import tracemalloc

import plain
import pytest
import torch
from graphs import BACKENDS, both_sources, bytes_a_thread, indexed, our_threads, pull, stream

import spdl_nodes as sn


def shuffled():
    return sn.source(range(12)).shuffle(seed=1).map(plain.double, workers=2).prefetch()


def epochs(count):
    node = shuffled()
    return [list(node) for _ in range(count)]


def test_each_loop_is_a_new_epoch_and_set_epoch_goes_to_any():
    expected = epochs(4)
    assert len(set(map(tuple, expected))) == 4
    node = shuffled()
    for number in (3, 1, 1, 2):
        node.set_epoch(number)
        assert (list(node), node.epoch) == (expected[number], number)
    assert list(node) == expected[3]


def test_an_iterator_takes_effect_at_its_first_next():
    node = shuffled()
    iter(node), node.reset(), node.state_dict(), len(node)
    early = iter(node)
    node.set_epoch(2)
    assert list(early) == epochs(3)[2]


def test_breaking_off_moves_to_the_next_epoch_and_ends_the_old_iterator():
    node = shuffled()
    old = iter(node)
    next(old)
    new = iter(node)
    assert next(old) == epochs(1)[0][1]
    assert list(new) == epochs(2)[1]
    with pytest.raises(RuntimeError, match="newer loop"):
        next(old)
    assert list(new) == []


def test_next_stays_at_the_end_until_reset():
    node = indexed([1])
    assert [next(node, "end") for _ in range(3)] == [1, "end", "end"]
    node.reset()
    assert (next(node), node.epoch) == (1, 1)


def test_building_starts_no_work():
    dataset, before = plain.Squares(9), our_threads()
    node = sn.source(dataset).shuffle().map(str, workers=2).batch(2).prefetch()
    len(node), iter(node), repr(node), node.load_state_dict(node.state_dict()), node.set_epoch(1)
    assert not dataset.reads
    assert set(our_threads()) <= set(before)


def test_one_base_starts_two_graphs():
    base = shuffled()
    first, second = base.map(abs), base.batch(1)
    assert [(a, b) for a, (b,) in zip(first, second, strict=True)] == [(x, x) for x in list(base)]


@pytest.mark.parametrize("exhausted", [False, True])
def test_a_state_with_nothing_left_rolls_over_unless_its_epoch_is_named(exhausted):
    node = shuffled()
    list(node) if exhausted else pull(node, 12)
    rolling, named = shuffled(), shuffled()
    for each in (rolling, named):
        each.load_state_dict(node.state_dict())
    named.set_epoch(0)
    assert list(named) == []
    assert list(rolling) == list(named) == epochs(2)[1]


def test_set_epoch_keeps_a_loaded_state_only_in_that_epoch():
    node = shuffled()
    node.set_epoch(1)
    pull(node, 5)
    state = node.state_dict()
    for number, expected in ((1, epochs(2)[1][5:]), (2, epochs(3)[2])):
        early = iter(node)
        node.load_state_dict(state)
        assert node.state_dict() == state
        node.set_epoch(number)
        assert list(early) == expected


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("prefetch", ["thread", "process"])
def test_resuming_again_and_again_equals_one_run(backend, prefetch):
    def build():
        mixed = stream(range(20)).shuffle(buffer=6).map(plain.double, workers=2, backend=backend)
        return mixed.batch(3).prefetch(backend=prefetch)

    with build() as node:
        expected = [batch for _ in range(3) for batch in node]
        got, state = [], build().state_dict()
        for count in (2, 3, 2, 7, 1, 6):
            node.load_state_dict(json.loads(json.dumps(state)))
            got += pull(node, count)
            state = node.state_dict()
    assert got == expected


def test_a_shuffle_buffer_loses_nothing_and_is_not_saved():
    node, again = (stream(range(1000, 1200)).shuffle(buffer=50) for _ in range(2))
    first, state = pull(node, 20), node.state_dict()
    early = iter(again)  # Trainers make an iterator before they load.
    again.load_state_dict(state)
    assert sorted(first + list(early)) == list(range(1000, 1200))
    assert len(state["position"]) < 100


def test_state_is_small_plain_data():
    node = stream(range(5000)).map(lambda x: "x" * 1000).shuffle(buffer=1000).batch(7).prefetch()
    pull(node, 200)
    file = io.BytesIO()
    torch.save(node.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True) == node.state_dict()
    assert len(json.dumps(node.state_dict())) < 400


@pytest.mark.filterwarnings("ignore:.*single process")
def test_a_state_survives_torchs_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp

    node, resumed = shuffled(), shuffled()
    node.set_epoch(1)
    pull(node, 5)
    dcp.save({"data": node}, checkpoint_id=tmp_path)
    dcp.load({"data": resumed}, checkpoint_id=tmp_path)
    assert list(resumed) == epochs(2)[1][5:]


def test_resume_seeks():
    node = sn.source(plain.Squares(10_000)).shuffle().batch(10)
    pull(node, 900)
    dataset = plain.Squares(10_000)
    resumed = sn.source(dataset).shuffle().batch(10)
    resumed.load_state_dict(node.state_dict())
    assert next(resumed) == next(node)
    assert len(dataset.reads) == 10


def test_a_billion_items_shuffle_and_resume_in_flat_memory():
    node = sn.source(range(10**9)).shuffle().batch(64)
    tracemalloc.start()
    first = next(node)
    node.load_state_dict({**node.state_dict(), "position": json.dumps({"index": 9 * 10**8})})
    later = next(node)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert later == pull(sn.source(range(10**9)).shuffle().skip(9 * 10**8), 64)
    assert len({*first, *later}) == 128
    assert peak - bytes_a_thread() < 4 << 20


def test_speed_settings_and_batch_size_may_change():
    node = indexed(range(20)).shuffle().map(abs).batch(4)
    done = pull(node, 2)
    other = indexed(range(20)).prefetch().shuffle().map(lambda x: x, workers=3).batch(5).prefetch()
    other.load_state_dict(node.state_dict())
    assert sum(done + list(other), []) == list(indexed(range(20)).shuffle())  # noqa: RUF017


@pytest.mark.parametrize(
    ("other", "text"),
    [
        (
            indexed(range(10)).shuffle(seed=2).batch(2),
            r"shuffle\(seed=0\) where .* shuffle\(seed=2\)",
        ),
        (indexed(range(11)).shuffle().batch(2), "length=10.*length=11"),
        (indexed(range(10)).shuffle(), r"batch\(\) where this one has nothing"),
    ],
)
def test_a_state_from_another_graph_says_what_differs(other, text):
    with pytest.raises(sn.StateMismatch, match=text):
        other.load_state_dict(indexed(range(10)).shuffle().batch(2).state_dict())


def test_batch_size_is_fixed_where_batches_are_replayed():
    node = indexed(range(20)).batch(4).shuffle(buffer=3)
    with pytest.raises(sn.StateMismatch, match="batch_sizes"):
        indexed(range(20)).batch(2).shuffle(buffer=3).load_state_dict(node.state_dict())


def test_what_is_not_a_state_is_refused():
    node = shuffled()
    for state, text in ((None, "expected"), ({}, "expected"), ({"version": 1}, "lacks")):
        with pytest.raises(sn.StateMismatch, match=text):
            node.load_state_dict(state)
    with pytest.raises(sn.StateMismatch, match="upgrade"):
        node.load_state_dict({**node.state_dict(), "version": 99})


@both_sources
def test_a_graph_pickles_with_its_place_and_copies_without(source):
    node = (shuffled() if source is indexed else sn.source({1: 0, 2: 0, 3: 0})).batch(1)
    first = next(node)
    assert next(copy.copy(node)) == first
    assert list(pickle.loads(pickle.dumps(node))) == list(iter(node.next, None))


def test_an_iterator_serves_one_epoch_of_one_graph():
    numbers = iter(range(3))
    first, second = sn.source(numbers), sn.source(numbers)
    assert list(first) == [0, 1, 2]
    for again in (first, second):
        with pytest.raises(RuntimeError, match="generator function instead"):
            list(again)


def test_a_stream_that_has_shrunk_is_noticed():
    node = stream(range(9))
    pull(node, 5)
    shorter = stream(range(3))
    shorter.load_state_dict(node.state_dict())
    with pytest.raises(sn.StateMismatch, match="ended before item 5"):
        list(shorter)


def test_ctrl_c_loses_nothing():
    calls = itertools.count()

    def interrupted(x):
        if next(calls) == 7:
            raise KeyboardInterrupt
        return x

    node, items = indexed(range(20)).map(interrupted), []
    with pytest.raises(KeyboardInterrupt):
        items.extend(node)
    items.extend(iter(node.next, None))
    assert items == list(range(20))
