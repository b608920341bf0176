"""Datasets and samplers as users write them, and a comparison of batches."""

import os
import random
import time
from collections import namedtuple
from collections.abc import Mapping

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, Sampler, get_worker_info

Pair = namedtuple("Pair", "index noise")

WORKERS = {
    "inline": {},
    "processes": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "threads": {"num_workers": 2, "worker_method": "thread"},
}


def seed_all(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def global_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def canonical(value):
    """Equal only for the same types, shapes and bits."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, value.is_contiguous(), value.tolist()
    if isinstance(value, np.ndarray):
        return np.ndarray, value.dtype, value.shape, value.tolist()
    if isinstance(value, Mapping):
        return type(value), [(key, canonical(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [canonical(each) for each in value]
    return type(value), value


def epoch_of(loader):
    return [canonical(batch) for batch in loader]


def flat(batches):
    return [int(each) for batch in batches for each in batch]


class Sized(Dataset):
    def __init__(self, length=11):
        self.length = length

    def __len__(self):
        return self.length


class TorchNoise(Sized):
    def __getitem__(self, index):
        noise = torch.rand(2) + torch.randn_like(torch.empty(2)) + torch.empty(2).uniform_()
        return Pair(index, noise)


class AllNoise(Sized):
    def __getitem__(self, index):
        info = get_worker_info()
        return {
            "index": index,
            "name": f"sample {index}",
            "torch": torch.rand(2, 3).T,
            "numpy": np.random.standard_normal(1).astype(np.float32),
            "random": (random.random(), random.gauss(0, 1)),
            "worker": (info.id, info.num_workers, info.seed) if info else (),
        }


class Batched(Sized):
    def __getitems__(self, indices):
        return [(index, len(indices), np.random.rand()) for index in indices]

    def __getitem__(self, index):
        return index, 0, np.random.rand()


class Hdf5(Sized):
    """It opens its file once, in whichever process reads first, and the handle does not pickle."""

    def __init__(self, path):
        super().__init__()
        self.path, self.file = path, None

    def __getitem__(self, index):
        import h5py

        if self.file is None:
            self.file = h5py.File(self.path, "r")
        return self.file["rows"][index] * np.float32(np.random.rand())


class Failing(Sized):
    def __init__(self, length, bad, error=ValueError):
        super().__init__(length)
        self.bad, self.error = set(bad), error

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error("a bad sample")
        return index


class Logged(Sized):
    """It writes each index that it reads to a file."""

    def __init__(self, length, path):
        super().__init__(length)
        self.path = path
        path.write_text("")

    def __getitem__(self, index):
        with open(self.path, "a") as file:
            print(index, file=file)
        return index

    def read(self):
        return sorted(map(int, self.path.read_text().split()))


class Pids(Sized):
    def __getitem__(self, index):
        return os.getpid()


class Sleeping(Sized):
    def __init__(self, length, slow, seconds):
        super().__init__(length)
        self.slow, self.seconds = slow, seconds

    def __getitem__(self, index):
        time.sleep(self.seconds * (index == self.slow))
        return index


def own_part(length):
    """Uneven: worker 0 gets about half as much as the others."""
    info = get_worker_info()
    if info is None:
        return list(range(length))
    return list(range(length))[info.id :: info.num_workers][:: 1 if info.id else 2]


class Stream(IterableDataset):
    def __init__(self, length=17):
        self.length = length

    def __iter__(self):
        part = own_part(self.length)
        for place in torch.randperm(len(part)).tolist():
            yield Pair(part[place], torch.rand(1))


class RewindingStream(IterableDataset):
    """It keeps its place in itself, and rewinds when it reaches its end."""

    def __init__(self):
        self.place = self.passes = 0

    def __iter__(self):
        part = own_part(17)
        while self.place < len(part):
            self.place += 1
            yield Pair(part[self.place - 1] + 100 * self.passes, torch.rand(1))
        self.place, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"place": self.place, "passes": self.passes}

    def load_state_dict(self, state):
        self.place, self.passes = state["place"], state["passes"]


class RestartingStream(IterableDataset):
    """Each pass starts from 0, unless a state was loaded just before it."""

    place, loaded = 0, None

    def __iter__(self):
        self.place, self.loaded = self.loaded or 0, None
        for value in own_part(17)[self.place :]:
            self.place += 1
            yield value

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.loaded = state["place"]


class Cursor:
    def __init__(self, values):
        self.values, self.place = values, [0]

    def __iter__(self):
        return self

    def __next__(self):
        if self.place[0] == len(self.values):
            raise StopIteration
        self.place[0] += 1
        return self.values[self.place[0] - 1]

    def state_dict(self):
        return {"place": self.place}  # Not a copy, so later steps change it.

    def load_state_dict(self, state):
        self.place = state["place"]


class StreamWithCursor(IterableDataset):
    def __iter__(self):
        return Cursor(own_part(17))


class SamplerWithCursor(Sampler):
    def __iter__(self):
        return Cursor([7, 3, 9, 1, 0, 4, 8, 2, 10, 5, 6])

    def __len__(self):
        return 11


class Counting(Sized):
    """A map-style dataset with a state of its own."""

    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return index, self.calls

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class EagerBatches:
    """A batch sampler that draws from the global generators in `iter`, not in `next`."""

    def __iter__(self):
        order = np.random.permutation(11).tolist()
        cut = random.randrange(1, 4) + int(torch.randint(2, ()))
        return iter([order[:cut], order[cut:6], order[6:7], order[7:]])

    def __len__(self):
        return 4


def reseed(worker_id):
    seed_all(torch.initial_seed() % 1000 + 7 * worker_id)


def noisy_collate(samples):
    return samples, torch.rand(1)
