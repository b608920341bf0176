"""Batches are the user's, and workers end with their owner."""

import errno
import gc
import os
import signal
import threading

import loader_samples as samples
import psutil
import pytest
import torch
from graphs import eventually, our_threads, running, start_script
from loader_samples import WORKERS, flat
from torch.utils.data import default_collate

import spdl_nodes as sn
from spdl_nodes.engine import shared_memory


class Filled(samples.Sized):
    def __getitem__(self, index):
        return torch.full((20_000,), float(index)), torch.tensor(index)


def assert_filled(batches):
    for number, (large, small) in enumerate(batches):
        assert large.min() == large.max() == small == number


@pytest.mark.parametrize("workers", ["persistent", "threads"])
def test_kept_batches_never_change_and_hold_no_descriptor(workers):
    loader = sn.DataLoader(Filled(1200), **{**WORKERS[workers], "num_workers": 1})
    next(iter(loader))
    before = psutil.Process().num_fds()
    kept = list(loader)
    for _ in loader:
        pass
    assert psutil.Process().num_fds() <= before
    loader.close()
    assert_filled(kept)


def test_batches_are_built_in_shared_memory_that_is_reused():
    def address(samples):
        batch = default_collate(samples)
        return batch, batch[0].data_ptr()

    made = {at for _, at in sn.DataLoader(Filled(50), collate_fn=address, num_workers=1)}
    assert len(made) <= 5


def test_a_batch_that_its_worker_keeps_is_not_shared():
    kept = []

    def collate(samples):
        for earlier in kept:
            earlier[0].fill_(-1)
        kept.append(default_collate(samples))
        return kept[-1]

    assert_filled(list(sn.DataLoader(Filled(6), collate_fn=collate, num_workers=1)))


def test_a_batch_that_another_loaders_workers_inherit_does_not_change():
    batches = iter(sn.DataLoader(Filled(30), num_workers=1))
    holder = [next(batches)[0]] * 9
    inherited = iter(sn.DataLoader(holder, num_workers=1, prefetch_factor=1))
    holder[:] = [None] * 9
    for _ in batches:
        pass
    assert [batch.max() for batch in inherited] == [0] * 9


def test_without_shared_memory_even_huge_requests_and_batches_get_through(monkeypatch):
    def full(size):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(shared_memory, "reserve", full)
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", full)
    assert_filled(list(sn.DataLoader(Filled(6), num_workers=2)))
    loader = sn.DataLoader(range(1_200_000), 300_000, num_workers=1)
    assert torch.equal(torch.cat(list(loader)), torch.arange(1_200_000))


@pytest.mark.parametrize("workers", ["processes", "persistent", "threads"])
@pytest.mark.parametrize("dataset", [range(99), samples.Failing(99, {0})], ids=["break", "error"])
def test_dropping_a_loop_ends_its_workers_without_the_collector(dataset, workers):
    def resources():
        return set(our_threads()), set(psutil.Process().children()), psutil.Process().num_fds()

    gc.collect()
    before = resources()
    gc.disable()
    try:
        loader = sn.DataLoader(dataset, **WORKERS[workers])
        try:
            next(iter(loader))
        except ValueError:
            assert dataset.bad
        del loader
        assert all(now <= then for now, then in zip(resources(), before, strict=True))
    finally:
        gc.enable()


def test_persistent_workers_last_until_closed_whichever_thread_started_them():
    loader, pids = sn.DataLoader(samples.Pids(), **WORKERS["persistent"]), set()
    thread = threading.Thread(target=lambda: pids.update(flat(loader)))
    thread.start()
    thread.join()
    assert len(pids) == 2 and set(flat(loader)) == pids
    loader.close()
    assert not any(map(running, pids)) and not set(flat(loader)) & pids


def test_close_ends_a_stuck_worker():
    loader = sn.DataLoader(samples.Sleeping(4, 1, 600), num_workers=1)
    batches = iter(loader)
    next(batches)
    loader.close(timeout=0.1)
    assert not batches._workers[0].is_alive()


TRAINER = """
    import ctypes, os, time
    import spdl_nodes as sn

    class Stuck:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            if index >= 2:
                ctypes.PyDLL(None).sleep(600)  # With the GIL.
            return os.getpid()

    import signal
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    loaders = [sn.DataLoader(Stuck(), None, num_workers=2) for _ in range(2)]
    loops = [iter(loader) for loader in loaders]
    try:
        print(*(next(batches) for batches in loops for _ in range(2)))
        {then}
    except KeyboardInterrupt:
        print('"taken": 2' in loaders[0].state_dict()["progress"])
"""


@pytest.mark.parametrize("end", ["exit", "kill", "interrupt"])
def test_stuck_workers_end_with_the_trainer(end):
    code = TRAINER.format(then="pass" if end == "exit" else "next(loops[0])")
    with start_script(code) as trainer:
        try:
            pids = [int(pid) for pid in trainer.stdout.readline().split()]
            assert len(set(pids)) == 4
            if end == "kill":
                trainer.kill()
            elif end == "interrupt":
                os.killpg(trainer.pid, signal.SIGINT)
            eventually(lambda: not any(map(running, pids)))
            output, errors = trainer.communicate(timeout=30)
        finally:
            trainer.kill()
    assert output.split() == ["True"] * (end == "interrupt") and "Traceback" not in errors
