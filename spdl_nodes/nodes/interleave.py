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
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.source import source
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)

_EXIT_SECONDS = 1.0


@dataclass
class _Slot:
    #: The number of the input item, and the input's cursor before it.
    number: int
    before: Mark
    stream: Iterator[Entry]
    mark: Mark


class Interleave(Operation[T]):
    """Its cursor is that before the oldest open item, and each open stream's own cursor."""

    _kind = "interleave"
    _replays = True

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

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        items = entries(self.input._open(epoch.in_order(), cursor))
        return chunked(self._entries(items, epoch, cursor))

    def _entries(self, items: Iterator[Entry], epoch: Epoch, cursor: Cursor) -> Iterator[Entry]:
        saved = cursor.get(self._key, {"count": 0, "first": 0, "read": 0, "open": []})
        inputs = _numbered(items, saved["first"], cursor)
        was_open, restored = dict(saved["open"]), {}
        for _, (number, item, position, before) in zip(
            range(saved["read"] - saved["first"]), inputs, strict=False
        ):
            if number in was_open:
                restored[number] = self._slot(
                    epoch, number, item, position, before, was_open[number]
                )
        slots = deque(restored[number] for number in was_open)
        read, first = saved["read"], self._renumbered(saved["count"], 1)
        counts, positions = count_up(saved["count"] + 1), count_up(first.start, first.step)
        while True:
            # After the first `cycle`, a new stream takes the turn of the one that ended.
            while len(slots) < self._cycle and (new := next(inputs, None)) is not None:
                slot, read = self._slot(epoch, *new, {}), new[0] + 1
                slots.append(slot) if read <= self._cycle else slots.appendleft(slot)
            if not slots:
                return
            if (entry := next(slots[0].stream, None)) is None:
                slots.popleft()
                continue
            slots[0].mark = entry[2]
            slots.rotate(-1)
            places = [(slot.number, slot.before, slot.mark) for slot in slots]
            yield entry[0], next(positions), partial(self._cursor, next(counts), read, places)

    def _slot(
        self, epoch: Epoch, number: int, item: Any, position: Any, before: Mark, cursor: Cursor
    ) -> _Slot:
        node = call_user(self._kind, position, self._graph_of, item)
        # A pass of its own, so that the streams do not all make the same random draws.
        stream = self._run_graph(node, replace(epoch.at_pass(number + 1), eager=False), cursor)
        return _Slot(number, before, stream, lambda: cursor)

    def _graph_of(self, item: Any) -> Operation[Any]:
        return source(self._function(item))._as_operation()

    def _run_graph(self, node: Operation[Any], epoch: Epoch, cursor: Cursor) -> Iterator[Entry]:
        inner = self._run.own(_InnerRun(self._kind))
        try:
            yield from entries(node._plan(inner.run)._open(epoch, cursor))
        finally:
            inner.close()
            if inner.join(monotonic() + _EXIT_SECONDS):
                self._run.disown(inner)

    def _cursor(self, count: int, read: int, places: list[tuple[int, Mark, Mark]]) -> Cursor:
        first, before, _ = min(places, key=lambda place: place[0])
        opened = [[number, mark()] for number, _, mark in places]
        saved = {"count": count, "first": first, "read": read, "open": opened}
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
