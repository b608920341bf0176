"""Our nodes in torchdata's, theirs in ours, and users' own."""

import threading

import plain
import pytest
import torchdata.nodes as tn
from graphs import both_sources, check, indexed, notes, pull, stream
from torch.utils.data import DistributedSampler

import spdl_nodes as sn


def ours():
    return indexed(range(10)).shuffle().map(plain.double, workers=2).prefetch()


@pytest.mark.parametrize("taken", [0, 4, 10])
@pytest.mark.parametrize("wrap", [lambda node: node, lambda node: tn.ParallelMapper(node, abs, 2)])
def test_ours_in_their_loader(taken, wrap):
    node = ours()
    expected = [list(node) for _ in range(3)]
    loader = tn.Loader(wrap(ours()))
    assert list(loader) == expected[0]
    items = pull(loader, taken + (taken == 0))
    resumed = tn.Loader(wrap(ours()))
    resumed.load_state_dict(loader.state_dict())
    if taken < 10:
        assert items + list(resumed) == expected[1]
    assert list(resumed) == expected[2]


def theirs():
    sampler = tn.SamplerWrapper(DistributedSampler(range(9), 1, 0))
    return tn.ParallelMapper(sampler, plain.double, num_workers=2)


def test_theirs_in_ours_with_their_own_epochs():
    loader = tn.Loader(theirs())
    expected = [list(map(str, loader)) for _ in range(2)]
    assert expected[0] != expected[1]
    assert check(lambda: sn.source(theirs()).map(str, workers=2).prefetch()) == expected


def test_their_node_serves_one_running_graph():
    base = sn.source(tn.IterableWrapper(range(3)))
    first, second = base.map(str), base.map(abs)
    next(first)
    with pytest.raises(RuntimeError, match="in use"):
        next(second)
    first.close()
    assert list(second) == [0, 1, 2]


class RunningSum(sn.Node):
    def reset(self, initial_state=None):
        self.total = initial_state["total"] if initial_state else self.epoch

    def next(self):
        self.total += next(self.input)
        return self.total

    def get_state(self):
        return {"total": self.total}


class InTorchdatasStyle(sn.Node):
    def __init__(self, source, start):
        super().__init__()
        self.source, self.start_at = source, start

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.source.reset(initial_state and initial_state["source"])
        self.total = initial_state["total"] if initial_state else self.start_at + self.epoch

    def next(self):
        self.total += next(self.source)
        return self.total

    def get_state(self):
        return {"source": self.source.state_dict(), "total": self.total}


class WithoutState(sn.Node):
    def reset(self, initial_state=None):
        self.total = self.epoch

    next = RunningSum.next


@both_sources
@pytest.mark.parametrize(
    "node_class", [RunningSum, lambda n: InTorchdatasStyle(n, 0), WithoutState]
)
def test_a_users_stateful_node(source, node_class):
    node = source(range(1, 5)).map(abs, workers=2).apply(node_class)
    assert check(node) == [[1, 3, 6, 10], [2, 4, 7, 11]]
    assert check(node.batch(3).prefetch())[1] == [[2, 4, 7], [11]]
    loader = tn.Loader(node)
    pull(loader, 2)
    node.reset(loader.state_dict()["root"])
    assert next(node) == 6


def test_a_users_node_may_have_several_inputs_and_restart_one():
    class Cycling(sn.Node):
        def next(self):
            long, short = self.inputs
            first = next(long)
            if (second := next(short, None)) is None:
                short.reset()
                second = next(short)
            return first, second

        def get_state(self):
            return {}

    items = check(Cycling(stream(range(24)), indexed("abcdef").shuffle()))[0]
    passes = {tuple(letter for _, letter in items[n : n + 6]) for n in range(0, 24, 6)}
    assert len(passes) == 4
    assert all(sorted(each) == list("abcdef") for each in passes)


def test_check_node_catches_a_node_that_forgets_its_state():
    class Forgetful(RunningSum):
        def get_state(self):
            return {"total": 0}

    with pytest.raises(AssertionError, match=r"resumed after \d of epoch 0"):
        check(indexed(range(1, 9)).apply(Forgetful))


@pytest.mark.parametrize("lost_at", range(1, 8))
def test_check_node_catches_a_state_that_is_wrong_at_one_place(lost_at):
    class Forgetful(RunningSum):
        def get_state(self):
            return {"total": 0 if self.total == lost_at else self.total}

    with pytest.raises(AssertionError, match="resumed after"):
        check(indexed([1] * 8).apply(Forgetful))


def test_check_node_catches_a_reused_item_and_a_wrong_len():
    shared = []
    with pytest.raises(AssertionError, match="changed after"):
        check(indexed(range(9)).map(lambda x: shared.append(x) or shared))

    class Boastful(RunningSum):
        def __len__(self):
            return len(self.input) + 1

    with pytest.raises(AssertionError, match=r"len\(\) is 3"):
        check(indexed([1, 2]).apply(Boastful))


def test_check_node_catches_a_thread_that_is_left_behind():
    release = threading.Event()

    class Leaky(RunningSum):
        def reset(self, initial_state=None):
            super().reset(initial_state)
            threading.Thread(target=release.wait, name="leaked").start()

    try:
        with pytest.raises(AssertionError, match="thread leaked"):
            check(indexed([1]).apply(Leaky))
    finally:
        release.set()


def test_an_error_in_a_users_node_names_it():
    with pytest.raises(TypeError) as caught:
        list(indexed([1, "a"]).apply(RunningSum))
    assert "apply(RunningSum)" in notes(caught)


class Passing(sn.Node):
    def next(self):
        return next(self.input)


LATE = [lambda n: n.apply(Passing), lambda n: n.repeat(1), lambda n: n.cache()]


@pytest.mark.parametrize("late", LATE)
def test_a_fork_that_opens_late_still_shares_the_run(late):
    first, second = sn.source(iter(range(8))).fork(2)
    assert list(sn.zip(first, late(second))) == [(x, x) for x in range(8)]
    first, second = indexed(range(9)).apply(Passing).fork(2)
    assert check(sn.zip(first.skip(2), late(second)))[1] == [(x + 2, x) for x in range(7)]


def test_their_node_refuses_to_be_read_at_two_places():
    first, second = sn.source(tn.IterableWrapper(range(8))).fork(2)
    with pytest.raises(RuntimeError, match="different places"):
        list(sn.zip(first.batch(1), second.take(2).repeat(4)))


@pytest.mark.parametrize(
    "then",
    [lambda n: n.apply(Passing), lambda n: n.shuffle(buffer=4), lambda n: n.batch(9).unbatch()],
)
def test_their_epochs_survive_any_resume(then):
    def build():
        return then(sn.source(tn.SamplerWrapper(DistributedSampler(range(8), 1, 0))))

    node = build()
    expected = [list(node) for _ in range(4)]
    for epoch in (0, 3):
        node = build()
        for _ in range(epoch):
            list(node)
        taken = pull(node, 2)
        node.close()
        for resumed in (build(), node):
            resumed.load_state_dict(node.state_dict())
            assert taken + list(resumed) == expected[epoch]
    for epoch in (1, 3, 0):
        node.set_epoch(epoch)
        assert list(node) == expected[epoch]


class TheirCounter(tn.BaseNode):
    def __init__(self, stop):
        super().__init__()
        self.stop = stop

    def reset(self, initial_state=None):
        super().reset(initial_state)
        self.numbers = iter(range(self.stop))

    def next(self):
        return next(self.numbers)


class OurCounter(sn.Node):
    def __init__(self, stop):
        super().__init__()
        self.stop = stop

    def reset(self, initial_state=None):
        self.numbers = iter(range(self.stop))

    def next(self):
        return next(self.numbers)


@pytest.mark.parametrize("node_class", [TheirCounter, OurCounter])
@pytest.mark.parametrize("stop", [3, 4, 5, 9])
def test_a_node_that_ends_while_it_is_replayed_warns(node_class, stop, caplog):
    node, again = sn.source(node_class(9)), sn.source(node_class(stop))
    pull(node, 5)
    again.load_state_dict(node.state_dict())
    again.set_epoch(0)
    assert list(again) == list(range(5, stop))
    warning = f"({node_class.__name__})' ended after {stop} items, but the state is at item 5"
    assert warning in caplog.text if stop < 5 else not caplog.text
