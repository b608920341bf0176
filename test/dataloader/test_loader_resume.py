"""A resumed loader goes on as the uninterrupted one does."""

import io
import json
import random
from itertools import islice
from pathlib import Path

import loader_samples as samples
import numpy as np
import pytest
import torch
from loader_samples import WORKERS, canonical, epoch_of, flat, global_states, seed_all
from torch.utils.data import DistributedSampler, RandomSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader import sampler as stateful

import spdl_nodes as sn

EPOCHS = 3


def seeded():
    return torch.Generator().manual_seed(1)


CASES = {
    "shuffled": lambda: {"dataset": samples.TorchNoise(), "shuffle": True},
    "whole batches": lambda: {"dataset": samples.TorchNoise(8), "shuffle": True},
    "generator": lambda: {"dataset": samples.TorchNoise(8), "shuffle": True, "generator": seeded()},
    "unbatched": lambda: {"dataset": samples.TorchNoise(3), "shuffle": True, "batch_size": None},
    "replacement": lambda: {
        "dataset": samples.TorchNoise(),
        "sampler": RandomSampler(range(11), True, 70, seeded()),
        "batch_size": 20,
        "drop_last": True,
    },
    "eager batches": lambda: {
        "dataset": samples.TorchNoise(),
        "batch_sampler": samples.EagerBatches(),
        "batch_size": 1,
    },
    "distributed": lambda: {
        "dataset": samples.TorchNoise(21),
        "sampler": DistributedSampler(range(21), 2, 1),
    },
    "stateful distributed": lambda: {
        "dataset": samples.TorchNoise(21),
        "sampler": stateful.StatefulDistributedSampler(range(21), 2, 1),
    },
    "stateful random": lambda: {
        "dataset": range(11),
        "sampler": stateful.RandomSampler(range(11), generator=seeded()),
    },
    "sampler's iterator": lambda: {"dataset": range(11), "sampler": samples.SamplerWithCursor()},
    "stateful dataset": lambda: {"dataset": samples.Counting(), "shuffle": True},
    "sparse snapshots": lambda: {
        "dataset": samples.Counting(),
        "sampler": samples.SamplerWithCursor(),
        "batch_size": 2,
        "snapshot_every_n_steps": 2,
    },
    "stream": lambda: {"dataset": samples.Stream()},
    "rewinding stream": lambda: {"dataset": samples.RewindingStream()},
    "restarting stream": lambda: {"dataset": samples.RestartingStream()},
    "stream's iterator": lambda: {"dataset": samples.StreamWithCursor(), "drop_last": True},
    "skip": lambda: {"dataset": samples.Failing(14, {1, 6}), "shuffle": True, "on_error": "skip"},
    "replace": lambda: {"dataset": samples.Failing(9, {1, 6}), "on_error": "replace"},
}


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def train(loader, states=None):
    """Run to the end as the docs advise, noting each state with the number of batches before it."""
    seen = []
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            seen.append((epoch, canonical(batch)))
            if states is not None:
                states.append((len(seen), stored(loader.state_dict())))
        if states is not None:
            states.append((len(seen), stored(loader.state_dict())))
    return seen


def check_everywhere(make, chosen=lambda states: states):
    seed_all(0)
    loader = make()
    states = [(0, stored(loader.state_dict()))]
    expected = train(loader, states)
    for count, state in chosen(states):
        seed_all(99)
        resumed, trainers = make(), global_states()
        resumed.load_state_dict(state)
        again = []
        assert train(resumed, again) == expected[count:], count
        assert global_states()[0] == trainers[0]
    return expected


@pytest.mark.parametrize("persistent", [None, False, True], ids=["inline", "threads", "persistent"])
@pytest.mark.parametrize("case", CASES)
def test_resume_at_every_position(case, persistent):
    workers = {} if persistent is None else {**WORKERS["threads"], "persistent_workers": persistent}
    chosen = (lambda states: states[1:]) if case == "eager batches" else (lambda states: states)
    check_everywhere(lambda: sn.DataLoader(**{"batch_size": 4, **CASES[case](), **workers}), chosen)


@pytest.mark.parametrize("workers", ["processes", "persistent"])
@pytest.mark.parametrize("case", ["stateful dataset", "stream", "rewinding stream", "skip"])
def test_resume_with_processes(case, workers):
    def make():
        return sn.DataLoader(**{"batch_size": 4, **CASES[case](), **WORKERS[workers]})

    check_everywhere(make, lambda states: states[4:10:2])


@pytest.mark.parametrize("workers", ["inline", "processes", "persistent"])
def test_draws_from_random_and_numpy_are_resumed(workers):
    def make():
        return sn.DataLoader(samples.AllNoise(), 3, shuffle=True, **WORKERS[workers])

    check_everywhere(make, lambda states: states[1:8:2])


@pytest.mark.parametrize("workers", ["inline", "threads"])
@pytest.mark.parametrize("case", ["shuffled", "stateful distributed", "stream", "rewinding stream"])
def test_resume_after_every_batch_in_a_plain_loop(case, workers):
    def make():
        return sn.DataLoader(**{"batch_size": 4, **CASES[case](), **WORKERS[workers]})

    seed_all(0)
    loader = make()
    expected = epoch_of(loader) + epoch_of(loader) + epoch_of(loader)
    seed_all(0)
    state, seen = make().state_dict(), []
    for _ in expected:
        seed_all(7)
        loader = make()
        loader.load_state_dict(state)
        seen.append(canonical(next(iter(loader))))
        state = json.loads(json.dumps(loader.state_dict()))
    assert seen == expected


@pytest.mark.parametrize("workers", ["inline", "processes"])
def test_a_trainer_that_restores_its_generators_gets_the_same_run(workers):
    def run(loader, epochs):
        for _ in range(epochs):
            for batch in loader:
                yield canonical(batch), torch.rand(1).item(), random.random(), np.random.rand()

    def make():
        return sn.DataLoader(samples.AllNoise(), 2, shuffle=True, **WORKERS[workers])

    seed_all(0)
    steps = run(loader := make(), 3)
    list(islice(steps, 8))
    state, saved = loader.state_dict(), (torch.get_rng_state(), random.getstate())
    numpy_state, expected = np.random.get_state(), list(steps)
    seed_all(1)
    (loader := make()).load_state_dict(state)
    torch.set_rng_state(saved[0])
    random.setstate(saved[1])
    np.random.set_state(numpy_state)
    assert list(run(loader, 2)) == expected


def test_a_trainer_that_seeds_each_epoch_gets_the_same_run():
    def run(loader, first):
        for epoch in range(first, 3):
            torch.manual_seed(epoch)
            yield from map(canonical, loader)

    steps = run(loader := sn.DataLoader(range(10), 2, shuffle=True), 0)
    list(islice(steps, 7))
    (resumed := sn.DataLoader(range(10), 2, shuffle=True)).load_state_dict(loader.state_dict())
    expected = list(steps)
    assert list(run(resumed, 1)) == expected


@pytest.mark.parametrize("workers", WORKERS)
def test_skipped_samples_are_not_read(workers, tmp_path):
    loader = sn.DataLoader(range(100), 5, shuffle=True, num_workers=1)
    batches = iter(loader)
    list(islice(batches, 17))
    dataset = samples.Logged(100, tmp_path / "log")
    resumed = sn.DataLoader(dataset, 4, shuffle=True, **WORKERS[workers])
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict() == loader.state_dict() and not dataset.read()
    rest = flat(batches)
    assert flat(resumed) == rest and dataset.read() == sorted(rest)


@pytest.mark.parametrize(
    "case", ["stateful distributed", "sampler's iterator", "stream's iterator"]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_the_protocol_is_stateful_dataloaders(case, workers, monkeypatch):
    # StatefulDataLoader goes wrong unless a state is a copy.
    monkeypatch.setattr(samples.Cursor, "state_dict", lambda self: {"place": [*self.place]})

    def rest(kind):
        loader, resumed = (kind(batch_size=2, num_workers=workers, **CASES[case]()) for _ in "ab")
        list(islice(loader, 3))
        resumed.load_state_dict(loader.state_dict())
        return [(batch if isinstance(batch, torch.Tensor) else batch.index) for batch in resumed]

    assert flat(rest(sn.DataLoader)) == flat(rest(StatefulDataLoader)) != []


def test_persistent_workers_resume_from_before_an_epochs_first_batch():
    def make():
        return sn.DataLoader(samples.AllNoise(), 3, shuffle=True, **WORKERS["persistent"])

    next(iter(loader := make()))
    batches = iter(loader)
    (resumed := make()).load_state_dict(loader.state_dict())
    expected = epoch_of(batches)
    assert epoch_of(resumed) == expected


def test_out_of_order_batches_are_neither_lost_nor_repeated():
    options = {"batch_size": 2, "in_order": False, **WORKERS["threads"]}
    loader = sn.DataLoader(samples.Sleeping(20, 0, 0.5), **options)
    batches = iter(loader)
    seen = flat(islice(batches, 5))
    (resumed := sn.DataLoader(range(20), **options)).load_state_dict(loader.state_dict())
    assert sorted(seen + flat(resumed)) == list(range(20))


@pytest.mark.parametrize("workers", WORKERS)
def test_a_batch_that_raised_is_tried_again(workers):
    loader = sn.DataLoader(samples.Failing(8, {5}), 2, **WORKERS[workers])
    with pytest.raises(ValueError):
        list(loader)
    (resumed := sn.DataLoader(range(8), 2)).load_state_dict(loader.state_dict())
    assert flat(resumed) == [4, 5, 6, 7]


def ranked(rank, world_size, **options):
    sampler = DistributedSampler(range(48), world_size, rank)
    return sn.DataLoader(range(48), 12 // world_size, sampler=sampler, **options)


@pytest.mark.parametrize("world_size", [4, 3, 2])
def test_rank_zeros_state_resumes_a_distributed_sampler_on_any_ranks(world_size):
    loaders = [ranked(rank, 4, **WORKERS["threads"]) for rank in range(4)]
    for loader in loaders:
        loader.sampler.set_epoch(3)
    steps = zip(*loaders, strict=True)
    next(steps)
    state = loaders[0].state_dict()
    resumed = [ranked(rank, world_size) for rank in range(world_size)]
    for loader in resumed:
        loader.load_state_dict(state)
    assert [set(flat(step)) for step in zip(*resumed, strict=True)] == [
        set(flat(step)) for step in steps
    ]


def test_another_ranks_state_skips_as_many_batches_of_a_stream(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    streams, shuffled = (
        sn.DataLoader(samples.RestartingStream(), 4),
        sn.DataLoader(range(9), 2, True),
    )
    next(zip(streams, shuffled, strict=False))
    states = streams.state_dict(), shuffled.state_dict()
    monkeypatch.setenv("RANK", "1")
    (resumed := sn.DataLoader(samples.RestartingStream(), 4)).load_state_dict(states[0])
    assert flat(resumed) == list(range(4, 17))
    with pytest.raises(sn.StateMismatch, match="rank 0, and this loader has 1"):
        shuffled.load_state_dict(states[1])


def test_an_epoch_named_after_iter_is_the_one_that_runs():
    expected, loader = ranked(0, 2), ranked(0, 2, **WORKERS["processes"])
    batches = iter(loader)
    for each in (expected, loader):
        each.sampler.set_epoch(4)
    assert flat(batches) == flat(expected)


def test_a_state_loaded_after_iter_applies():
    loader, resumed = (sn.DataLoader(range(6), 2, **WORKERS["persistent"]) for _ in "ab")
    next(iter(loader))
    batches = iter(resumed)
    resumed.load_state_dict(loader.state_dict())
    assert flat(batches) == [2, 3, 4, 5]
    resumed.load_state_dict({})
    assert flat(resumed) == list(range(6))


def test_naming_another_epoch_leaves_the_state():
    loader, resumed, expected = (ranked(0, 2) for _ in "abc")
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    for each in (resumed, expected):
        each.sampler.set_epoch(1)
    assert flat(resumed) == flat(expected) and resumed.epoch == 1


class Unrepeatable:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 1000))


@pytest.mark.parametrize(
    ("saved", "loaded", "message"),
    [
        ({}, {"dataset": range(999)}, "length 1000, and this loader has 999"),
        ({}, {"sampler": WeightedRandomSampler([1], 9)}, "SequentialSampler"),
        ({"sampler": Unrepeatable()}, {}, "Unrepeatable does not give the indices"),
        ({"dataset": samples.Stream()}, {"num_workers": 1}, "num_workers 0"),
        ({"dataset": samples.Stream()}, {"batch_size": 3}, "batch_size 2"),
        ({"dataset": samples.Stream()}, {"dataset": samples.Stream(3)}, "same data"),
        ({"dataset": samples.Counting()}, {"num_workers": 1}, "a state in each worker"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(saved, loaded, message):
    saved = {"dataset": range(1000), "batch_size": 2, **saved}
    list(islice(loader := sn.DataLoader(**saved), 4))
    other = sn.DataLoader(**{**saved, **loaded})
    with pytest.raises(sn.StateMismatch, match=message):
        other.load_state_dict(loader.state_dict())
        next(iter(other))


def test_other_things_than_a_state_are_refused():
    loader = sn.DataLoader(range(4))
    state = loader.state_dict()
    for wrong in (
        StatefulDataLoader(range(4)).state_dict(),
        sn.source(range(4)).state_dict(),
        {**state, "version": 2},
        {**state, "progress": state["progress"][:-9]},
    ):
        with pytest.raises(sn.StateMismatch):
            loader.load_state_dict(wrong)


def test_a_state_dict_that_is_not_the_protocol_does_not_end_the_run(caplog):
    class Other(samples.RestartingStream):
        def state_dict(self, num_samples):
            raise NotImplementedError

    list(islice(loader := sn.DataLoader(Other(), 4), 2))
    (resumed := sn.DataLoader(Other(), 4)).load_state_dict(loader.state_dict())
    assert flat(resumed) == list(range(8, 17)) and "Other.state_dict()" in caplog.text


FROZEN = Path(__file__).parent.parent / "frozen" / "loader_states_v1.json"
FROZEN_CASES = ["shuffled", "generator", "sparse snapshots", "stream", "rewinding stream", "skip"]


def frozen_loader(case):
    return sn.DataLoader(**{"batch_size": 2, **CASES[case](), **WORKERS["persistent"]})


def as_lists(batch):
    return batch.tolist() if isinstance(batch, torch.Tensor) else [as_lists(each) for each in batch]


@pytest.mark.parametrize("case", FROZEN_CASES)
def test_states_of_version_1_still_resume(case):
    frozen = json.loads(FROZEN.read_text())[case]
    (loader := frozen_loader(case)).load_state_dict(frozen["state"])
    assert [as_lists([*loader]), as_lists([*loader])] == frozen["next_two_loops"]


def resumed_after(make, epochs=0, batches=2, remake=None):
    loader = make()
    for _ in range(epochs):
        list(loader)
    seen = list(islice(loader, batches))
    (resumed := (remake or make)()).load_state_dict(loader.state_dict())
    return seen, resumed


class Reshuffling(torch.utils.data.IterableDataset):
    """Its order depends on how often it has been read, which no state says."""

    def __init__(self, wrap):
        self.wrap, self.passes = wrap, 0

    def __iter__(self):
        self.passes += 1
        return map(self.wrap, np.random.default_rng(self.passes).permutation(16).tolist())


@pytest.mark.parametrize("wrap", [int, str, lambda n: {"x": torch.full((3,), n / 2), "y": n}])
def test_a_stream_that_replays_in_another_order_is_refused(wrap):
    _, resumed = resumed_after(lambda: sn.DataLoader(Reshuffling(wrap), 4), epochs=1)
    with pytest.raises(sn.StateMismatch, match="Reshuffling does not give the samples"):
        list(resumed)
    resumed.set_epoch(resumed.epoch + 1)
    assert len(list(resumed)) == 4


@pytest.mark.parametrize("wrap", [float, bytes, lambda n: torch.full((2, 9), n).T])
def test_a_stream_that_replays_with_other_values_warns(wrap):
    _, resumed = resumed_after(lambda: sn.DataLoader(Reshuffling(wrap), 4), epochs=1)
    with pytest.warns(RuntimeWarning, match="Reshuffling gives other values"):
        list(resumed)


class OwnOrder(Reshuffling):
    def __len__(self):
        return 16


def test_a_sampler_is_verified_at_another_batch_size():
    def make(size):
        return sn.DataLoader(range(16), size, sampler=OwnOrder(int))

    _, resumed = resumed_after(lambda: make(4), epochs=1, remake=lambda: make(2))
    with pytest.raises(sn.StateMismatch, match="OwnOrder does not give the indices"):
        list(resumed)


def test_the_batch_size_may_change_at_every_resume():
    seen, state = [], {}
    for size in (4, 3, 5, 2):
        (loader := sn.DataLoader(range(40), size, True, generator=seeded())).load_state_dict(state)
        seen += flat(islice(loader, 2))
        state = loader.state_dict()
    assert seen == flat(torch.utils.data.DataLoader(range(40), 4, True, generator=seeded()))[:28]


def test_another_split_or_sampler_seed_is_refused():
    def split(seed):
        generator = torch.Generator().manual_seed(seed)
        return sn.DataLoader(torch.utils.data.random_split(range(20), [16, 4], generator)[0], 4)

    def ranked(rank, seed):
        return sn.DataLoader(range(16), sampler=DistributedSampler(range(16), 2, rank, seed=seed))

    assert len(list(resumed_after(lambda: split(0))[1])) == 2
    with pytest.raises(sn.StateMismatch, match="another Subset"):
        resumed_after(lambda: split(0), remake=lambda: split(1))
    with pytest.raises(sn.StateMismatch, match="sampler's seed 0"):
        resumed_after(lambda: ranked(0, 0), remake=lambda: ranked(1, 1))


def test_ctrl_c_while_reading_ahead_loses_no_batch():
    def indices():
        for index in range(20):
            if index == 12 and interrupts:
                raise interrupts.pop()
            yield index

    class Sampler:
        __iter__ = staticmethod(indices)

    seen, interrupts = [], [KeyboardInterrupt]
    loader = sn.DataLoader(range(20), 2, sampler=Sampler(), **WORKERS["threads"])
    with pytest.raises(KeyboardInterrupt):
        for batch in loader:
            seen.append(batch)
    loader.load_state_dict(loader.state_dict())
    assert flat([*seen, *loader]) == list(range(20))


class ByEpoch(samples.Sized):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch * 100 + index


def test_set_epoch_reaches_the_dataset_in_persistent_workers():
    def make():
        return sn.DataLoader(ByEpoch(4), 2, **WORKERS["persistent"])

    expected = [torch.tensor([n, n + 1]) + 100 * epoch for epoch in range(EPOCHS) for n in (0, 2)]
    seen = check_everywhere(make, lambda states: states[4:5])
    assert [batch for _, batch in seen] == list(map(canonical, expected))


@pytest.mark.parametrize("fails_from", [0, 4, 8, 99])
def test_a_stream_resumes_whenever_its_state_dict_begins_to_fail(fails_from):
    class Counting(torch.utils.data.IterableDataset):
        taken = 0

        def __iter__(self):
            while self.taken < 20:
                self.taken += 1
                yield self.taken

        def state_dict(self):
            assert self.taken < fails_from
            return self.taken

        def load_state_dict(self, taken):
            self.taken = taken

    seen, resumed = resumed_after(lambda: sn.DataLoader(Counting(), 2), batches=6)
    assert flat([*seen, *resumed]) == list(range(1, 21))
