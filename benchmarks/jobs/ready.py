"""What `next()` costs when a batch is waiting. The step is long enough for all to keep up."""

import queue
import threading
import time
from functools import partial
from itertools import count

from benchmarks import peers
from benchmarks.job import Job, epochs_of

job = Job(
    title="next() with a batch ready, after a step of 3 ms that does not hold the GIL",
    items=100,
    count=lambda batch: 1,
    describe=lambda batch: f"{len(batch)} items",
    expected="32 items",
    workers=[1],
    step=partial(time.sleep, 0.003),
)


def make_batch(index):
    time.sleep(0.001)  # So that no loader can hand over many batches at once.
    return [index] * 32


def ours(depth, _, workers):
    import spdl_nodes as sn

    return sn.source(range(job.items)).map(make_batch).prefetch(depth).__iter__


def bare(depth, _, workers):
    batches = queue.Queue(depth)

    def fill():
        for index in count():
            batches.put(make_batch(index))

    threading.Thread(target=fill, daemon=True).start()
    return epochs_of(job.items, iter(batches.get, None))


for depth in (2, 16):
    job.loader(f"spdl_nodes-{depth}", imports=peers.OURS)(partial(ours, depth))
    job.loader(f"bare-queue-{depth}", imports=["torch"])(partial(bare, depth))


@job.loader("dataloader", imports=peers.DATALOADER)
def dataloader(_, workers):
    return epochs_of(job.items, peers.dataloader(make_batch, workers))
