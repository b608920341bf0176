"""Going on from the states of other ranks, or of other mix weights: `strict=False`.

Which rank gets an item never depends on the states. So a rank that knows only some of the old
ranks' states repeats more, but the ranks together lose nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.errors import StateMismatch

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation
    from spdl_nodes.nodes.state import Identity

#: A cursor for each old rank. It is `{}` if the rank had not begun or its state is not at hand,
#: and None if the rank had read all of its part.
Cursors: TypeAlias = Sequence[Cursor | None]


@dataclass(frozen=True)
class Resumed:
    """What `Node.load_state_dict` returns: the cost of `strict=False`. No item is ever lost."""

    #: For each operation that gives some of its outputs a second time, how many, on all ranks.
    repeats: dict[str, int] = field(default_factory=dict)
    #: Reasons why more may come again than `repeats` counts.
    uncounted: tuple[str, ...] = ()

    @property
    def repeated(self) -> int:
        """How many items will come a second time."""
        return sum(self.repeats.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{count} from {name}" for name, count in self.repeats.items())
        counted = f"{self.repeated} items will repeat" + (f" ({parts})" if parts else "")
        return "; and more, because ".join([counted, *self.uncounted])


class Handover:
    """What differs from the run that saved the states, and the report of what that costs."""

    def __init__(
        self, epoch: int, identity: Identity, weights: dict[int, list[float]], reshards: bool
    ) -> None:
        self.epoch = epoch
        #: Of the graph that goes on.
        self.identity = identity
        #: The former weights of each merge that has new ones, by its `id`.
        self.weights = weights
        #: The items are dealt to the ranks anew. If not, the only cursor is this rank's own.
        self.reshards = reshards
        #: Some old ranks' states are not at hand.
        self.is_partial = False
        self._repeats: Counter[str] = Counter()
        self._uncounted: dict[str, None] = {}

    def changes(self, node: Operation[Any]) -> bool:
        """Whether this rank's stream of `node` is another than before."""
        return (self.reshards and node._placement() is not None) or self.remixes(node)

    def remixes(self, node: Operation[Any]) -> bool:
        return any(id(each) in self.weights for each in node._walk())

    def repeats(self, count: int, node: Operation[Any]) -> None:
        """Report that `count` outputs of `node`, over all old ranks, will come again."""
        if count:
            self._repeats[node._label()] += count

    def cannot_count(self, reason: str) -> None:
        self._uncounted[reason] = None

    def refuse(self, node: Operation[Any], advice: str = "") -> NoReturn:
        raise StateMismatch(
            f"even with strict=False, {node._label()} cannot keep its progress on another world "
            f"size or under other weights. {advice}Resume as the state was saved, or start the "
            f"epoch again with set_epoch({self.epoch})."
        )

    def renumbered(self, counts: Sequence[int], cursors: Cursors) -> int:
        """Return where to count on from, so that no position is given to a second item."""
        most = max(counts, default=0)
        return -(-most * len(cursors) // self.identity.world_size) if self.reshards else most

    def earliest_pass(
        self, node: Operation[Any], passes: Sequence[int | None], cursors: Cursors
    ) -> tuple[int, Cursor]:
        """Go on with `node` in the pass of the rank that is furthest behind."""
        first = min((number for number in passes if number is not None), default=0)
        within = [
            cursor if number == first else None
            for number, cursor in zip(passes, cursors, strict=True)
        ]
        return first, node._hand_over(self, within)

    def report(self) -> Resumed:
        return Resumed(dict(self._repeats), tuple(self._uncounted))


def saved_under(key: str, cursors: Cursors) -> Iterator[Any]:
    """Yield the entry `key` of each cursor that has one."""
    return (cursor[key] for cursor in cursors if cursor and key in cursor)


def keeping(chunks: Iterator[Chunk], key: str, cursor: Cursor) -> Iterator[Chunk]:
    """Keep the entry `key` of `cursor`, if a handover has made one, in all later cursors."""
    if key not in cursor:
        return chunks
    value = cursor[key]
    return (chunk.saving(key, [value] * len(chunk)) for chunk in chunks)
