"""Jobs that only wait, as requests to a server do."""

import time
from functools import partial

from benchmarks import peers
from benchmarks.job import Job, epochs_of

IN_FLIGHT = 256
SECONDS = 0.02


def waiting_job(title):
    return Job(
        title=title,
        items=100 * IN_FLIGHT,
        count=lambda item: 1,
        describe=lambda item: type(item).__name__,
        expected="int",
        workers=[IN_FLIGHT],
        ideal=IN_FLIGHT / SECONDS,
    )


def add_thread_loaders(job, delay):
    """Register each library's thread pool, on a wait of `delay(item)` seconds."""
    in_epochs = partial(epochs_of, job.items)

    def wait(item):
        time.sleep(delay(item))
        return int(item)

    @job.loader("spdl_nodes", imports=peers.OURS)
    def ours(_, workers):
        import spdl_nodes as sn

        return in_epochs(sn.source(range(peers.ENDLESS)).map(wait, workers=workers))

    @job.loader("torchdata-nodes", imports=peers.TORCHDATA)
    def torchdata(_, workers):
        return in_epochs(peers.torchdata(wait, workers))

    @job.loader("grain", imports=peers.GRAIN)
    def grain(_, workers):
        return in_epochs(peers.grain_threads(peers.grain_items().map(wait), workers))

    @job.loader("spdl", imports=peers.SPDL)
    def spdl(_, workers):
        def stages(source):  # In order of completion, which is its fastest.
            return source.pipe(wait, concurrency=workers)

        return in_epochs(peers.spdl(stages, workers))
