"""`worker_method="thread"`."""

import os
import threading

import loader_samples as samples
import pytest
import torch
import torch.utils.data as stock
from loader_samples import WORKERS, epoch_of, flat, global_states, seed_all
from torch.utils.data import get_worker_info

import spdl_nodes as sn

THREADS = WORKERS["threads"]


class Reseeding(samples.Sized):
    """It gives an image and its mask the same draws, as segmentation datasets do."""

    def __getitem__(self, index):
        seed = int(torch.randint(1000, ())) + torch.initial_seed() % 7
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            image = torch.rand(2)
        torch.manual_seed(seed)
        return image, torch.rand(2), torch.nn.functional.dropout(torch.ones(8))


@pytest.mark.parametrize("dataset", [samples.TorchNoise(), samples.Stream(), Reseeding()])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("init", [None, samples.reseed])
def test_torchs_draws_are_those_of_torchs_processes(dataset, persistent, init):
    def run(kind, **options):
        seed_all(3)
        options.update(num_workers=2, persistent_workers=persistent, worker_init_fn=init)
        loader = kind(dataset, 3, shuffle=hasattr(dataset, "__len__"), **options)
        return epoch_of(loader), epoch_of(loader), global_states()

    assert run(sn.DataLoader, worker_method="thread") == run(stock.DataLoader)


def test_each_thread_has_its_own_worker_info_and_one_torch_thread():
    class Who(samples.Sized):
        lock = threading.Lock()

        def __getitem__(self, index):
            info = get_worker_info()
            assert info.dataset is self is dataset and info.seed == torch.initial_seed()
            return info.id, info.num_workers, os.getpid(), torch.get_num_threads()

    dataset, threads = Who(4), torch.get_num_threads()
    for number, batch in enumerate(sn.DataLoader(dataset, None, **THREADS)):
        assert batch == [number % 2, 2, os.getpid(), 1]
        assert get_worker_info() is None and torch.get_num_threads() == threads


def test_a_worker_init_fn_leaves_later_threads_their_thread_count():
    threads, later = torch.get_num_threads(), []
    list(sn.DataLoader(range(2), worker_init_fn=lambda _: torch.set_num_threads(7), **THREADS))
    thread = threading.Thread(target=lambda: later.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later == [threads] == [torch.get_num_threads()]


def test_a_worker_init_fn_can_split_its_own_dataset():
    closed = []

    class Span(stock.IterableDataset):
        start, step = 0, 1

        def __iter__(self):
            return iter(range(self.start, 8, self.step))

        def __del__(self):
            closed.append(self)

    def split(worker_id):
        (span,) = get_worker_info().dataset.datasets
        span.start, span.step = worker_id, 2

    dataset = stock.ChainDataset([Span()])
    assert flat(sn.DataLoader(dataset, worker_init_fn=split, **THREADS)) == list(range(8))
    assert dataset.datasets[0].step == 1 and not closed


def test_batches_are_not_copied():
    rows = [torch.rand(3) for _ in range(4)]
    arrived = list(sn.DataLoader(rows, None, **THREADS))
    assert all(row is twin for row, twin in zip(rows, arrived, strict=True))
    assert not any(batch.is_shared() for batch in sn.DataLoader(rows, 2, **THREADS))


def test_a_stuck_thread_is_abandoned_with_a_warning():
    entered, gate = threading.Event(), threading.Event()

    def collate(samples):
        entered.set()
        gate.wait(60)

    loader = sn.DataLoader(range(1), collate_fn=collate, **THREADS)
    batches = iter(loader)
    assert entered.wait(60)
    with pytest.warns(RuntimeWarning, match="abandoned DataLoader worker 0"):
        loader.close(timeout=0.1)
    gate.set()
    with pytest.raises(RuntimeError, match="stopped"):
        next(batches)


class Nested(stock.IterableDataset):
    def __init__(self):
        self.state, self.rng = {"place": [0]}, torch.Generator().manual_seed(0)

    def __iter__(self):
        place, info = self.state["place"], get_worker_info()
        while place[0] < 6:
            place[0] += 1
            yield info.id, place[0], torch.rand((), generator=self.rng)


class Building(samples.Sized):
    def __getitem__(self, index):
        halves = stock.random_split(range(8), [4, 4])
        filled = torch.nn.init.normal_(torch.empty(2)), torch.nn.init.uniform_(torch.empty(2))
        return halves[0].indices, filled, torch.nn.Linear(2, 2).weight.detach()


@pytest.mark.parametrize("dataset", [Nested(), Building(4)])
def test_places_in_containers_and_indirect_draws_are_as_in_processes(dataset):
    def run(kind, **options):
        seed_all(3)
        loader = kind(dataset, 2, num_workers=2, **options)
        return epoch_of(loader), epoch_of(loader), global_states()

    assert run(sn.DataLoader, worker_method="thread") == run(stock.DataLoader)
