"""Moving large tensors out of worker processes. The consumer reads a value from each page."""

from benchmarks import peers
from benchmarks.job import Job, epochs_of

SHAPE = (64, 3, 228, 228)
PAGE = 1024  # Floats.


def read_pages(batch):
    batch.view(-1)[::PAGE].numpy().sum()
    return 1


job = Job(
    title="40 MB batches from worker processes",
    items=32,
    count=read_pages,
    describe=lambda batch: f"{batch.dtype} {tuple(batch.shape)}",
    expected=f"torch.float32 {SHAPE}",
    workers=[2],
)


def make_batch(index):
    import torch

    return torch.full(SHAPE, float(index))


def stack_batch(index):
    """In a DataLoader worker, `default_collate` stacks straight into shared memory."""
    import torch

    return torch.utils.data.default_collate([torch.full(SHAPE[1:], float(index))] * SHAPE[0])


def ours(function, workers):
    import spdl_nodes as sn

    return sn.source(range(job.items)).map(function, workers=workers, backend="process").prefetch()


@job.loader("spdl_nodes", imports=peers.OURS)
def ours_whole(_, workers):
    return ours(make_batch, workers).__iter__


@job.loader("spdl_nodes-collate", imports=peers.OURS)
def ours_stacked(_, workers):
    return ours(stack_batch, workers).__iter__


@job.loader("dataloader", imports=peers.DATALOADER)
def dataloader(_, workers):
    return epochs_of(job.items, peers.dataloader(make_batch, workers))


@job.loader("dataloader-collate", imports=peers.DATALOADER)
def dataloader_stacked(_, workers):
    return epochs_of(job.items, peers.dataloader(stack_batch, workers))
