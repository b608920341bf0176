"""What the jobs that read rows of text share: their files, and their loaders' set-ups."""

import csv
import json
import os
import random
from itertools import islice

from benchmarks.job import Job

BATCH = 500
OURS = ("torch", "spdl_nodes.sources.csv_files", "spdl_nodes.sources.json_files")
KINDS = "id: int, user: str, text: str, score: float"


def rows_job(title, name, rows, words):
    """Return a job whose batches are lists of dicts, read from one file of about `words` a row."""

    def make_data(folder):
        rng = random.Random(0)
        known = ["".join(rng.choices("etaoinshrd", k=rng.randint(2, 9))) for _ in range(5000)]
        known[:4] = "so,", '"no"', "café", "end.\n"
        table = (
            {
                "id": number,
                "user": rng.choice(known[4:]),
                "text": " ".join(rng.choices(known, k=rng.randint(1, 2 * words))),
                "score": round(rng.random(), 4),
            }
            for number in range(rows)
        )
        with open(folder / name, "w", encoding="utf-8", newline="") as file:
            if name.endswith(".csv"):
                writer = csv.DictWriter(file, ["id", "user", "text", "score"])
                writer.writeheader()
                writer.writerows(table)
            else:
                file.writelines(json.dumps(row) + "\n" for row in table)

    def describe(batch):
        kinds = ", ".join(f"{key}: {type(value).__name__}" for key, value in batch[0].items())
        return f"{len(batch)} of {kinds}"

    return Job(title, rows, f"{BATCH} of {KINDS}", describe, make_data=make_data, workers=[1])


def batched(rows):
    rows = iter(rows)
    while batch := list(islice(rows, BATCH)):
        yield batch


def hugging_face(path, cache, **options):
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    load = datasets.Dataset.from_csv if path.suffix == ".csv" else datasets.Dataset.from_json
    return load(str(path), cache_dir=str(cache), **options)


def arrow_batches(dataset):
    """This is several times faster than iterating over its rows."""
    return (table.to_pylist() for table in dataset.with_format("arrow").iter(BATCH))
