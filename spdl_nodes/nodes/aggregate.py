"""`aggregate`: the user's own rule for putting items together."""

import copy
from collections.abc import Iterator
from itertools import count as count_up
from operator import methodcaller
from typing import Any, Protocol

from spdl_nodes.engine.chunk import Cursor, Entry, Mark, marked
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.notes import call_user
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.holding import Holding
from spdl_nodes.nodes.node import Node


class Aggregator(Protocol):
    def accumulate(self, item: Any, /) -> Any:
        """Take an item. Return an output, or None if there is none yet."""

    def flush(self) -> Any:
        """At the end of an epoch, return what is left, or None."""


class Aggregate(Holding[Any]):
    """Resumes from the last output after which the aggregator was as good as new."""

    _kind = "aggregate"

    def __init__(self, node: Node[Any], aggregator: Aggregator) -> None:
        super().__init__(node)
        methods = [getattr(aggregator, name, None) for name in ("accumulate", "flush")]
        if isinstance(aggregator, type) or not all(map(callable, methods)):
            raise TypeError(
                f"aggregate takes an object with accumulate(item) and flush(), "
                f"got {describe(aggregator)}"
            )
        self._aggregator = aggregator

    def _entries(self, stream: Iterator[Entry], cursor: Cursor) -> Iterator[Entry]:
        aggregator = copy.deepcopy(self._aggregator)
        count, replayed = cursor.get(self._key, (0, 0))
        before: Mark = lambda: cursor  # noqa: E731
        since, positions = 0, self._renumbered(count - replayed, 1)
        numbers = count_up(count - replayed + 1)
        places = count_up(positions.start, positions.step)
        for output, after in self._outputs(aggregator, stream):
            since, number, position = since + 1, next(numbers), next(places)
            if after is not None and _same_state(aggregator, self._aggregator):
                before, since = after, 0
            if number > count:
                yield output, position, marked(before, self._key, [number, since])

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        saved = list(saved_under(self._key, cursors))
        handover.repeats(sum(replayed for _, replayed in saved), self)
        count = handover.renumbered([count for count, _ in saved], cursors)
        return {**self.input._hand_over(handover, cursors), self._key: [count, 0]}

    def _outputs(
        self, aggregator: Aggregator, stream: Iterator[Entry]
    ) -> Iterator[tuple[Any, Mark | None]]:
        position = 0
        for item, position, after in stream:
            if (output := call_user(self._kind, position, aggregator.accumulate, item)) is not None:
                yield output, after
        rest = call_user(self._kind, position, methodcaller("flush"), aggregator)
        if rest is not None:
            yield rest, None


def _same_state(first: object, second: object) -> bool:
    try:
        return bool(vars(first) == vars(second))
    except Exception:  # It has no __dict__, or holds arrays, which do not compare to a bool.
        return False
