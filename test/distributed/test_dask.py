"""A stage on a Dask cluster, on loopback."""

import os
import signal
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import numpy as np
import plain
import pytest
from distributed import Client, KilledWorker, LocalCluster
from graphs import eventually, indexed, notes, pull


@contextmanager
def two_workers():
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"allowed_failures": 1, "dashboard_address": "127.0.0.1:0"}
    with (
        mock.patch.dict(os.environ),  # Dask sets PYTHONHASHSEED and OMP_NUM_THREADS here too.
        dask.config.set({"distributed.worker.profile.enabled": False}),  # It can hang Python 3.11.
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.wait_for_workers(2)
        # On a busy machine, Dask's restart of a dead worker can fail, so none is restarted.
        for nanny in cluster.workers.values():
            nanny.close_gracefully()
        yield client


@pytest.fixture(scope="module")
def client():
    with two_workers() as client:
        yield client


@pytest.fixture
def doomed():
    """A cluster of its own, for a test that kills workers."""
    with two_workers() as client:
        yield client


def on(client):
    return {"backend": client.get_executor(), "workers": 4}


def test_order_draws_errors_and_state_are_as_inline(client):
    def build(**options):
        node = indexed(range(40)).shuffle().map(plain.fail_on_fives, on_error="skip", **options)
        return node.random_map(plain.draw, **options)

    node, again = build(**on(client)), build(**on(client))
    first = pull(node, 9)
    again.load_state_dict(node.state_dict())
    assert first + list(again) == list(build())
    with pytest.raises(plain.Detailed) as caught:
        list(indexed(range(9)).map(plain.raise_detailed, **on(client)))
    assert caught.value.code == 42 and "position 5" in notes(caught)


def test_a_stage_fills_the_cluster_by_default(client, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000")  # This rank has one CPU of its own.
    node = indexed(range(4)).map(plain.pid, backend=client.get_executor())
    assert os.getpid() not in list(node) and node.stats().stages[0].workers == 4


def test_a_lost_worker_loses_no_item(doomed, tmp_path):
    table, fuse = np.arange(100_000), tmp_path / "fuse"  # Too large to go with every task.
    fuse.touch()

    def look_up(x):
        if x == 30 and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return table[x]

    assert list(indexed(range(60)).map(look_up, **on(doomed))) == list(range(60))
    assert not fuse.exists()


def test_an_item_that_kills_every_worker_is_an_error(doomed):
    with pytest.raises(KilledWorker) as caught:
        list(indexed([7]).map(lambda _: os.kill(os.getpid(), signal.SIGKILL), **on(doomed)))
    assert "on 7" in notes(caught)


def test_a_closed_client_is_an_error_and_leaves_no_tasks(client):
    with Client(client.scheduler.address, set_as_default=False) as own:
        node = indexed(range(10**4)).map(plain.jitter, **on(own))
        next(node)
    with pytest.raises(Exception, match=r"cancelled|closed"):
        list(iter(node.__next__, None))
    eventually(lambda: not any(client.processing().values()))


def test_the_example(client, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    import cloudpickle
    import dask_map

    cloudpickle.register_pickle_by_value(sys.modules["dask_map"])  # As a script's functions go.
    dask_map.run(client)
    assert "256 of 256" in capsys.readouterr().out
