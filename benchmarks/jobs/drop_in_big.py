"""Large samples, stacked by `default_collate`. The consumer reads a value from each page."""

from benchmarks.drop_in import add_loaders
from benchmarks.job import Job
from benchmarks.jobs.big_batches import SHAPE, read_pages

job = Job(
    title="40 MB batches",
    items=32,
    count=read_pages,
    describe=lambda batch: f"{batch.dtype} {tuple(batch.shape)}",
    expected=f"torch.float32 {SHAPE}",
    workers=[2],
)


class Planes:
    def __len__(self):
        return job.items * SHAPE[0]

    def __getitem__(self, index):
        import torch

        return torch.full(SHAPE[1:], float(index))


add_loaders(job, Planes, batch_size=SHAPE[0])
