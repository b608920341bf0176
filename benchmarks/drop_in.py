"""Jobs in which only the DataLoader's import changes.

`python -m benchmarks.drop_in` compares the two without workers. They differ by less there than two
processes do, so they take short turns in one.
"""

from statistics import median
from time import perf_counter

from benchmarks.job import Job, load_job

INLINE_JOBS = ("drop_in_tiny", "drop_in_short", "drop_in_python")
TURN_SECONDS, JOB_SECONDS = 0.02, 8


def add_loaders(job: Job, make_dataset, threads: bool = True, **arguments) -> None:
    def build(kind, workers, **options):
        if not workers:
            return kind(make_dataset(), **arguments).__iter__
        options = {"persistent_workers": True, **options, **arguments}
        return kind(make_dataset(), num_workers=workers, **options).__iter__

    def add_ours(name, **options):
        @job.loader(name, imports=("torch", "spdl_nodes.dataloader.loader"))
        def ours(_, workers):
            import spdl_nodes as sn

            return build(sn.DataLoader, workers, **options)

    add_ours("spdl_nodes")
    if threads:
        add_ours("spdl_nodes-threads", worker_method="thread")

    @job.loader("dataloader", imports=("torch",))
    def stock(_, workers):
        from torch.utils.data import DataLoader

        return build(DataLoader, workers)


def labelled_rows(count: int):
    import torch

    return torch.utils.data.TensorDataset(torch.rand(count, 8), torch.arange(count))


def rows_job(title: str, items: int) -> Job:
    return Job(
        title=title,
        items=items,
        count=lambda batch: len(batch[0]),
        describe=lambda batch: f"{batch[0].dtype} {tuple(batch[0].shape)}",
        expected="torch.float32 (32, 8)",
        workers=[2],
    )


def endless(epochs):
    while True:
        yield from epochs()


def seconds_a_batch(batches) -> float:
    started, count = perf_counter(), 0
    while (seconds := perf_counter() - started) < TURN_SECONDS:
        count += 1
        next(batches)
    return seconds / count


def main() -> None:
    for name in INLINE_JOBS:
        loaders = load_job(name).loaders
        names = "spdl_nodes", "dataloader"
        ours, stock = (endless(loaders[each].build(None, 0)) for each in names)
        ratios, deadline = [], perf_counter() + JOB_SECONDS
        while perf_counter() < deadline:
            ratios.append(seconds_a_batch(stock) / seconds_a_batch(ours))
        print(f"{name}: {median(ratios):.2f}x torch's speed, the median of {len(ratios)} turns")


if __name__ == "__main__":
    main()
