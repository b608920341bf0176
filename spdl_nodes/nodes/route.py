"""`route`: send each item down one of several branches, and rejoin them in order.

Each chunk is split among the branches and followed, in all of them, by an empty marker. When the
marker comes out of a branch, that branch has given all that it will for the chunk.
"""

import copy
import heapq
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor, Entry, Lazy, Mark, Sizer, chunked, entries
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Slotted
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.state import Tie
from spdl_nodes.nodes.transform import Map

T = TypeVar("T", covariant=True)

_ALLOWED = ("map", "random_map", "filter", "flat_map", "route", "router", "branch")


@dataclass
class _Choose:
    router: Callable[[Any], Hashable]
    numbers: dict[Hashable, int]

    def __call__(self, item: Any) -> tuple[int, Any]:
        key = self.router(item)
        if key not in self.numbers:
            raise KeyError(f"the router gave {key!r}, but the branches are {list(self.numbers)}")
        return self.numbers[key], item


class _Router(Map[Any]):
    _kind = "router"

    def _label(self) -> str:
        return self._name


class _BranchInput(Operation[Any]):
    _kind = "branch"

    def __init__(self, upstream: Operation[Any], key: Hashable) -> None:
        super().__init__()
        self._kinds += upstream._kinds  # So that the branch's random draws differ from upstream's.
        self._branch_key = key

    def _length(self) -> None:
        return None

    def _label(self) -> str:
        return f"branch({self._branch_key!r})"

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        chunks: Iterator[Chunk] = epoch.shared[_BranchInput]
        return chunks


class Route(Operation[T]):
    """Its cursor is that before the current input, and how many outputs of it were taken."""

    _kind = "route"
    _replays = _divisible = _keeps_positions = _count_varies = True

    def __init__(
        self, node: Node[Any], router: Callable[[Any], Hashable], branches: Mapping[Any, Any]
    ) -> None:
        if not callable(router) or not isinstance(branches, Mapping) or not branches:
            raise TypeError(
                "route takes a function and a dict of branches, like {key: lambda n: n}"
            )
        name = f"route({getattr(router, '__name__', type(router).__name__)})"
        numbers = {key: number for number, key in enumerate(branches)}
        super().__init__(_Router(node, _Choose(router, numbers), {"name": name}))
        self._indexed = False
        self._branches = [self._build(key, branch) for key, branch in branches.items()]
        for branch in self._branches:
            self._kinds |= branch._kinds
        self._key = f"route{self._kinds['route']}"  # Not that of a route inside it.
        self._kinds["route"] += 1

    def _build(self, key: Hashable, branch: Any) -> Operation[Any]:
        built = branch(_BranchInput(self.input, key)) if callable(branch) else None
        if not isinstance(built, Node):
            raise TypeError(
                f"branch {key!r} must be a function from a node to a node, like "
                f"lambda node: node.map(f), but it is {describe(branch)}"
            )
        operation = built._as_operation()
        if other := [node for node in operation._walk() if node._kind not in _ALLOWED]:
            raise TypeError(
                f"branch {key!r} holds {other[0]._label()}, but a branch can hold only map, "
                "random_map, filter, flat_map and route; put it before or after the route"
            )
        return operation

    def _length(self) -> None:
        return None

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        handover.repeats(sum(saved_under(self._key, cursors)), self)
        cursor, key = self.input._hand_over(handover, cursors), f"{self._key}.failures"
        counts = next(saved_under(key, cursors), None)
        return cursor if counts is None else {**cursor, key: counts}

    def _may_give(self, position: int) -> bool:
        return True  # A branch may have given it a new position.

    def _walk(self) -> Iterator[Operation[Any]]:
        for node in (self.input, *self._branches):
            yield from node._walk()
        yield self

    def _rebuilt(self, change: Callable[[Operation[Any]], Operation[Any]]) -> Operation[Any]:
        twin = copy.copy(self)
        twin._branches = [branch._rebuilt(change) for branch in self._branches]
        return Operation._rebuilt(twin, change)

    def _draw(self) -> list[str]:
        return self.input._draw() + self._draw_list(self._branches)

    def _bind(self, run: Run) -> None:
        self._branches = [branch._plan(run) for branch in self._branches]

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        epoch = epoch.in_order()
        dealer = _Dealer(self.input._open(epoch, cursor), len(self._branches))
        counts = cursor.get(f"{self._key}.failures", [{}] * len(self._branches))
        outputs = [
            branch._open(replace(epoch, shared={_BranchInput: dealer.feed(number)}), counts[number])
            for number, branch in enumerate(self._branches)
        ]
        return _Rejoining(self._key, cursor, counts).run(dealer, outputs)


class _Dealer:
    """Splits upstream's chunks as soon as any branch, or the route itself, wants more."""

    def __init__(self, chunks: Iterator[Chunk], branches: int) -> None:
        self._chunks = chunks
        self._queues: list[deque[Chunk]] = [deque() for _ in range(branches)]
        self._dealt: deque[tuple[int, Any]] = deque()
        self.error: Exception | None = None

    def feed(self, number: int) -> Iterator[Chunk]:
        return self._drain(self._queues[number])

    def rounds(self) -> Iterator[tuple[int, Any]]:
        """Yield the length and the cursors of each chunk dealt."""
        return self._drain(self._dealt)

    def _drain(self, queue: deque[Any]) -> Iterator[Any]:
        while queue or self._deal():
            yield queue.popleft()

    def _deal(self) -> bool:
        try:
            chunk = None if self.error else next(self._chunks, None)
        except Exception as error:  # It takes its turn, after the items that are in the branches.
            chunk, self.error = None, error
        if chunk is None:
            return False
        slots: list[list[int]] = [[] for _ in self._queues]
        for slot, (number, _) in enumerate(chunk.items):
            slots[number].append(slot)
        for queue, own in zip(self._queues, slots, strict=True):
            if own:
                positions = [Slotted(chunk.positions[slot], slot) for slot in own]
                items = [chunk.items[slot][1] for slot in own]
                queue.append(Chunk(items, positions, Lazy(lambda _: {}, own)))
            queue.append(Chunk([], [], []))
        self._dealt.append((len(chunk), chunk.cursors))
        return True


class _Rejoining:
    def __init__(self, key: str, cursor: Cursor, counts: list[Cursor]) -> None:
        self._key, self._to_skip = key, cursor.get(key, 0)
        self._before: Mark = lambda: cursor
        self._branch_marks: list[Mark] = [partial(dict, each) for each in counts]

    def run(self, dealer: _Dealer, outputs: list[Iterator[Chunk]]) -> Iterator[Chunk]:
        sizer = Sizer()
        for length, cursors in dealer.rounds():
            yield from chunked(self._round(outputs, cursors), sizer)
            if length:
                self._before, self._to_skip = partial(cursors.__getitem__, -1), 0
            else:
                yield Chunk([], [], [])  # An outer route's marker.
        if dealer.error is not None:
            raise dealer.error
        for output in outputs:
            next(output, None)  # Its stages judge their failures at the end.

    def _round(self, outputs: list[Iterator[Chunk]], cursors: Any) -> Iterator[Entry]:
        streams = [_numbered(number, output) for number, output in enumerate(outputs)]
        current, taken = -1, 0
        for slot, number, item, position, mark in heapq.merge(*streams, key=lambda each: each[0]):
            if slot != current:
                current, taken = slot, 0
                before = partial(cursors.__getitem__, slot - 1) if slot else self._before
                cursor_at = partial(self._cursor, before, tuple(self._branch_marks))
            taken += 1
            self._branch_marks[number] = mark
            if slot or taken > self._to_skip:
                yield item, position, partial(cursor_at, taken)

    def _cursor(self, before: Mark, branch_marks: tuple[Mark, ...], taken: int) -> Cursor:
        counts = [
            {key: value for key, value in mark().items() if key.endswith(".failures")}
            for mark in branch_marks
        ]
        return {**before(), self._key: taken, f"{self._key}.failures": counts}


def _numbered(number: int, output: Iterator[Chunk]) -> Iterator[tuple[int, int, Any, Any, Mark]]:
    for item, position, mark in entries(takewhile(len, output)):
        yield position.slot, number, item, position.position, mark
