"""Runs the nodes that speak torchdata's protocol: theirs here, users' in `user_node`.

Both resume from a snapshot of their state at the start of a chunk, and a count of items to replay.
"""

import copy
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from torchdata.nodes import BaseNode

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy, timed_runs
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.claim import Claim
from spdl_nodes.nodes.metering import timed
from spdl_nodes.nodes.operation import Operation

T = TypeVar("T", covariant=True)

_log = logging.getLogger("spdl_nodes")


class Stepped(Operation[T]):
    _node: BaseNode[T]
    _calls_user = True
    #: For `check_node`: take a snapshot at every item.
    _snapshots_always = False

    def _label(self) -> str:
        return f"{self._kind}({type(self._node).__name__})"

    def _runs_ahead(self) -> bool:
        return False

    def _position(self, epoch: Epoch, cursor: Cursor) -> "Stepper":
        """Return the node, at the snapshot in `cursor` or else at the start of `epoch`."""
        raise NotImplementedError

    @timed
    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        saved = cursor.get(self._key, {})
        count, since = saved.get("count", 0), saved.get("since", 0)
        stepper = None
        try:
            stepper = self._position(epoch, cursor)
            # A node that has no state to give replays its whole epoch.
            start = {key: saved[key] for key in ("previous", "inputs") if key in saved}
            snapshot = stepper.snapshot()
            items = iter(stepper.node.__next__, _NEVER)
            self._replay(items, range(since, count), epoch)
            for run in ([item] for item in items) if self._snapshots_always else timed_runs(items):
                entry = {**(snapshot or start), **stepper.carried(), "since": since}
                counts = range(count + 1, count + len(run) + 1)
                cursors = Lazy(partial(_cursor, self._key, entry), counts)
                yield Chunk(run, self._renumbered(count, len(run)), cursors)
                epoch.scope.check()
                stepper.check()
                count += len(run)
                if snapshot:
                    snapshot, since = stepper.snapshot(), count
        except Exception as error:
            if not hasattr(error, "__notes__"):  # Else it comes from an input, which has said so.
                error.add_note(f"Raised in stage {self._label()!r}, after {count} items.")
            raise
        finally:
            if stepper is not None and stepper.released is not None:
                stepper.released()

    def _replay(self, items: Iterator[T], places: range, epoch: Epoch) -> None:
        for place in places:
            if next(items, _NEVER) is _NEVER:
                # No error: a node that drops items at random could then not resume near its end.
                _log.warning(
                    "on resuming, stage %r ended after %d items, but the state is at item %d. Its "
                    "data has changed, or its get_state() leaves something out.",
                    self._label(),
                    place,
                    places.stop,
                )
                return
            epoch.scope.check()


def _cursor(key: str, entry: dict[str, Any], count: int) -> Cursor:
    return {key: {**entry, "count": count}}


class Stepper:
    """One stream's hold on a node."""

    def __init__(self, node: BaseNode[Any], epoch: Epoch, feeds: Sequence[Any] = ()) -> None:
        self.node, self.epoch, self.feeds = node, epoch, feeds
        self.displaced = False
        self.released: Callable[[], None] | None = None

    def check(self) -> None:
        if self.displaced:
            raise RuntimeError(
                "two parts of the graph read this node at different places, which it cannot "
                "serve; give each part a node of its own"
            )

    def snapshot(self) -> dict[str, Any] | None:
        try:
            saved = {"state": copy.deepcopy(self.node.state_dict()), "epoch": self.epoch.number}
        except NotImplementedError:
            return None
        states = [feed.get_state() for feed in self.feeds]
        if states:
            saved["inputs"] = [state["position"] for state in states]
            saved["passes"] = [state["pass"] for state in states]
        return saved

    def carried(self) -> dict[str, Any]:
        """Return what the inputs' next epoch starts from, which a snapshot is too early for."""
        carried = [feed.carried() for feed in self.feeds]
        return {"carried": carried} if any(carried) else {}


class _Never:
    """A sentinel for `iter` that no item equals; as the left operand, it answers for arrays too."""

    def __eq__(self, other: object) -> bool:
        return False

    __hash__ = None  # type: ignore[assignment]


_NEVER = _Never()


class Foreign(Stepped[T]):
    """A torchdata node. It counts its own epochs, one for each `reset(None)` after a `next`."""

    _kind = "source"

    def __init__(self, node: BaseNode[T]) -> None:
        super().__init__()
        self._node, self._claim = node, Claim.on(node)

    def _length(self) -> None:
        return None

    def _arguments(self) -> dict[str, Any]:
        return {"node": type(self._node).__name__}

    def _carry(self, cursor: Cursor) -> Cursor:
        saved = cursor.get(self._key, {})
        previous = [saved["epoch"], saved["state"]] if "state" in saved else saved.get("previous")
        return {} if previous is None else {self._key: {"previous": previous}}

    def _bind(self, run: Run) -> None:
        self._claim.hold(run)
        self._stepper: weakref.ref[Stepper] | None = None

    def _position(self, epoch: Epoch, cursor: Cursor) -> Stepper:
        if self._stepper and (earlier := self._stepper()):
            earlier.displaced = True
        stepper, saved, claim = Stepper(self._node, epoch), cursor.get(self._key, {}), self._claim
        self._stepper = weakref.ref(stepper)
        which = epoch.identity
        if "state" in saved or which in claim.starts:
            self._node.reset(copy.deepcopy(saved.get("state", claim.starts.get(which))))
        else:
            self._advance(epoch.number, saved.get("previous"))
            if snapshot := stepper.snapshot():
                claim.remember_start(which, snapshot["state"])
        claim.epoch = epoch.number
        return stepper

    def _advance(self, number: int, previous: Any) -> None:
        """Bring the node to the start of epoch `number`, or of that epoch's next pass."""
        node, claim = self._node, self._claim
        if claim.epoch in (number - 1, number):
            node.reset(None)
            return
        if previous is not None and previous[0] < number:
            current, state = previous
        else:
            current, state = 0, claim.starts.get((0,))
        node.reset(copy.deepcopy(state))
        if claim.epoch is None and state is None and (first := Stepper(node, Epoch(0)).snapshot()):
            claim.remember_start((0,), first["state"])
        for _ in range(current, number):
            next(node, None)
            node.reset(None)
