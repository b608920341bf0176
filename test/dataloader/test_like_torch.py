"""The drop-in against torch's own loader."""

import copy
import inspect
import pickle
import random
import warnings
from itertools import islice

import h5py
import loader_samples as samples
import numpy as np
import pytest
import torch
import torch.utils.data as stock
from loader_samples import WORKERS, canonical, epoch_of, flat, global_states, seed_all

import spdl_nodes as sn

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def observe(kind, make_arguments, stop=None):
    """Two epochs, with a trainer that draws too; and where all generators are left."""
    seed_all(5)
    arguments = make_arguments()
    loader, seen = kind(**arguments), []
    for epoch in range(2):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in islice(loader, None if epoch else stop):
            seen.append((canonical(batch), torch.rand(1).item(), random.random()))
    generator = arguments.get("generator")
    return seen, global_states(), generator and generator.get_state().tolist()


def assert_alike(make_arguments, stop=None):
    expected = observe(stock.DataLoader, make_arguments, stop)
    assert expected[0]
    assert observe(sn.DataLoader, make_arguments, stop) == expected


@pytest.fixture(scope="module")
def hdf5_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("hdf5") / "rows.h5"
    with h5py.File(path, "w") as file:
        file["rows"] = np.arange(44, dtype=np.float32).reshape(11, 4)
    return path


def random_arguments(seed, hdf5_path):
    choose = random.Random(seed).choice
    generator = choose([None, torch.Generator().manual_seed(seed)])
    arguments = {
        "dataset": choose(
            [
                samples.AllNoise(),
                samples.AllNoise(),
                samples.Batched(),
                samples.Hdf5(hdf5_path),
                samples.Stream(),
                stock.Subset(samples.AllNoise(30), range(29, 7, -2)),
                stock.Subset(samples.Batched(30), range(11)),
            ]
        ),
        "batch_size": choose([None, 1, 3, 4]),
        "collate_fn": choose([None, None, samples.noisy_collate]),
        "generator": generator,
        "num_workers": choose([0, 1, 2, 3]),
    }
    arguments["drop_last"] = choose([False, bool(arguments["batch_size"])])
    if arguments["num_workers"]:
        arguments["persistent_workers"] = choose([False, True])
        arguments["prefetch_factor"] = choose([None, 1, 3])
        arguments["worker_init_fn"] = choose([None, samples.reseed])
    if isinstance(arguments["dataset"], samples.Stream):
        return arguments
    order = choose(
        [
            {},
            {"shuffle": True},
            {"shuffle": True},
            {"sampler": stock.RandomSampler(range(11), True, 40, generator)},
            {"sampler": stock.WeightedRandomSampler(range(11), 9, generator=generator)},
            {"sampler": stock.SubsetRandomSampler(np.arange(2, 11))},
            {"sampler": stock.DistributedSampler(range(11), 2, 1)},
            {"sampler": [3, 1, 4, 1, 5]},
            {"batch_sampler": samples.EagerBatches(), "batch_size": 1, "drop_last": False},
        ]
    )
    return {**arguments, **order}


@pytest.mark.parametrize("seed", range(70))
def test_random_arguments_give_torchs_batches_and_generators(seed, hdf5_path):
    # How far torch's workers run ahead on an abandoned stream depends on timing.
    streams = isinstance(random_arguments(seed, hdf5_path)["dataset"], samples.Stream)
    assert_alike(lambda: random_arguments(seed, hdf5_path), 2 if seed % 3 == streams == 0 else None)


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_start_methods_give_torchs_batches(method, hdf5_path):
    def arguments():
        dataset = stock.StackDataset(samples.AllNoise(), samples.Hdf5(hdf5_path))
        options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": samples.reseed}
        return {"dataset": dataset, "batch_size": 4, "shuffle": True, **options}

    # Torch's batches do not depend on the start method, and its forks start sooner.
    expected = observe(stock.DataLoader, arguments)
    ours = observe(sn.DataLoader, lambda: {**arguments(), "multiprocessing_context": method})
    assert ours == expected


def test_forked_workers_inherit_an_open_file(hdf5_path):
    dataset = samples.Hdf5(hdf5_path)
    dataset[0]
    assert_alike(lambda: {"dataset": dataset, "batch_size": 2, "num_workers": 2})


@pytest.mark.parametrize("workers", ["inline", "processes", "persistent"])
def test_datapipes_are_shuffled_and_sharded_alike(workers):
    def arguments():
        pipe = stock.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
        return {"dataset": pipe, "batch_size": 3, "shuffle": True, **WORKERS[workers]}

    assert_alike(arguments)


class Tagged(torch.Tensor):
    pass


class Box:
    def __init__(self, value):
        self.value = value


def test_any_batch_arrives_as_it_was_made():
    big = torch.arange(3 * 200 * 100.0).view(1, 3, 200, 100)
    tagged = big[0, 1].as_subclass(Tagged)
    tagged.tag = "kept"
    values = [
        big.contiguous(memory_format=torch.channels_last),
        big[..., ::2].bfloat16(),
        torch.tensor(3),
        torch.empty(0, 4),
        torch.ones(2, requires_grad=True),
        torch.nn.Parameter(torch.ones(2)),
        tagged,
        np.arange(20000.0).reshape(100, 200).T,
        [str(number) for number in range(200_000)],
        None,
    ]
    loader = sn.DataLoader([*values, Box(torch.eye(3).to_sparse())], None, collate_fn=lambda x: x)
    loader.num_workers, loader.prefetch_factor = 1, 2
    *arrived, box = loader
    assert canonical(arrived) == canonical(values)
    assert arrived[0].stride()[1:] == values[0].stride()[1:]
    assert arrived[4].requires_grad and arrived[6].tag == "kept"
    assert type(box) is Box and torch.equal(box.value.to_dense(), torch.eye(3))


@pytest.mark.parametrize("workers", ["processes", "threads"])
def test_large_and_mixed_samples_are_stacked_alike(workers):
    rows = [torch.rand(3, 64, 50).permute(2, 0, 1), torch.ones(50, 3, 64, dtype=torch.float64)] * 3
    expected = epoch_of(stock.DataLoader(rows, 4, num_workers=2))
    assert epoch_of(sn.DataLoader(rows, 4, **WORKERS[workers])) == expected


@pytest.mark.parametrize("workers", ["inline", "processes"])
def test_several_iterators_run_side_by_side(workers):
    def zipped(kind):
        seed_all(0)
        loader = kind(samples.AllNoise(), 2, shuffle=True, **WORKERS[workers])
        return epoch_of(zip(loader, loader, strict=True))

    assert zipped(sn.DataLoader) == zipped(stock.DataLoader)


def outcome(kind, arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = epoch_of(kind(**{"dataset": range(4), **arguments}))
        except (AssertionError, TypeError, ValueError) as error:
            result = type(error)
    return result, {str(each.message) for each in caught if each.category is UserWarning}


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "teleport", "num_workers": 1},
        {"multiprocessing_context": 3, "num_workers": 1},
        {"dataset": samples.Stream(), "shuffle": True},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"dataset": []},
        {"pin_memory": True},
        {"pin_memory": True, "pin_memory_device": "cuda"},
    ],
    ids="-".join,
)
def test_errors_and_warnings_are_torchs(arguments):
    assert outcome(sn.DataLoader, arguments) == outcome(stock.DataLoader, arguments)


def test_parameters_and_attributes_are_torchs():
    theirs = inspect.signature(stock.DataLoader.__init__).parameters.values()
    ours = inspect.signature(sn.DataLoader.__init__).parameters.values()
    assert [(p.name, p.kind, p.default) for p in theirs] == [
        (p.name, p.kind, p.default) for p in list(ours)[: len(theirs)]
    ]
    loader = sn.DataLoader(range(5), 2, num_workers=1)
    assert isinstance(loader, stock.DataLoader) and len(loader) == len(iter(loader)) == 3
    assert vars(stock.DataLoader(range(5))).keys() <= vars(loader).keys()
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 3


def test_a_stream_that_outruns_its_length_warns():
    class Short(samples.Stream):
        def __len__(self):
            return 3

    loader = sn.DataLoader(Short(5))
    assert len(loader) == 3
    with pytest.warns(UserWarning, match="reported to be 3"):
        assert len(list(loader)) == 5


def test_a_loader_can_be_copied_and_subclassed_after_use():
    class Own(sn.DataLoader):
        def __iter__(self):
            self.epoch = "mine"
            yield from super().__iter__()

    loader = sn.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)), Own(range(4), 2)):
        assert flat(twin) == [0, 1, 2, 3]


@pytest.mark.parametrize("workers", ["processes", "threads"])
def test_out_of_order_batches_overtake_a_slow_one(workers):
    gate = torch.multiprocessing.Event()

    class Gated(samples.Sized):
        def __getitem__(self, index):
            assert index or gate.wait(60)
            return index

    batches = iter(sn.DataLoader(Gated(), in_order=False, **WORKERS[workers]))
    early = flat(islice(batches, 9))
    gate.set()
    assert 0 not in early and sorted(early + flat(batches)) == list(range(11))


class Pinnable:
    def __init__(self, values):
        self.values, self.pinned = values, False

    def pin_memory(self):
        if 5 in self.values:
            raise MemoryError("no pinned memory is left")
        self.pinned = True
        return self


@pytest.mark.parametrize("workers", WORKERS)
def test_custom_batches_are_pinned(workers, monkeypatch):
    if not torch.accelerator.is_available():
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    loader = sn.DataLoader(range(8), 2, collate_fn=Pinnable, pin_memory=True, **WORKERS[workers])
    batches = iter(loader)
    first = list(islice(batches, 2))
    with pytest.raises(MemoryError):
        next(batches)
    assert [(each.values[0], each.pinned) for each in [*first, *batches]] == [
        (start, True) for start in (0, 2, 6)
    ]
    assert [stage.name for stage in loader.stats()] == ["dataset", "collate", "pin_memory"]


def test_the_profiler_sees_each_batch():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(sn.DataLoader(range(3)))
    assert sum(event.name.startswith("enumerate(DataLoader)#") for event in profile.events()) == 4


def test_a_graph_runs_as_it_is():
    def graph():
        return sn.source(range(10)).shuffle().batch(4)

    loader, node = sn.DataLoader(graph()), graph()
    assert isinstance(loader, stock.DataLoader) and len(loader) == 3
    expected = [list(node), list(node)]
    assert list(loader) == expected[0] and next(iter(loader)) == expected[1][0]
    resumed = sn.DataLoader(graph())
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == 1 and list(resumed) == expected[1][1:]
    with pytest.raises(ValueError, match=r"batch_size=8.*\.batch"):
        sn.DataLoader(graph(), batch_size=8)


class Delegating(samples.Sized):
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return {"pixels": bytes(6)}[name]

    def __getitem__(self, index):
        return np.frombuffer(self.pixels, np.uint8).reshape(2, 3), torch.ones(2, 3)


@pytest.mark.parametrize("kind", [stock.DataLoader, sn.DataLoader])
def test_what_a_worker_sends_can_be_changed_in_place(kind):
    (((array, tensor),),) = kind(Delegating(1), num_workers=1, collate_fn=list)
    array[0, 0] = 1
    assert array.sum() == 1 and tensor.detach_().sum() == 6


class CountingEpochs(stock.DistributedSampler):
    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


def test_two_loops_over_a_sampler_that_counts_its_own_epochs():
    def run(kind):
        loader = kind(range(12), 2, sampler=CountingEpochs(range(12), 1, 0), num_workers=1)
        return epoch_of(zip(loader, loader, strict=True))

    assert run(sn.DataLoader) == run(stock.DataLoader)
