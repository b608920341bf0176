"""The loader's own cost: samples that take next to no time."""

from benchmarks.drop_in import add_loaders, labelled_rows, rows_job

job = rows_job("A TensorDataset of 8 floats and a label, in batches of 32", 32_000)
add_loaders(job, lambda: labelled_rows(job.items), batch_size=32, shuffle=True)
