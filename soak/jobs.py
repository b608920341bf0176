"""Each graph, with the lines that one epoch of it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from soak import graphs, model, observe


@dataclass(frozen=True)
class Job:
    build: Callable[[graphs.Setup], Any]
    observe: Callable[[Any], list[str]]
    expected: list[str]
    #: The writer of its files.
    data: str | None = None
    #: Whether an epoch's batches are the same in every run.
    is_repeatable: bool = True
    #: Whether its worker processes start without importing torch, which takes seconds.
    starts_quickly: bool = False
    #: Turns all that was observed in an epoch into lines.
    assemble: Callable[[list[str]], list[str]] = list


_IN_FOLDER = model.pictures(model.good(model.PICTURES))
_IN_SHARDS = model.pictures(model.good(model.CUT_AT))
_DOCUMENTS = [model.document(number) for number in model.good(model.DOCUMENTS)]
_ALL_NUMBERS = model.numbers(range(model.NUMBERS))
_GOOD_NUMBERS = model.numbers(model.good(model.NUMBERS))

JOBS = {
    job.build.__name__: job
    for job in [
        Job(graphs.folder, observe.pictures, _IN_FOLDER, "images"),
        Job(graphs.remote_folder, observe.pictures, _IN_FOLDER, "images"),
        Job(graphs.local_shards, observe.pictures, _IN_SHARDS, "shards"),
        Job(graphs.remote_shards, observe.pictures, _IN_SHARDS, "shards"),
        Job(graphs.cached_shards, observe.pictures, _IN_SHARDS, "shards"),
        Job(graphs.beton, observe.pictures, model.pictures(range(model.PICTURES)), "beton"),
        Job(graphs.split_text, observe.packed_text, _DOCUMENTS, "text", assemble=observe.documents),
        Job(
            graphs.remote_text, observe.packed_text, _DOCUMENTS, "text", assemble=observe.documents
        ),
        Job(graphs.parquet, observe.rows, model.rows(), "tables"),
        Job(graphs.remote_parquet, observe.rows, model.rows(), "tables"),
        Job(graphs.csv, observe.rows, model.rows(), "tables"),
        Job(graphs.audio, observe.recordings, model.recordings(), "audio"),
        Job(graphs.video, observe.videos, model.videos(), "video"),
        Job(graphs.merged, observe.numbers, _GOOD_NUMBERS, starts_quickly=True),
        Job(graphs.routed, observe.numbers, _GOOD_NUMBERS, starts_quickly=True),
        Job(
            graphs.unordered,
            observe.numbers,
            _GOOD_NUMBERS,
            is_repeatable=False,
            starts_quickly=True,
        ),
        Job(graphs.interleaved, observe.numbers, _ALL_NUMBERS, starts_quickly=True),
        Job(graphs.forked, observe.numbers, _ALL_NUMBERS, starts_quickly=True),
        Job(graphs.disk_cache, observe.numbers, _ALL_NUMBERS, starts_quickly=True),
        Job(graphs.subprocess, observe.numbers, _ALL_NUMBERS),
        Job(
            graphs.drop_in,
            observe.collated_numbers,
            _GOOD_NUMBERS,
            is_repeatable=False,
            starts_quickly=True,
        ),
        Job(graphs.drop_in_stream, observe.collated_numbers, _ALL_NUMBERS, starts_quickly=True),
    ]
}
