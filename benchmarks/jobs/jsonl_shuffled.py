"""A JSON Lines file's documents in a new order each epoch, without loading the file."""

import json
import os
import random
from itertools import accumulate

from benchmarks.text_rows import BATCH, OURS, arrow_batches, batched, hugging_face, rows_job

NAME = "rows.jsonl"
job = rows_job("JSONL of 1 KB documents -> dicts, fully shuffled", NAME, rows=40_000, words=150)


@job.loader("spdl_nodes", imports=OURS)
def ours(data, workers):
    import spdl_nodes as sn

    return sn.read_jsonl(data / NAME).shuffle().batch(BATCH).__iter__


@job.loader("python-offsets")
def python_offsets(data, workers):
    """It keeps each line's offset, and the whole order, in memory."""
    with open(data / NAME, "rb") as file:
        offsets = list(accumulate(map(len, file), initial=0))

    def rows():
        order = list(range(job.items))
        random.shuffle(order)
        with open(data / NAME, "rb") as file:
            for at in order:
                line = os.pread(file.fileno(), offsets[at + 1] - offsets[at], offsets[at])
                yield json.loads(line.decode())

    return lambda: batched(rows())


def to_arrow(data, folder):
    hugging_face(data / NAME, data / "cache").save_to_disk(str(folder / "arrow"))


@job.loader("datasets-arrow", imports=("datasets",), convert=to_arrow)
def converted(folder, workers):
    """It reads its own copy of the data, which is parsed already."""
    import datasets

    rows = datasets.load_from_disk(str(folder / "arrow"))
    return lambda: arrow_batches(rows.shuffle(keep_in_memory=True))
