"""`epoch_length`: epochs of a fixed size, cut from a stream that goes on across them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.handover import Cursors, Handover
from spdl_nodes.nodes.length import Counted, passes_over, shifted
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.rearranging import IndexMap

T = TypeVar("T", covariant=True)

# How far apart, in the input, the passes of a later `repeat` are.
_PASS_DISTANCE = 2**40
_START: dict[str, Any] = {"pass": 0, "count": 0, "input": {}}


class EpochLength(Counted[T]):
    """Epoch `e` is the items from `e * n` of the input's first epoch, repeated for ever."""

    _kind = "epoch_length"
    _least = 1
    _draws = True

    def _length(self) -> int:
        return self._count

    def _runs_ahead(self) -> bool:
        return self._indexed and super()._runs_ahead()

    def _carry(self, cursor: Cursor) -> Cursor:
        return {self._key: cursor[self._key]} if self._key in cursor else {}

    def _is_even(self) -> bool:
        return True

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if self._indexed:
            return super()._take_over(handover, cursors)
        saved = [(cursor or {}).get(self._key, _START) for cursor in cursors]
        passes, inputs = [each["pass"] for each in saved], [each["input"] for each in saved]
        first, cursor = handover.earliest_pass(self.input, passes, inputs)
        if max(passes) > first:
            handover.cannot_count("some ranks had begun another pass over their part")
        count = max(each["count"] for each in saved)
        return {self._key: {"pass": first, "count": count, "input": cursor}}

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        self._idle: _Ongoing | None = None

    def _mapping(self, epoch: Epoch) -> IndexMap:
        size = self.input._size()
        if not size:
            raise ValueError(f"epoch_length cannot draw on this, which is empty:\n{self.input!r}")
        return partial(shifted, -(-_PASS_DISTANCE // size) * size, epoch.number * self._count)

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        return self._ask(replace(epoch, number=0), cursor, indices, self._mapping(epoch))

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        saved = cursor.get(self._key, _START)
        start, stop = epoch.number * self._count, (epoch.number + 1) * self._count
        start = max(start, saved["count"])
        if start >= stop:
            return
        ongoing, self._idle = self._idle, None
        if ongoing is None or not ongoing.can_serve(epoch, saved["count"], start):
            ongoing = _Ongoing(self.input, self._key, epoch, saved)
        while ongoing.count < stop:
            first = ongoing.count
            chunk = ongoing.take(stop - first, epoch)
            chunk.positions = self._renumbered(first, len(chunk))
            self._idle = ongoing  # For the next epoch, even if the consumer stops here.
            if part := chunk[max(start - first, 0) :]:
                yield part
            self._idle = None
        self._idle = ongoing


class _Ongoing:
    """The input's stream, which outlives an epoch, so that it is not read again from the start."""

    def __init__(self, plan: Operation[Any], key: str, epoch: Epoch, saved: dict[str, Any]) -> None:
        self.count: int = saved["count"]
        self._key = key
        self._epoch = replace(epoch, number=0, scope=plan._run.scope(), failures=[])
        self._chunks = passes_over(plan, self._epoch, saved["input"], saved["pass"], None)
        self._pass, self._rest = 0, Chunk([], [], [])

    def can_serve(self, epoch: Epoch, saved_count: int, start: int) -> bool:
        same = replace(epoch, number=0) == self._epoch and not self._epoch.scope.cancelled
        return same and saved_count <= self.count <= start

    def take(self, limit: int, epoch: Epoch) -> Chunk:
        if not self._rest:
            epoch.scope.check()
            epoch.scope.wakers.add(self._epoch.scope.cancel)
            try:
                self._pass, self._rest = next(self._chunks)
            finally:
                epoch.scope.wakers.discard(self._epoch.scope.cancel)
                epoch.failures.extend(self._epoch.take_failures())
        chunk, self._rest = self._rest[:limit], self._rest[limit:]
        cursor_at = partial(_cursor, self._key, self._pass, self.count, chunk.cursors)
        self.count += len(chunk)
        return Chunk(chunk.items, chunk.positions, Lazy(cursor_at, range(len(chunk))))


def _cursor(key: str, number: int, count: int, cursors: Any, offset: int) -> Cursor:
    return {key: {"pass": number, "count": count + offset + 1, "input": cursors[offset]}}
