"""Operations that call a user's function on each item."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, TypeVar

from torch.utils.data import default_collate

from spdl_nodes.engine.chunk import MAX_CHUNK, Chunk, Cursor, Entry, Mark, Sizer, chunked, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, escaped_stop
from spdl_nodes.engine.failures import Tally
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.options import Options, Settings
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import child_position, first_position, hashes, position_array
from spdl_nodes.engine.unordered import Unordered
from spdl_nodes.engine.window import Result
from spdl_nodes.engine.work import Failed, Fused, Work
from spdl_nodes.nodes.fields.checks import as_function
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import own_time
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation, checked_seed
from spdl_nodes.nodes.staged import Staged

T = TypeVar("T", covariant=True)


class Transform(Staged[T]):
    _work_kind: Literal["map", "filter", "flat_map"] = "map"
    _passes_rng = False
    _chunk_limit = MAX_CHUNK
    _work: Work

    def __init__(self, node: Node[Any], function: Any, options: Options) -> None:
        function = as_function(function)
        if not callable(function) and not hasattr(function, "__getitem__"):
            raise TypeError(
                f"{self._kind} takes a function or an object with __getitem__, "
                f"got {describe(function)}"
            )
        name = getattr(_unwrapped(function), "__name__", type(function).__name__)
        super().__init__(node, Settings.of(options), name, self._work_kind == "map")
        self._function = function if callable(function) else function.__getitem__
        self._is_async = _is_async(self._function)
        backend = self._settings.backend
        if self._is_async and backend != "thread":
            raise ValueError(f"an async function runs on the event loop, not backend={backend!r}")
        if self._passes_rng and backend == "interpreter":
            raise ValueError("random_map needs NumPy, which backend='interpreter' cannot import")

    def _arguments(self) -> dict[str, Any]:
        return {} if self._settings.ordered else {"ordered": False}

    def _bind(self, run: Run) -> None:
        settings = self._settings
        if isinstance(self.input, Map) and self.input._fuses_into(settings):
            self.input._read = Fused(self.input._name, self.input._work)
        self._reads = self._workers_read() and not self._is_async
        self._work = Work(
            self._name,
            self._function,
            self._work_kind,
            self.input._read if self._reads else None,
            settings.key,
            settings.tolerated,
            self._passes_rng,
            reseeds=settings.in_processes(),
            drains=bool(settings.worker_count() or settings.timeout or self._is_async),
        )
        self._make_stage(self._work, is_async=self._is_async, chunk_limit=self._chunk_limit)

    def _keys(
        self, source: Operation[Any], epoch: Epoch, cursor: Cursor, indices: Indices | None
    ) -> Iterator[Chunk]:
        """Return what the work takes: items or their keys, paired with seeds if it needs them."""
        chunks = (source._stream if self._reads else source._open)(epoch, cursor, indices)
        if not self._work.takes_seeds:
            return chunks
        return map(partial(_with_seeds, self._random_key(epoch)), chunks)

    def _results(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Result]:
        if self._settings.ordered or epoch.needs_order or indices is not None:
            keys = self._keys(self.input, epoch, cursor, indices)
            return self._stage.results(keys, epoch, ordered=True)
        book = Unordered(self._key, cursor)
        keys = book.undelivered(self._keys(self.input, epoch.in_order(), cursor, None))
        return book.with_cursors(self._stage.results(keys, epoch, ordered=False))

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        results = self._results(epoch, cursor, indices)
        return self._hooked(self._settled(results, self._tally(epoch, cursor), epoch), epoch)

    def _settled(self, results: Iterator[Result], tally: Tally, epoch: Epoch) -> Iterator[Chunk]:
        for chunk, outcome in results:
            yield from tally.settle(chunk, outcome, self._redrawing(tally, epoch, chunk.positions))
            del chunk, outcome
        tally.finish()

    def _attempt(self, source: Operation[Any], epoch: Epoch, indices: Indices) -> Result:
        return next(self._stage.results(self._keys(source, epoch, {}, indices), epoch, True))


def _with_seeds(key: int, chunk: Chunk) -> Chunk:
    seeds = hashes(key, position_array(chunk.positions)).tolist()
    return chunk.holding(list(zip(chunk.items, seeds, strict=True)))


def _unwrapped(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def _is_async(function: Any) -> bool:
    function = _unwrapped(function)
    return any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (function, type(function).__call__)
    )


class Map(Transform[T]):
    _kind = "map"

    def _fuses_into(self, later: Settings) -> bool:
        own = self._settings
        simple = own.ordered and own.on_error == "raise" and own.timeout is later.timeout is None
        same = own.backend == later.backend == "process" and own.workers == later.workers
        return simple and same and own.in_processes()

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        if self._read is not None:  # The next stage does this one's work.
            return self._keys(self.input, epoch, cursor, indices)
        return super()._stream(epoch, cursor, indices)


class RandomMap(Map[T]):
    _kind = "random_map"
    _passes_rng = _draws = True

    def __init__(
        self, node: Node[Any], function: Any, seed: int, salt: str | None, options: Options
    ) -> None:
        super().__init__(node, function, options)
        self._seed, self._salt = checked_seed(seed), salt

    def _arguments(self) -> dict[str, Any]:
        return {**self._seed_arguments(), **super()._arguments()}


class Collate(Map[T]):
    _kind = "collate"

    def __init__(self, node: Node[Any], function: Any, options: Options) -> None:
        super().__init__(node, default_collate if function is None else function, options)

    def _settled(self, results: Iterator[Result], tally: Tally, epoch: Epoch) -> Iterator[Chunk]:
        batched = any(self._kinds[kind] for kind in ("batch", "bucket", "group_by"))
        return super()._settled(results if batched else map(_hinted, results), tally, epoch)


def _hinted(result: Result) -> Result:
    outcome = result[1]
    for offset in outcome.failed:
        if (failed := outcome.outputs[offset]).item is not None:
            failed.error.add_note("collate takes a list of samples; is .batch(size) missing?")
    return result


class Filter(Transform[T]):
    _kind = _work_kind = "filter"

    def _settled(self, results: Iterator[Result], tally: Tally, epoch: Epoch) -> Iterator[Chunk]:
        for chunk in super()._settled(results, tally, epoch):
            kept = chunk.pick([offset for offset, box in enumerate(chunk.items) if box])
            if kept or not chunk:
                yield kept.holding([box[0] for box in kept.items])


class FlatMap(Transform[T]):
    """Its cursor is that before the item being expanded, and how many outputs of it were taken."""

    _kind = "flat_map"
    _work_kind = "flat_map"
    _replays = _expands = True
    _keeps_positions = False

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        ordered = self._settings.ordered
        results = self._results(epoch.in_order() if ordered else epoch, cursor, None)
        chunks = _Expansion(self, self._tally(epoch, cursor), cursor).run(results)
        # An inline generator does its work only as it is read.
        chunks = own_time(chunks, self._stage.stats, self._run, counts_items=False)
        return self._hooked(chunks, epoch)

    def _child_position(self, position: Any, index: int) -> Any:
        return child_position(position, index)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        cursor, begun = super()._take_over(handover, cursors), dict[int, int]()
        for pairs in saved_under(self._key, cursors):
            for place, taken in pairs:
                begun[place] = max(taken, begun.get(place, 0))
        if not self.input._positions_hold(handover):
            handover.repeats(sum(begun.values()), self)
            return cursor
        own = [[place, taken] for place, taken in begun.items() if self.input._may_give(place)]
        return {**cursor, self._key: own}

    def _positions_hold(self, handover: Handover) -> bool:
        return self.input._positions_hold(handover)


class _Expansion:
    def __init__(self, node: FlatMap[Any], tally: Tally, cursor: Cursor) -> None:
        self._node, self._tally = node, tally
        self._before: Mark = lambda: cursor
        # By position, because out of order any item may come first after a resume.
        self._begun: dict[int, int] = dict(cursor.get(node._key, ()))

    def run(self, results: Iterator[Result]) -> Iterator[Chunk]:
        sizer = Sizer()
        for chunk, outcome in results:
            yield from chunked(self._outputs(chunk, outcome.outputs), sizer) if chunk else [chunk]
        self._tally.finish()

    def _outputs(self, chunk: Chunk, outputs: list[Any]) -> Iterator[Entry]:
        node, tally = self._node, self._tally
        for (key, position, after), values in zip(entries([chunk]), outputs, strict=True):
            place = first_position(position)
            skipped = self._begun.pop(place, 0)
            saved = {tally.key: [tally.failed, tally.seen]} if tally.tolerant else {}
            others = [list(pair) for pair in self._begun.items()]
            cursor_at = partial(_expanding, self._before, saved, node._key, others, place)
            if not isinstance(values, Failed):
                try:
                    for index, value in enumerate(values):
                        if index >= skipped:
                            child = node._child_position(position, index)
                            yield value, child, partial(cursor_at, index + 1)
                except Exception as error:
                    values = Failed(escaped_stop(error), node._work.identify_key(key))
            if isinstance(values, Failed):
                tally.count_failure(values, position)
            else:
                tally.count_success()
            self._before = after


def _expanding(
    before: Mark, saved: Cursor, key: str, others: list[list[int]], place: int, taken: int
) -> Cursor:
    return {**before(), **saved, key: [*others, [place, taken]]}
