"""The cost of starting an epoch, with workers that last."""

from benchmarks.drop_in import add_loaders, labelled_rows, rows_job

job = rows_job("Epochs of 4 batches, with persistent workers", 128)
add_loaders(job, lambda: labelled_rows(job.items), batch_size=32, shuffle=True)
