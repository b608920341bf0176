"""What the engine costs for each item, when the work itself costs nothing."""

from functools import partial

from benchmarks import peers
from benchmarks.job import Job, epochs_of

BATCH = 32
job = Job(
    title="range -> map -> batches of 32",
    items=400 * BATCH,
    describe=lambda batch: f"{len(batch)} items",
    expected=f"{BATCH} items",
    workers=[2],
)
in_epochs = partial(epochs_of, job.items // BATCH)


def add_one(x):
    return x + 1


def add_one_to_each(batch):
    return [add_one(x) for x in batch]


@job.loader("spdl_nodes", imports=peers.OURS)
def ours(_, workers):
    import spdl_nodes as sn

    return sn.source(range(job.items)).map(add_one, workers=workers).batch(BATCH).__iter__


@job.loader("dataloader", imports=peers.DATALOADER)
def dataloader(_, workers):
    return in_epochs(peers.dataloader(add_one, workers, BATCH))


def torchdata(_, workers, **options):
    import torchdata.nodes as tn

    return in_epochs(tn.Batcher(peers.torchdata(add_one, workers, **options), BATCH))


job.loader("torchdata-nodes", imports=peers.TORCHDATA)(torchdata)
job.loader("torchdata-nodes-prebatch", imports=peers.TORCHDATA)(partial(torchdata, prebatch=1024))


@job.loader("grain", imports=peers.GRAIN)
def grain(_, workers):
    items = peers.grain_threads(peers.grain_items().map(add_one), workers)
    return in_epochs(items.batch(BATCH, batch_fn=list))


@job.loader("grain-batch-first", imports=peers.GRAIN)
def grain_batch_first(_, workers):
    batches = peers.grain_items().batch(BATCH, batch_fn=list).map(add_one_to_each)
    return in_epochs(peers.grain_threads(batches, workers))


@job.loader("spdl", imports=peers.SPDL)
def spdl(_, workers):
    def stages(source):
        return source.pipe(add_one, concurrency=workers).aggregate(BATCH)

    return in_epochs(peers.spdl(stages, workers))


@job.loader("spdl-batch-first", imports=peers.SPDL)
def spdl_batch_first(_, workers):
    """Batches straight from the source, which is faster still than aggregating first."""
    batches = (range(start, start + BATCH) for start in range(0, peers.ENDLESS, BATCH))

    def stages(source):
        return source.pipe(add_one_to_each, concurrency=workers)

    return in_epochs(peers.spdl(stages, workers, batches))
