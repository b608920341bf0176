"""A JSON Lines file's documents in order."""

import json

from benchmarks.text_rows import BATCH, OURS, arrow_batches, batched, hugging_face, rows_job

NAME = "rows.jsonl"
job = rows_job("JSONL of 1 KB documents -> dicts, in order", NAME, rows=40_000, words=150)


def ours(data, workers, **options):
    import spdl_nodes as sn

    return sn.read_jsonl(data / NAME, **options).batch(BATCH).__iter__


job.loader("spdl_nodes", imports=OURS)(ours)


@job.loader("spdl_nodes-streamed", imports=OURS)
def ours_streamed(data, workers):
    return ours(data, workers, indexed=False)


@job.loader("python-loop")
def python_loop(data, workers):
    def epoch():
        with open(data / NAME, encoding="utf-8") as file:
            yield from batched(map(json.loads, file))

    return epoch


@job.loader("datasets-streaming", imports=("datasets",))
def streaming(data, workers):
    rows = hugging_face(data / NAME, data / "cache", streaming=True)
    return lambda: arrow_batches(rows)
