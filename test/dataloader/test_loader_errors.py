"""Errors reach the trainer whole, and `on_error` keeps batches full."""

import os
import signal
from fractions import Fraction

import loader_samples as samples
import pytest
import torch
from graphs import notes
from loader_samples import WORKERS, Failing, flat
from torch.utils.data import IterableDataset, Subset, SubsetRandomSampler

import spdl_nodes as sn
from spdl_nodes.dataloader import schedule

all_workers = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


class Coded(Exception):
    def __init__(self, text, *, code=404):
        super().__init__(text)
        self.code = code


@all_workers
def test_an_error_keeps_its_attributes_and_names_the_index(workers):
    batches = iter(sn.DataLoader(Subset(Failing(9, {4}, Coded), range(1, 9)), 2, **workers))
    next(batches)
    with pytest.raises(Coded) as caught:
        next(batches)
    assert (caught.value.args, caught.value.code) == (("a bad sample",), 404)
    assert "reading index 3 of the dataset" in notes(caught)
    assert ("Caught Coded in DataLoader worker" in notes(caught)) == bool(workers)
    assert flat(batches) == [5, 6, 7, 8]


def stop(*_):
    raise StopIteration


@all_workers
@pytest.mark.parametrize(
    "arguments",
    [
        {"dataset": Failing(9, {4}, StopIteration)},
        {"dataset": range(9), "collate_fn": stop},
        {"dataset": samples.Stream(), "collate_fn": stop},
    ],
)
def test_stop_iteration_from_user_code_is_an_error(arguments, workers):
    with pytest.raises(RuntimeError, match="StopIteration") as caught:
        list(sn.DataLoader(batch_size=2, **arguments, **workers))
    assert isinstance(caught.value.__cause__, StopIteration)


@all_workers
def test_a_failed_collation_names_the_indices(workers):
    with pytest.raises(RuntimeError, match="equal size") as caught:
        list(sn.DataLoader([torch.ones(1)] * 3 + [torch.ones(2)], 2, **workers))
    assert "collate_fn, on indices 2, 3" in notes(caught)


@pytest.mark.parametrize("workers", ["processes", "threads"])
def test_a_worker_that_cannot_start_says_why_each_time(workers):
    class Closed(IterableDataset):
        def __iter__(self):
            raise OSError("no connection")

    for loader, text in (
        (sn.DataLoader(Closed(), **WORKERS[workers]), "no connection"),
        (sn.DataLoader(range(9), worker_init_fn=lambda _: 1 / 0, **WORKERS[workers]), "by zero"),
    ):
        batches = iter(loader)
        for kind in (OSError, ZeroDivisionError), (OSError, ZeroDivisionError), RuntimeError:
            with pytest.raises(kind, match=text):
                next(batches)


def test_what_cannot_be_pickled_is_an_error_not_a_hang():
    class Local(Exception):
        pass

    with pytest.raises(RuntimeError, match="Local: a bad sample"):
        list(sn.DataLoader(Failing(4, {1}, Local), num_workers=1))
    batches = iter(sn.DataLoader([lambda: 0, 1], None, num_workers=1))
    with pytest.raises(Exception, match="pickle") as caught:
        next(batches)
    assert "The batch could not be pickled" in notes(caught) and list(batches) == [1]
    with pytest.raises(Exception, match="pickle") as caught:
        list(sn.DataLoader(range(2), None, sampler=[lambda: 0], num_workers=1))
    assert "indices could not be pickled" in notes(caught)


@all_workers
def test_a_samplers_error_comes_after_the_batches_before_it(workers):
    def sampler():
        yield from range(8)
        raise LookupError

    seen = []
    with pytest.raises(LookupError):
        seen.extend(sn.DataLoader(range(8), sampler=sampler(), **workers))
    assert flat(seen) == list(range(8))


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal: Killed.*out of memory"),
        (lambda: os._exit(3), "exited unexpectedly with exit code 3"),
    ],
)
def test_a_dead_worker_is_an_error_and_the_next_loop_has_new_ones(end, message):
    class Dying(samples.Sized):
        deadly = 5

        def __getitem__(self, index):
            return end() if index == self.deadly else index

    loader, seen = sn.DataLoader(Dying(), 2, **WORKERS["persistent"]), []
    with pytest.raises(RuntimeError, match=rf"worker \(pid \d+\) .*{message}.*indices 4, 5"):
        seen.extend(batches := iter(loader))
    with pytest.raises(RuntimeError, match="stopped"):
        next(batches)
    loader.dataset.deadly = None
    loader.load_state_dict(loader.state_dict())
    assert flat(seen) + flat(loader) == list(range(11))


@pytest.mark.parametrize("workers", ["processes", "threads"])
def test_a_timeout_names_the_indices_and_loses_nothing(workers):
    gate = torch.multiprocessing.Event()

    class Gated(samples.Sized):
        def __getitem__(self, index):
            assert gate.wait(60)
            return index

    batches = iter(sn.DataLoader(Gated(), 2, timeout=1, **WORKERS[workers]))
    with pytest.raises(RuntimeError, match=r"timed out after 1 seconds.*worker 0"):
        next(batches)
    gate.set()
    assert flat(batches) == list(range(11))


class FailingTogether(Failing):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@all_workers
@pytest.mark.parametrize("kind", [Failing, FailingTogether])
@pytest.mark.parametrize("drop_last", [False, True])
def test_skip_gives_every_good_sample_once_in_full_batches(kind, drop_last, workers):
    bad = {0, 7, 8, 9, 10, 11, 21}
    loader = sn.DataLoader(kind(32, bad), 4, True, drop_last=drop_last, on_error="skip", **workers)
    batches = list(loader)
    assert [len(batch) for batch in batches] == [4] * 6 + [1] * (not drop_last)
    assert len(set(flat(batches)) - bad) == 25 - drop_last
    assert {failure.item for failure in loader.failures()} == {f"index {each}" for each in bad}
    assert next(iter(loader.stats())).failures == 7


@all_workers
@pytest.mark.parametrize("kind", [Failing, FailingTogether])
def test_replace_keeps_every_other_sample_in_its_place(kind, workers):
    seen = flat(sn.DataLoader(kind(30, {3, 4, 29}), 4, on_error="replace", **workers))
    assert [index for index in range(30) if seen[index] != index] == [3, 4, 29]
    assert len(seen) == 30 and not {3, 4, 29} & set(seen)


def test_replace_stays_within_a_samplers_own_indices():
    sampler = SubsetRandomSampler(range(20))
    loader = sn.DataLoader(Failing(1000, range(6)), 10, sampler=sampler, on_error="replace")
    seen = flat(loader)
    assert len(seen) == 20 and set(seen) == set(range(6, 20))


def test_skip_does_not_mix_a_batch_samplers_groups():
    groups = [[0, 1, 2], [3], [4, 5]]
    loader = sn.DataLoader(Failing(6, {1, 3}), batch_sampler=groups, on_error="skip")
    assert [batch.tolist() for batch in loader] == [[0, 2], [4, 5]]


@pytest.mark.parametrize(
    ("bad", "options", "raised"),
    [
        ({1, 2}, {"max_failures": 2}, None),
        ({1, 2, 3}, {"max_failures": 2}, sn.PipelineFailure),
        ({1, 2}, {"max_failures": Fraction(1, 10)}, None),
        ({1, 2, 3}, {"max_failures": Fraction(1, 10)}, sn.PipelineFailure),
        (range(20), {}, sn.PipelineFailure),
        ({1}, {"catch": OSError}, ValueError),
    ],
)
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_only_what_is_allowed_is_tolerated(on_error, bad, options, raised):
    loader = sn.DataLoader(Failing(20, bad), 4, on_error=on_error, **options)
    if raised is None:
        assert len(list(loader)) == len(list(loader)) == 5
    else:
        with pytest.raises(raised):
            list(loader)


@pytest.mark.parametrize(
    "arguments",
    [
        {"on_error": "ignore"},
        {"on_error": "skip", "dataset": samples.Stream()},
        {"worker_method": "fiber"},
        {"worker_method": "thread", "num_workers": 1, "multiprocessing_context": "fork"},
        {"snapshot_every_n_steps": 0},
    ],
)
def test_bad_options_are_refused_at_once(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        sn.DataLoader(**{"dataset": range(3), **arguments})


@all_workers
def test_stats_name_the_slow_part(workers):
    loader = sn.DataLoader(samples.Sleeping(6, 1, 0.3), 2, **workers)
    list(loader)
    stats = loader.stats()
    assert [(stage.name, stage.items) for stage in stats] == [("dataset", 6), ("collate", 3)]
    assert stats.stages[0].seconds >= 0.3 and stats.bottleneck == "dataset"


def test_stats_have_percentiles_over_thousands_of_batches():
    loader = sn.DataLoader(range(5001), 2, collate_fn=list)
    list(loader)
    assert [(stage.items, stage._times.total()) for stage in loader.stats()] == [
        (5001, 5001),
        (2501, 2501),
    ]
    list(loader := sn.DataLoader(samples.Sleeping(40, 1, 0.2), 2))
    dataset = loader.stats()["dataset"]
    assert dataset.p50 < 0.05 < dataset.p99 <= dataset.seconds / 2 * 1.03


@pytest.mark.parametrize("method", ["process", "thread"])
@pytest.mark.parametrize("timeout", [0, 30])
def test_a_stall_is_logged_once_with_its_indices(method, timeout, monkeypatch, caplog):
    monkeypatch.setattr(schedule, "_STALL_SECONDS", 0.1)
    options = {"num_workers": 1, "worker_method": method, "timeout": timeout}
    assert flat(sn.DataLoader(samples.Sleeping(6, 5, 0.7), 2, **options)) == list(range(6))
    assert caplog.text.count("for DataLoader worker 0. It was reading indices 4, 5.") == 1


def test_a_timeout_still_ends_a_wait_that_was_logged_as_a_stall(monkeypatch, caplog):
    monkeypatch.setattr(schedule, "_STALL_SECONDS", 0.05)
    loader = sn.DataLoader(samples.Sleeping(2, 0, 30), num_workers=1, timeout=0.2)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds, waiting for worker 0"):
        list(loader)
    assert "next() has waited" in caplog.text
