"""The example learns, and the benchmark's loaders do the same work."""

import math
import runpy
from pathlib import Path

import torch

from benchmarks.jobs import parquet


def test_the_recommender_learns(tmp_path, set_torch_threads):
    set_torch_threads(1)  # On a busy machine, torch's threads spin for each other.
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "recommender.py"))
    example["write_clicks"](tmp_path, days=3, rows=2000)
    loss = example["main"]([str(tmp_path), "--batch-size", "128", "--buckets", "400"])
    assert loss < 0.9 * math.log(2)  # About half of the rows are clicks.


def test_the_benchmarks_loaders_agree(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "GROUP_ROWS", 50)
    parquet.write_clicks(tmp_path, files=1)

    def totals(batches):
        sums = [
            [b["label"].sum(), b["dense"].sum(), b["ids"].numel(), len(b["history"]["values"])]
            for b in batches
        ]
        return torch.tensor(sums).sum(0)

    ours = totals(parquet.ours(tmp_path, 1)())
    assert torch.allclose(ours, totals(parquet.bare_loop(tmp_path, 1)()))
    assert torch.allclose(ours, totals([parquet.collate_rows(parquet.rows_of(tmp_path, 0, 1))]))
