"""A trainer and a loader that both need the GIL all the time."""

from functools import partial

from benchmarks import peers
from benchmarks.job import Job, epochs_of


def spin(count):
    total = 0
    for number in range(count):
        total += number & 3
    return total


job = Job(
    title="a pure-Python step, and half as much pure-Python loading for each",
    items=40,
    count=lambda batch: 1,
    describe=lambda batch: type(batch).__name__,
    expected="int",
    workers=[1],
    step=partial(spin, 600_000),
)


def make_batch(index):
    return spin(300_000)


def ours(backend, _, workers):
    import spdl_nodes as sn

    return sn.source(range(job.items)).map(make_batch).prefetch(backend=backend).__iter__


job.loader("spdl_nodes-thread", imports=peers.OURS)(partial(ours, "thread"))
job.loader("spdl_nodes-process", imports=peers.OURS)(partial(ours, "process"))


@job.loader("dataloader", imports=peers.DATALOADER)
def dataloader(_, workers):
    return epochs_of(job.items, peers.dataloader(make_batch, workers))


@job.loader("no-loading", imports=["torch"])
def no_loading(_, workers):
    return partial(range, job.items)
