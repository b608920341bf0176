"""A CSV file's rows in order, as typed dicts."""

import csv

from benchmarks.text_rows import BATCH, OURS, arrow_batches, batched, hugging_face, rows_job

NAME = "rows.csv"
job = rows_job("CSV -> dicts with an int and a float, in order", NAME, rows=100_000, words=8)


def ours(data, workers, **options):
    import spdl_nodes as sn

    rows = sn.read_csv(data / NAME, types={"id": int, "score": float}, **options)
    return rows.batch(BATCH).__iter__


job.loader("spdl_nodes", imports=OURS)(ours)


@job.loader("spdl_nodes-streamed", imports=OURS)
def ours_streamed(data, workers):
    return ours(data, workers, indexed=False)


@job.loader("python-loop")
def python_loop(data, workers):
    def rows():
        with open(data / NAME, encoding="utf-8", newline="") as file:
            next(reader := csv.reader(file))  # It is twice as fast as a DictReader.
            for number, user, text, score in reader:
                yield {"id": int(number), "user": user, "text": text, "score": float(score)}

    return lambda: batched(rows())


@job.loader("datasets-streaming", imports=("datasets",))
def streaming(data, workers):
    rows = hugging_face(data / NAME, data / "cache", streaming=True, keep_default_na=False)
    return lambda: arrow_batches(rows)
