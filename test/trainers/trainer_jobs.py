"""Real jobs of several ranks, each of which runs many scenarios, and the data they train on."""

import multiprocessing
import os
import pickle
import signal
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import spdl_nodes as sn


def sample(number):
    x = torch.sin(torch.arange(1, 4) * float(number + 1))
    return {"id": number, "x": x, "labels": x.sum(0, keepdim=True)}


def augmented(item, rng):
    return {**item, "x": item["x"] + float(rng.random()) / 10}


def is_kept(number):
    """It keeps fewer odd numbers than even ones, so that ranks come out uneven."""
    return number % 6 != 1


def finish(numbers, size):
    return numbers.map(sample).random_map(augmented).batch(size).collate().prefetch(2)


def indexed(count=19, size=4):
    return finish(sn.source(range(count)).shuffle(seed=1), size)


def streamed(count=23, size=4):
    numbers = sn.source(lambda: iter(range(count))).shuffle(seed=1, buffer=8)
    return finish(numbers.filter(is_kept), size)


def in_order(numbers, size):
    return numbers.map(sample).batch(size).collate()


def linear():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def flat(batches):
    return [number for batch in batches for number in batch]


class Failed(str):
    pass


class Outcome:
    """What the scenarios returned, by name: a list with each rank's value."""

    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, name):
        files = sorted(self.folder.glob(f"{name}.rank*"))
        assert files, f"{name} did not run:\n{(self.folder / 'output.txt').read_text()[-5000:]}"
        values = [pickle.loads(file.read_bytes()) for file in files]
        for value in values:
            assert not isinstance(value, Failed), value
        return values


def job(ranks, folder, *scenarios):
    """Run `scenario(folder)` on each rank. They are forked, since the imports take seconds."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    started = [
        fork.Process(target=_run_rank, args=(rank, ranks, port, folder, scenarios))
        for rank in range(ranks)
    ]
    for process in started:
        process.start()
    for process in started:
        process.join()


def _run_rank(rank, ranks, port, folder, scenarios):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in {**place, **address}.items()})
    dist.init_process_group("gloo", timeout=timedelta(seconds=90))
    for scenario in scenarios:
        name = scenario.__name__
        try:
            value = scenario(folder)
        except Exception:
            value = Failed(traceback.format_exc())
            print(name, value, flush=True)
        record(folder, name, value, rank)
        if isinstance(value, Failed):  # The ranks are out of step now.
            os._exit(1)
    if dist.is_initialized():
        dist.barrier()
    os._exit(0)


def named(name, scenario):
    scenario.__name__ = name
    return scenario


def record(folder, name, value, rank):
    (folder / f"{name}.rank{rank}").write_bytes(pickle.dumps(value))


def die(folder, name, value):
    """Record `value`, and end all ranks as a scheduler would."""
    record(folder, name, value, dist.get_rank())
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def error_of(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (ValueError, RuntimeError, sn.StateMismatch) as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def global_batches(ranks):
    """Return the sorted samples of each step, from each rank's list of batches."""
    return [sorted(flat(step)) for step in zip(*ranks, strict=True)]
