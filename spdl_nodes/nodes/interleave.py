"""`interleave`: open a stream for each item, and read several of them in turn."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count as count_up
from time import monotonic
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Mark, chunked, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.notes import call_user
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import first_position
from spdl_nodes.nodes.handover import Cursors, Handover, keeping, saved_under
from spdl_nodes.nodes.mask import with_validity
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.source import source
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)

_EXIT_SECONDS = 1.0
_START: dict[str, Any] = {"count": 0, "first": 0, "read": 0, "open": []}


@dataclass
class _Slot:
    #: The number of the input item, and the input's cursor before it.
    number: int
    before: Mark
    stream: Iterator[Entry]
    mark: Mark


@dataclass
class _Trail:
    """The input's positions, from its item `first`. Cursors share it, so it only grows."""

    first: int
    places: list[int]

    def since(self, first: int) -> "_Trail":
        stale = first - self.first
        return _Trail(first, self.places[stale:]) if 2 * stale > len(self.places) else self

    def runs(self, start: int, stop: int) -> list[list[int]]:
        """Return the positions of those items, as the arguments of ranges."""
        runs: list[range] = []
        for place in self.places[start - self.first : stop - self.first]:
            step = place - runs[-1][-1] if runs else 0
            if step > 0 and (len(runs[-1]) == 1 or step == runs[-1].step):
                runs[-1] = range(runs[-1].start, place + 1, step)
            else:
                runs.append(range(place, place + 1))
        return [[run.start, run.stop, run.step] for run in runs]


class Interleave(Operation[T]):
    """Its cursor is that before the oldest open item, and each open stream's own cursor.

    After a handover, its entry "inherited" lists the items that old ranks had opened, by position.
    """

    _kind = "interleave"
    _replays = _divisible = _expands = _count_varies = _calls_user = True

    def __init__(self, node: Node[Any], function: Callable[[Any], Any], cycle: int) -> None:
        super().__init__(node)
        if not callable(function):
            raise TypeError(f"interleave takes a function, got {describe(function)}")
        self._function, self._cycle = function, whole_number("cycle", cycle, least=1)
        self._indexed = False

    def _length(self) -> None:
        return None

    def _arguments(self) -> dict[str, Any]:
        return {"cycle": self._cycle}

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _runs_ahead(self) -> bool:
        return False

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        items = entries(self.input._open(epoch.in_order(), cursor))
        chunks = chunked(self._entries(items, epoch, cursor))
        return keeping(chunks, f"{self._key}.inherited", cursor)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        saved = list(saved_under(self._key, cursors))
        count = handover.renumbered([each["count"] for each in saved], cursors)
        cursor = {**self.input._hand_over(handover, cursors), self._key: {**_START, "count": count}}
        known = all("places" in each or not each["read"] for each in saved)
        if not (known and self.input._positions_hold(handover)):
            handover.cannot_count(f"the streams that {self._label()} had open start again")
            return cursor
        table = {
            row[0]: row for rows in saved_under(f"{self._key}.inherited", cursors) for row in rows
        }
        for each in saved:
            opened = dict(each["open"])
            places = (place for run in each.get("places", ()) for place in range(*run))
            for number, place in enumerate(places, each["first"]):
                _, draws, left = table.get(place, (place, number + 1, {}))
                table[place] = [place, draws, None if left is None else opened.get(number)]
        own = [row for place, row in table.items() if self.input._may_give(place)]
        return {**cursor, f"{self._key}.inherited": own}

    def _entries(self, items: Iterator[Entry], epoch: Epoch, cursor: Cursor) -> Iterator[Entry]:
        saved = cursor.get(self._key, _START)
        inputs = _numbered(items, saved["first"], cursor)
        inherited = {row[0]: row[1:] for row in cursor.get(f"{self._key}.inherited", ())}
        open_slot, trail = partial(self._slot, epoch, inherited), _Trail(saved["first"], [])
        was_open, restored = dict(saved["open"]), {}
        for _, (number, item, position, before) in zip(
            range(saved["read"] - saved["first"]), inputs, strict=False
        ):
            trail.places.append(first_position(position))
            if number in was_open:
                restored[number] = open_slot(number, item, position, before, was_open[number])
        slots = deque(restored[number] for number in was_open)
        read, first = saved["read"], self._renumbered(saved["count"], 1)
        counts, positions = count_up(saved["count"] + 1), count_up(first.start, first.step)
        while True:
            # After the first `cycle`, a new stream takes the turn of the one that ended.
            while len(slots) < self._cycle and (new := next(inputs, None)) is not None:
                slot, read = open_slot(*new, None), new[0] + 1
                trail = trail.since(min((each.number for each in slots), default=new[0]))
                trail.places.append(first_position(new[2]))
                slots.insert(len(slots) if read <= self._cycle else 0, slot)
            if not slots:
                return
            if (entry := next(slots[0].stream, None)) is None:
                slots.popleft()
                continue
            slots[0].mark = entry[2]
            slots.rotate(-1)
            places = [(slot.number, slot.before, slot.mark) for slot in slots]
            yield (
                entry[0],
                next(positions),
                partial(self._cursor, next(counts), read, places, trail),
            )

    def _slot(
        self,
        epoch: Epoch,
        inherited: dict[int, Any],
        number: int,
        item: Any,
        position: Any,
        before: Mark,
        saved: Cursor | None,
    ) -> _Slot:
        # A pass of its own, so that the streams do not all make the same random draws.
        draws, left = inherited.get(first_position(position), (number + 1, {}))
        if left is None:
            return _Slot(number, before, iter(()), dict)
        cursor = left if saved is None else saved
        node = call_user(self._kind, position, self._graph_of, item)
        stream = self._run_graph(node, replace(epoch.at_pass(draws), eager=False), cursor)
        return _Slot(number, before, stream, lambda: cursor)

    def _graph_of(self, item: Any) -> Operation[Any]:
        node = source(self._function(item))._as_operation()
        if node._is_sharded() and self._is_sharded():
            raise ValueError(
                "interleave's input is sharded, and so is the graph that its function returned, "
                "which would lose most of the data; keep one .shard()"
            )
        return node

    def _run_graph(self, node: Operation[Any], epoch: Epoch, cursor: Cursor) -> Iterator[Entry]:
        inner = self._run.own(_InnerRun(self._kind))
        try:
            plan = node._plan(inner.run)
            yield from entries(with_validity(plan._open(epoch, cursor), plan))
        finally:
            inner.close()
            if inner.join(monotonic() + _EXIT_SECONDS):
                self._run.disown(inner)

    def _cursor(
        self, count: int, read: int, places: list[tuple[int, Mark, Mark]], trail: _Trail
    ) -> Cursor:
        first, before, _ = min(places, key=lambda place: place[0])
        opened = [[number, mark()] for number, _, mark in places]
        saved = {"count": count, "first": first, "read": read, "open": opened}
        if self._kinds["shard"]:
            saved["places"] = trail.runs(first, read)
        return {**before(), self._key: saved}


def _numbered(
    items: Iterator[Entry], first: int, cursor: Cursor
) -> Iterator[tuple[int, Any, Any, Mark]]:
    before: Mark = cursor.copy
    for number, (item, position, after) in enumerate(items, first):
        yield number, item, position, before
        before = after


class _InnerRun:
    """The workers of one opened graph, which end with it."""

    def __init__(self, name: str) -> None:
        self.name, self.run = name, Run()

    def close(self) -> None:
        self.run.close(0)

    def join(self, deadline: float) -> bool:
        return not self.run.close(max(deadline - monotonic(), 0))
