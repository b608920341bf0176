"""Processes, sub-interpreters and executors."""

import multiprocessing
import os
import pickle
import threading
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import plain
import psutil
import pytest
import torch
from graphs import BACKENDS, check, eventually, indexed, needs_interpreters, notes, run_script

import spdl_nodes as sn
from spdl_nodes.engine import shared_memory

PROCESS = {"workers": 1, "backend": "process"}


def test_tensors_and_arrays_arrive_as_they_were_sent():
    big = torch.arange(2 * 3 * 100 * 100.0).view(2, 3, 100, 100)
    tensors = [
        big, big.to(memory_format=torch.channels_last), big[1, :, ::2], big.bfloat16(), big > 9,
        torch.tensor(3), torch.empty(0, 4), torch.ones(3).expand(2, 3), torch.tensor([1j]).conj(),
        torch.ones(2, requires_grad=True), torch.eye(3).to_sparse(),
    ]  # fmt: skip
    arrays = [
        big.numpy(),
        big.numpy().T,
        big.numpy()[:, 1, ::3],
        np.array(2),
        np.array([None, "a"]),
    ]
    with indexed([*tensors, *arrays]).map(lambda x: x, **PROCESS) as node:
        got = list(node)
    torch.testing.assert_close(got[: len(tensors)], tensors, rtol=0, atol=0)
    np.testing.assert_equal(got[len(tensors) :], arrays)
    assert got[1].is_contiguous(memory_format=torch.channels_last)
    assert got[9].requires_grad
    got[0] += 1
    got[len(tensors)] += 1


def mappings():
    maps = psutil.Process().memory_maps(grouped=False)
    return sum("memfd:spdl_nodes" in each.path for each in maps)


def test_memory_is_reused_but_never_under_a_kept_view():
    before, kept = mappings(), []
    with indexed(range(300)).map(lambda x: np.full(1 << 19, x), **PROCESS) as node:
        for x, array in enumerate(node):
            if x % 100 == 0:
                kept.append(torch.from_numpy(array)[5:])
        assert 3 < mappings() - before < 100
    assert [view.unique().tolist() for view in kept] == [[0], [100], [200]]
    del kept, array
    eventually(lambda: mappings() <= before)


@pytest.mark.parametrize(
    "stage",
    [
        "map(make, workers=2)",
        "map(make, workers=2, backend='process')",
        "map(make).prefetch(backend='process')",
    ],
)
def test_2000_kept_batches_need_no_descriptors(stage):
    output = run_script(f"""
        import resource, torch, spdl_nodes as sn
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        make = lambda x: (torch.full((20_000,), x, dtype=torch.int32), torch.tensor(x))
        kept = list(sn.source(range(2000)).{stage})
        print(sum(bool((big == x).all()) and small == x for x, (big, small) in enumerate(kept)))
    """)
    assert output == "tensor(2000)\n"


def test_without_shared_memory_everything_goes_through_the_socket():
    output = run_script("""
        import resource, signal, numpy as np, spdl_nodes as sn
        from spdl_nodes.engine import shared_memory
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            shared_memory.reserve(2 << 20)
        except OSError:
            print("refused")
        rows = sn.source(np.arange(4)[:, None].repeat(10**6, axis=1))
        print([int(a[-1]) for a in rows.map(lambda a: a.repeat(5), workers=2, backend="process")])
    """)
    assert output == "refused\n[0, 1, 2, 3]\n"


def test_shared_memory_has_no_name():
    descriptor = shared_memory.reserve(4096)
    assert os.fstat(descriptor).st_nlink == 0
    os.close(descriptor)


def test_a_dataset_is_sent_once_and_its_arrays_are_shared_but_private():
    class Counted:
        pickled = 0

        def __init__(self):
            self.table = np.arange(10**6)

        def __getstate__(self):
            type(self).pickled += 1
            return vars(self)

        def __call__(self, x):
            self.table[0] += 1
            return int(self.table[x + 1])

    function = Counted()
    with indexed(range(200)).map(function, workers=2, backend="process") as node:
        assert list(node) == list(node) == list(range(1, 201))
    assert (Counted.pickled, function.table[0]) == (1, 0)


def test_a_script_needs_no_main_guard_and_keeps_its_classes():
    output = run_script("""
        import dataclasses, spdl_nodes as sn
        print("once")
        scale = 2
        @dataclasses.dataclass
        class Box:
            value: int
            def scaled(self):
                return self.value * scale
        class Mine(Exception):
            pass
        def fail(box):
            raise Mine(box)
        node = sn.source([1]).map(lambda x: Box(x + scale), workers=1, backend="process")
        (box,) = node
        scale = 10
        print(type(box) is Box, box.scaled())
        try:
            list(node.map(fail).prefetch(backend="process"))
        except Mine as error:
            print(error.args[0].scaled())
    """)
    assert output == "once\nTrue 30\n110\n"


def test_workers_outlive_epochs_are_not_forks_and_import_no_torch(monkeypatch):
    monkeypatch.setattr(plain, "marker", 1, raising=False)

    def inspect(_):
        import sys

        return os.getpid(), hasattr(plain, "marker"), "torch" in sys.modules

    with sn.source(plain.Squares(4)).batch(2).map(inspect, **PROCESS) as node:
        ((pid, forked, has_torch),) = {*node, *node}
    assert (pid != os.getpid(), forked, has_torch) == (True, False, False)


def test_adjacent_process_stages_fuse_and_still_name_the_right_stage():
    node = indexed(range(4)).map(plain.pid, **PROCESS).map(lambda x: x == os.getpid(), **PROCESS)
    assert all(node)
    with pytest.raises(ValueError, match="bad item") as caught:
        list(indexed([5]).map(plain.fail_on_fives, **PROCESS).map(str, on_error="skip", **PROCESS))
    assert "map(fail_on_fives)" in notes(caught)


def test_what_cannot_be_pickled_is_explained():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle") as caught:
        list(indexed([1]).map(lambda x: lock.locked(), **PROCESS))
    assert "backend='thread'" in notes(caught)
    with pytest.raises(TypeError, match="pickle") as caught:
        list(indexed(range(999)).map(lambda x: threading.Lock() if x == 777 else x, **PROCESS))
    assert "position 777" in notes(caught)


def test_a_prefetch_process_runs_the_whole_graph_across_epochs():
    def build(backend):
        node = indexed(range(9)).shuffle().map(lambda x: (x, os.getpid()), workers=2)
        return node.prefetch(backend=backend).shard(1, 2)

    with build("process") as remote, build("thread") as local:
        got, expected = ([pair for _ in range(3) for pair in node] for node in (remote, local))
    assert [x for x, _ in got] == [x for x, _ in expected]
    (pid,) = {pid for _, pid in got}
    assert pid != os.getpid()
    with pytest.raises(ValueError, match="put it after"):
        indexed([1]).to_device("cpu").prefetch(backend="process")


@pytest.mark.parametrize(
    "make",
    [
        lambda: ThreadPoolExecutor(2),
        lambda: ProcessPoolExecutor(2, multiprocessing.get_context("spawn")),
        lambda: sn.PriorityExecutor(2),
        lambda: sn.PriorityExecutor(2, "process"),
        pytest.param(lambda: sn.PriorityExecutor(2, "interpreter"), marks=needs_interpreters),
    ],
)
def test_any_executor_gives_the_same_items_and_stays_open(make):
    node = sn.source(plain.Squares(12)).shuffle().map(lambda x: x + 1).flat_map(plain.copies)
    with make() as executor:
        assert check(node.map(plain.fail_on_fives, on_error="skip"), [executor])[0]
        with pytest.raises(plain.Detailed):
            list(indexed([5]).map(plain.raise_detailed, backend=executor))
        assert executor.submit(pow, 2, 5).result() == 32
    with pytest.raises(RuntimeError, match=r"shut ?down"):
        list(indexed([1]).map(abs, backend=executor))


def test_a_priority_executor_serves_later_stages_first():
    order, release = [], threading.Event()
    with sn.PriorityExecutor(1) as pool:
        eventually(pool.submit(release.wait, 30).running)
        early = indexed(["early"]).map(order.append, backend=pool)
        late = indexed(["late"]).map(str).map(order.append, backend=pool)
        graphs = []
        for node in (early, late):
            graphs.append(node.prefetch(across_epochs=False).start())
            eventually(lambda: len(pool._pending) == len(graphs) + 1)
        release.set()
        assert list(map(list, graphs)) == [[None], [None]]
    assert order == ["late", "early"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_graph_with_a_priority_executor_pickles(backend):
    with sn.PriorityExecutor(2, backend) as pool:
        node = indexed([1, -2]).map(abs, backend=pool).map(plain.double, backend=pool)
    assert list(pickle.loads(pickle.dumps(node))) == [2, 4]


@needs_interpreters
def test_sub_interpreters_have_modules_of_their_own(monkeypatch):
    monkeypatch.setattr(plain, "marker", 1, raising=False)
    node = indexed(range(9)).map(lambda x: (x, plain.pid(0), hasattr(plain, "marker")))
    with node.map(lambda x: hasattr(plain, "marker"), workers=2, backend="interpreter") as apart:
        assert not any(apart)
    assert check(indexed(range(9)).filter(plain.is_odd).flat_map(plain.copies), ["interpreter"])[0]


def test_shutting_an_executor_down_under_a_graph_is_an_error_not_a_hang():
    executor, release = ThreadPoolExecutor(1), threading.Event()
    node = indexed(range(50)).map(lambda x: x and release.wait(30), workers=4, backend=executor)
    next(node)
    executor.shutdown(wait=False, cancel_futures=True)
    release.set()
    with pytest.raises(RuntimeError, match=r"shut ?down"):
        list(iter(node.next, None))


def test_a_large_function_is_sent_only_to_an_executors_worker_that_lacks_it():
    class Pickling(Executor):
        def submit(self, call):
            sizes.append(len(data := pickle.dumps(call)))
            (future := Future()).set_result(pickle.loads(data)())
            return future

    sizes, table = [], list(range(100_000))
    with indexed(range(9)).map(table.__getitem__, backend=Pickling(), workers=1) as node:
        assert list(node) == list(range(9))
    assert len(sizes) > 2 and sum(size > 100_000 for size in sizes) == 1
