"""Hugging Face `datasets` objects and Arrow tables as sources. It imports neither library."""

import copy
import re
import sys
from bisect import bisect_right
from collections.abc import Collection, Generator, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.engine.readers import Read
from spdl_nodes.io._arrow import RecordBatch, is_table, joined
from spdl_nodes.io._loaded import is_instance

#: The steps of an `IterableDataset` whose own state loses nothing. A shuffle's drops its buffer.
_EXACT_STEPS = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
#: The first version whose states have been checked at every place, also after a resume.
_EXACT_SINCE = (5, 2)
_SNAPSHOT_EVERY = 1024


def is_hf_dataset(value: object) -> bool:
    return is_instance(value, "datasets", "Dataset")


def is_hf_stream(value: object) -> bool:
    return is_instance(value, "datasets", "IterableDataset")


def refuse_splits(value: Any) -> None:
    if any(is_instance(value, "datasets", f"{kind}DatasetDict") for kind in ("", "Iterable")):
        raise TypeError(
            f"this dataset has the splits {describe(list(value))}; pass one, as in dataset['train']"
        )


class StoredRows:
    """The rows of a `Dataset` or an Arrow table as they are stored, without formats or decoders."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.is_reordered = not is_table(data) and data._indices is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredRows, (self._data,)

    def table(self) -> Any:
        """Return all that is stored, before any `select` or `shuffle`."""
        import pyarrow as pa

        return pa.table(self._data) if is_table(self._data) else self._data.data.table

    @cached_property
    def _layout(self) -> tuple[list[RecordBatch], list[int], Any]:
        batches = [batch for batch in self.table().to_batches() if len(batch)]
        order = self._data._indices.column(0).to_numpy() if self.is_reordered else None
        return batches, list(accumulate(map(len, batches), initial=0)), order

    def _row(self, index: int) -> RecordBatch:
        batches, starts, order = self._layout
        place = index if order is None else order.item(index)
        number = bisect_right(starts, place) - 1
        return batches[number].slice(place - starts[number], 1)

    def take(self, indices: Iterable[int]) -> RecordBatch:
        """Arrow's own `take` would first copy a chunked table, however large, into one piece."""
        import pyarrow as pa

        return pa.concat_batches(list(map(self._row, indices)))

    def __getitem__(self, index: int) -> Any:
        return self._row(index).to_pylist()[0]

    def __getitems__(self, indices: list[int]) -> Any:
        return joined(list(map(self._row, indices))).to_pylist()


def quick_rows(data: Any) -> Any:
    """Return what reads many rows of a table or a `Dataset` at once, if that can be done."""
    if is_table(data):
        return StoredRows(data)
    if type(data).__module__ != "datasets.arrow_dataset":  # A subclass may give other rows.
        return None
    form, decoded = data.format, data.features._column_requires_decoding
    if any(decoded.values()):
        return None
    if form["type"] in (None, "python") and form["columns"] == data.column_names:
        return StoredRows(data)
    # A transform of the user's might treat the rows of one call alike.
    return data if form["type"] in ("numpy", "torch") else None


class ReadRows(Read):
    """Reads a batch of rows in one call."""

    def read_run(
        self, indices: Sequence[int], dropped: Collection[str]
    ) -> tuple[list[Any], Exception | None]:
        with suppress(Exception):  # One by one, the error comes in its place.
            return self.dataset.__getitems__(list(indices)), None
        rows: list[Any] = []
        try:
            rows.extend(map(self, indices))
        except Exception as error:
            return rows, error
        return rows, None


def stream_from(
    dataset: Any, epoch: int, count: int, snapshot: list[Any] | None
) -> Generator[tuple[Any, Any], None, None]:
    """Yield the items of an `IterableDataset` after the first `count`, each with a snapshot.

    That is None, or an earlier count and the dataset's state at it.
    """
    twin = object.__new__(type(dataset))  # `copy.copy` would share its attributes.
    steps: set[str] = set()
    vars(twin).update(vars(dataset), _epoch=epoch, _starting_state_dict=None)
    twin._ex_iterable = _own_steps(dataset._ex_iterable, steps)
    version = tuple(map(int, re.findall(r"\d+", sys.modules["datasets"].__version__)[:2]))
    is_exact = steps <= _EXACT_STEPS and version >= _EXACT_SINCE
    passed = count
    if snapshot and is_exact:
        twin.load_state_dict(copy.deepcopy(snapshot[1]))
        passed -= snapshot[0]
    items = iter(twin)
    if passed and not any(True for _ in islice(items, passed - 1, passed)):
        raise StateMismatch(f"the dataset ended before item {count}, where the state is")
    for number, item in enumerate(items, count + 1):
        if is_exact and not number % _SNAPSHOT_EVERY:
            snapshot = [number, twin.state_dict()]
        yield item, snapshot


def _own_steps(step: Any, kinds: set[str]) -> Any:
    """Copy the chain of steps, in which `datasets` keeps its place, and note their kinds."""
    step = copy.copy(step)
    kinds.add(type(step).__name__)
    if hasattr(step, "ex_iterable"):
        step.ex_iterable = _own_steps(step.ex_iterable, kinds)
    if hasattr(step, "ex_iterables"):
        step.ex_iterables = [_own_steps(each, kinds) for each in step.ex_iterables]
    return step
