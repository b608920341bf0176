"""Jobs in which only the DataLoader's import changes."""

from benchmarks.job import Job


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
