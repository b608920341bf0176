"""One module a job. Each defines `job`, a `benchmarks.job.Job`, and is found by its file name."""
