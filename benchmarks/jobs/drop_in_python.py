"""Samples that hold the GIL, so that both loaders have the same work to wait for."""

from benchmarks.drop_in import add_loaders, rows_job

job = rows_job("About 0.3 ms of pure Python a sample, in batches of 32", 2048)


class Sums:
    def __len__(self):
        return job.items

    def __getitem__(self, index):
        import torch

        total = sum(number * number % 7 for number in range(index, index + 6000))
        return torch.full((8,), float(total)), index


add_loaders(job, Sums, threads=False, batch_size=32, shuffle=True)
