"""What a job of many ranks pays for its data. Run `python -m benchmarks.ranks`."""
