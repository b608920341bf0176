"""The protocol of the built-in nodes, whose flags are in traits.py. See docs/architecture.md."""

from __future__ import annotations

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.indices import Indices, is_endless
from spdl_nodes.engine.meter import Meter
from spdl_nodes.engine.readers import Reader
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stage import read_inline
from spdl_nodes.nodes.handover import Cursors, Handover, saved_under
from spdl_nodes.nodes.metering import caller, reader_of
from spdl_nodes.nodes.mistakes import warn
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.ranks import ALONE
from spdl_nodes.nodes.state import Identity, Tie
from spdl_nodes.nodes.traits import Traits

T = TypeVar("T", covariant=True)


class Operation(Traits, Node[T]):
    """An immutable description. `_plan` makes the copy that holds a run's pools and streams.

    The defaults suit a node with one input that it passes on one-to-one.
    """

    #: The process group of a `shard` or `sync_ranks`.
    _group: Any = None
    _seed = 0
    _salt: str | None = None
    #: If set on a plan, `_stream` carries keys, and this turns a key into its item.
    _read: Reader | None = None
    #: How many forks read this plan.
    _forks = 0
    _run: Run
    #: A plan's id in `stats()`.
    _id: int
    #: The hooks and background tasks of `watch`.
    _watchers: tuple[Any, ...] = ()
    #: It is the copy of a root that had been sent to a state or a later epoch.
    _left_its_place = False

    def __init__(self, *inputs: Node[Any]) -> None:
        for node in inputs:
            if not isinstance(node, Node):
                is_list = isinstance(node, list | tuple) and any(isinstance(n, Node) for n in node)
                fix = "unpack it with *" if is_list else "wrap it in sn.source(...)"
                raise TypeError(f"{self._kind} takes nodes, got {describe(node)}; {fix}")
        self.inputs: tuple[Operation[Any], ...] = tuple(node._as_operation() for node in inputs)
        for node in self.inputs:
            if vars(node).pop("_left_its_place", False):
                warn(
                    f"{self._kind} makes a new graph, which starts at the beginning. Call "
                    "load_state_dict() or set_epoch() on the graph that you loop over."
                )
        self._location = caller()
        self._kinds: Counter[str] = sum((node._kinds for node in self.inputs), Counter())
        #: Its entry in a cursor, and the salt of its random draws.
        self._key = f"{self._kind}{self._kinds[self._kind]}"
        self._kinds[self._kind] += 1
        #: Any item can be asked for by its index.
        self._indexed: bool = bool(self.inputs) and all(node._indexed for node in self.inputs)
        if self._kinds["mask"] and not self._carries_mask():
            raise TypeError(
                f"{self._kind} after shard(tail='mask') would lose track of the padding. Only "
                "maps, filters, batches, fields and buffers may follow; put the shard after it."
            )

    @property
    def input(self) -> Operation[Any]:  # type: ignore[override]
        return self.inputs[0]

    def __len__(self) -> int:
        length = self._length()
        if length is None or is_endless(length):
            why = "never ends" if length else "depends on the data"
            raise TypeError(f"this graph has no len(), because its length {why}")
        return length

    # What it is.

    def _length(self) -> int | None:
        return self.input._length()

    def _is_endless(self) -> bool:
        if not self._kinds["repeat"] and any(node._scans for node in self._walk()):
            return False
        return is_endless(self._length() or 0)

    def _arguments(self) -> dict[str, Any]:
        """Return the arguments that the output depends on, for the fingerprint."""
        return {}

    def _label(self) -> str:
        return _call_text(self._kind, self._arguments())

    def _placement(self) -> tuple[int, int] | None:
        """Return the rank and world size, if the graph is sharded at or above this node."""
        return next(filter(None, (node._placement() for node in self.inputs)), None)

    def _tie(self) -> Tie:
        return max((node._tie() for node in self.inputs), default=Tie.NOTHING)

    def _tied_to(self, tie: Tie) -> Tie:
        return max(tie, Operation._tie(self)) if self._placement() else Tie.NOTHING

    def _runs_ahead(self) -> bool:
        """Whether an epoch may be begun early and thrown away."""
        return all(node._runs_ahead() for node in self.inputs)

    def _carry(self, cursor: Cursor) -> Cursor:
        """Return the part of `cursor` that the next epoch starts from."""
        if not self._nests:
            return self.input._carry(cursor) if self.inputs else {}
        pairs = zip(self.inputs, self._input_cursors(cursor), strict=True)
        carried = [node._carry(part) for node, part in pairs]
        return {self._key: {"inputs": carried}} if any(carried) else {}

    # How it divides among ranks.

    def _is_sharded(self) -> bool:
        return any(node._splits for node in self._walk())

    def _is_even(self) -> bool:
        """Whether it gives all ranks the same number of items."""
        if not self._kinds["shard"] or self._is_endless():
            return True
        return not self._count_varies and all(node._is_even() for node in self.inputs)

    def _carries_mask(self) -> bool:
        return self._keeps_positions

    def _on_files(
        self, change: Callable[[Operation[Any]], Operation[Any]], crosses: Callable[[Any], bool]
    ) -> Self | None:
        """Return this graph with `change` applied to its files, or None if it has other data."""
        if self._streams_files:
            return self._over(change(self.input))
        if not (self._divisible and crosses(self)):
            return None
        inputs = [changed for node in self.inputs if (changed := node._on_files(change, crosses))]
        return self._over(*inputs) if len(inputs) == len(self.inputs) else None

    def _over(self, *inputs: Operation[Any]) -> Self:
        """Return this node with its inputs replaced by graphs that have more operations."""
        twin = copy.copy(self)
        twin.inputs = inputs
        for new, old in zip(inputs, self.inputs, strict=True):
            twin._kinds = twin._kinds + (new._kinds - old._kinds)
        return twin

    # How it goes on from other ranks' states, or from other weights. See handover.py.

    def _hand_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        if handover.changes(self):
            return self._take_over(handover, cursors)
        own = {"index", *(node._key for node in self._walk())}
        return {key: value for key, value in (cursors[0] or {}).items() if _owner(key) in own}

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        """Return this rank's cursor, from one for each old rank. It may lose no item.

        Start from `self.input._hand_over(handover, cursors)`, which leaves out what came before
        the input's old cursors. What this node gave beyond those, it must either skip when it
        meets it again, or report by `handover.repeats`.
        """
        if not self._divisible or any(True for _ in saved_under(self._key, cursors)):
            handover.refuse(self)
        return self.input._hand_over(handover, cursors)

    def _rescaled(self, handover: Handover, counts: list[int]) -> int:
        """Return how many items of an indexed node to leave out, if old ranks took `counts`."""
        if not self._keeps_positions:
            handover.refuse(self, "Before .shard(), it would resume on any world size. ")
        return self.input._rescaled(handover, counts)

    def _other_weights(self, fingerprint: str) -> list[float] | None:
        """Return the weights in a saved `fingerprint`, if only they differ from this node's."""
        return None

    def _positions_hold(self, handover: Handover) -> bool:
        """Whether each position names the same item as it did on the old ranks."""
        follows = self._keeps_positions and not self._batch_sizes()
        return follows and self.input._positions_hold(handover)

    def _may_give(self, position: int) -> bool:
        """Whether, after a handover, this rank may come to the item at `position`."""
        return not self._keeps_positions or self.input._may_give(position)

    # How it runs.

    def _plan_input(self, node: Operation[Any], run: Run) -> Operation[Any]:
        return node._plan(run)

    def _bind(self, run: Run) -> None:
        """Make the run state of a plan, on the consumer's thread. Start no worker."""

    def _is_current(self) -> bool:
        """Whether what `_bind` found out about its surroundings still holds."""
        return all(node._is_current() for node in self.inputs)

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        """Return the items after `cursor`, or those at `indices`. Do no work until pulled."""
        raise NotImplementedError

    # Helpers, which few nodes override.

    def _seed_arguments(self) -> dict[str, Any]:
        return {"seed": self._seed, **({} if self._salt is None else {"salt": self._salt})}

    def _random_key(self, epoch: Epoch) -> int:
        return epoch.key(self._seed, self._salt or self._key)

    def _size(self) -> int:
        """Return the length of an indexed node."""
        length = self._length()
        assert length is not None
        return length

    def _as_operation(self) -> Self:
        twin = copy.copy(self)
        if self._started is not None and self._started.awaits_loop:
            twin._left_its_place = True
        return twin

    def _plan(self, run: Run) -> Self:
        plan = copy.copy(self)
        plan.inputs = tuple(self._plan_input(node, run) for node in self.inputs)
        plan._run, plan._id = run, run.take_ids()
        plan._bind(run)
        return plan

    def _open(
        self, epoch: Epoch, cursor: Cursor, indices: Indices | None = None
    ) -> Iterator[Chunk]:
        """Like `_stream`, but with items in place of keys."""
        chunks = self._stream(epoch, cursor, indices)
        if self._read is None:
            return chunks
        return read_inline(self._read, chunks, epoch, reader_of(self), self._run)

    def _reading_stats(self, name: str) -> Meter:
        return self._run.meter(self._id, name, self._location)

    def _rebuilt(self, change: Callable[[Operation[Any]], Operation[Any]]) -> Operation[Any]:
        """Return this graph with `change` applied to a copy of each node."""
        twin = copy.copy(self)
        twin.inputs = tuple(node._rebuilt(change) for node in self.inputs)
        return change(twin)

    def _walk(self) -> Iterator[Operation[Any]]:
        for node in self.inputs:
            yield from node._walk()
        yield self

    def _identify(self) -> Identity:
        rank, world_size = self._placement() or ALONE
        fingerprint = [node._fingerprint() for node in self._walk() if not node._transparent]
        return Identity(fingerprint, self._tie(), rank, world_size)

    def _fingerprint(self) -> str:
        arguments = self._arguments()
        if self._has_two_forms and not self._indexed:
            arguments["stream"] = True
        if self._replays and (sizes := [s for node in self._walk() for s in node._batch_sizes()]):
            arguments["batch_sizes"] = sizes
        return _call_text(self._kind, arguments)

    def _batch_sizes(self) -> list[int]:
        return []

    def _draw(self) -> list[str]:
        line = self._label()
        if self._location and (self._calls_user or self._streams_files or not self.inputs):
            line += f"  # {os.path.basename(self._location)}"
        if len(self.inputs) == 1:
            return [*self.input._draw(), f".{line}"]
        return [line, *self._draw_list(self.inputs)]

    @staticmethod
    def _draw_list(nodes: Iterable[Operation[Any]]) -> list[str]:
        lines = []
        for node in nodes:
            first, *rest = node._draw()
            lines += [f"  + {first}", *(f"    {line}" for line in rest)]
        return lines

    def _input_cursors(self, cursor: Cursor) -> list[Cursor]:
        return list(cursor.get(self._key, {}).get("inputs", [{}] * len(self.inputs)))

    def _renumbered(self, start: int, count: int) -> range:
        """Return the positions of `count` items, from this rank's `start`-th."""
        rank, world_size = self._placement() or ALONE
        return range(start * world_size + rank, (start + count) * world_size + rank, world_size)

    def _require_indexed(self, instead: str) -> None:
        if not self.input._indexed:
            raise TypeError(
                f"{self._kind} needs an indexed input: a sequence or map-style dataset, followed "
                f"only by order operations and one-to-one maps. Move it earlier, or {instead}."
            )

    def _require_steady(self, reason: str) -> None:
        if changing := [node for node in self.input._walk() if node._draws]:
            raise ValueError(
                f"{self._kind} comes after {changing[0]._label()}, which changes with the epoch, "
                f"so {reason}. Put .{self._kind}() before it."
            )


def _owner(key: str) -> str:
    return key.partition(".")[0]


def checked_seed(seed: Any) -> int:
    return whole_number("seed", seed, least=None)


def _call_text(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
