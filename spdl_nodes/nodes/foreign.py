"""Runs the nodes that speak torchdata's protocol: theirs, and users' subclasses of `Node`.

Both resume from a snapshot of their state at the start of a chunk, and a count of items to replay.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

from torchdata.nodes import BaseNode

from spdl_nodes.engine.chunk import Chunk, Cursor, Lazy, Tap, timed_runs
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.claim import Claim
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)


class _Stepped(Operation[T]):
    _node: BaseNode[T]

    def _label(self) -> str:
        return f"{self._kind}({type(self._node).__name__})"

    def _runs_ahead(self) -> bool:
        return False

    def _position(self, epoch: Epoch, cursor: Cursor) -> BaseNode[T]:
        """Return the node, at the snapshot in `cursor` or else at the start of `epoch`."""
        raise NotImplementedError

    def _snapshot(self, node: BaseNode[T]) -> dict[str, Any]:
        return {"state": copy.deepcopy(node.state_dict())}

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        saved = cursor.get(self._key, {})
        count, since = saved.get("count", 0), saved.get("since", 0)
        start = {key: saved[key] for key in ("previous", "inputs") if key in saved}
        try:
            node = self._position(epoch, cursor)
            snapshot, snapshots = self._first_snapshot(node, start)
            items = iter(node.__next__, _NEVER)
            for _ in islice(items, count - since):
                epoch.scope.check()
            for run in timed_runs(items):
                epoch.scope.check()
                entry = {**snapshot, "since": since}
                counts = range(count + 1, count + len(run) + 1)
                cursors = Lazy(lambda n, entry=entry: {self._key: {**entry, "count": n}}, counts)  # type: ignore[misc]
                yield Chunk(run, self._renumbered(count, len(run)), cursors)
                count += len(run)
                if snapshots:
                    snapshot, since = self._snapshot(node), count
        except Exception as error:
            if not hasattr(error, "__notes__"):  # Else it comes from an input, which has said so.
                error.add_note(f"Raised in stage {self._label()!r}, after {count} items.")
            raise

    def _first_snapshot(
        self, node: BaseNode[T], start: dict[str, Any]
    ) -> tuple[dict[str, Any], bool]:
        try:
            return self._snapshot(node), True
        except NotImplementedError:  # It has no state to give, so it replays its whole epoch.
            return start, False


class _Never:
    """A sentinel for `iter` that no item equals; as the left operand, it answers for arrays too."""

    def __eq__(self, other: object) -> bool:
        return False

    __hash__ = None  # type: ignore[assignment]


_NEVER = _Never()


class Foreign(_Stepped[T]):
    """A torchdata node. It counts its own epochs, one for each `reset(None)`."""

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
        previous = saved.get("state", saved.get("previous"))
        return {} if previous is None else {self._key: {"previous": previous}}

    def _bind(self, run: Run) -> None:
        self._claim.hold(run)
        self._last: Epoch | None = None
        self._last_start: dict[str, Any] | None = None

    def _position(self, epoch: Epoch, cursor: Cursor) -> BaseNode[T]:
        node, saved, last = self._node, cursor.get(self._key, {}), self._last
        start = None
        if "state" in saved:
            node.reset(copy.deepcopy(saved["state"]))
        elif epoch == last and self._last_start is not None:
            node.reset(copy.deepcopy(start := self._last_start))
        else:
            if "previous" in saved and (last is None or last.number + 1 != epoch.number):
                node.reset(copy.deepcopy(saved["previous"]))
                next(node, None)  # Only a node that has been read moves to its next epoch.
            node.reset(None)
            start = self._first_snapshot(node, {})[0].get("state")
        self._last, self._last_start = Epoch(epoch.number, epoch.passes, epoch.needs_order), start
        return node


class UserNode(_Stepped[T]):
    """A user's subclass of `Node`. Its attributes that hold nodes are its inputs."""

    _kind = "apply"
    _replays = _nests = True

    def __init__(self, node: Node[T]) -> None:
        self._node = node = copy.copy(node)
        self._originals: list[Node[Any]] = []
        _swap_inputs(node, self._note_input)
        super().__init__(*self._originals)
        self._indexed = False

    def _note_input(self, node: Node[Any]) -> Node[Any]:
        if not any(node is seen for seen in self._originals):
            self._originals.append(node)
        return node

    def _length(self) -> int | None:
        try:
            return len(self._node)  # type: ignore[arg-type]
        except TypeError:
            return None

    def _arguments(self) -> dict[str, Any]:
        return {"node": type(self._node).__name__}

    def _tie(self) -> Tie:
        return self._tied_to(Tie.RANK)

    def _bind(self, run: Run) -> None:
        self._feeds = [Input(node) for node in self.inputs]
        feeds = {id(node): feed for node, feed in zip(self._originals, self._feeds, strict=True)}
        self._running: Any = copy.copy(self._node)
        _swap_inputs(self._running, lambda node: feeds[id(node)])

    def _position(self, epoch: Epoch, cursor: Cursor) -> BaseNode[T]:
        saved = cursor.get(self._key, {})
        passes = saved.get("passes", [0] * len(self._feeds))
        for feed, part, number in zip(
            self._feeds, self._input_cursors(cursor), passes, strict=True
        ):
            feed.enter(epoch.in_order(), {"pass": number, "position": part})
        self._running._running_in = epoch.number
        self._running.reset(copy.deepcopy(saved.get("state")))
        if "state" in saved:  # Again, in case `reset` read its inputs or moved them on.
            for feed, part, number in zip(self._feeds, saved["inputs"], passes, strict=True):
                feed.reset({"pass": number, "position": part})
        node: BaseNode[T] = self._running
        return node

    def _snapshot(self, node: BaseNode[T]) -> dict[str, Any]:
        states = [feed.get_state() for feed in self._feeds]
        return {
            **super()._snapshot(node),
            "inputs": [state["position"] for state in states],
            "passes": [state["pass"] for state in states],
        }


class Input(BaseNode[Any]):
    """What a running user's node sees as its input. `reset()` starts another pass over it."""

    def __init__(self, plan: Operation[Any]) -> None:
        super().__init__()
        self._plan = plan

    def enter(self, epoch: Epoch, state: dict[str, Any]) -> None:
        self._epoch = epoch
        self.reset(state)

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is None:
            if self._tap is None:
                return
            initial_state = {"pass": self._pass + 1, "position": {}}
        self._pass: int = initial_state["pass"]
        self._start: Cursor = initial_state["position"]
        self._tap: Tap | None = None

    load_state_dict = reset

    def next(self) -> Any:
        if self._tap is None:
            epoch = self._epoch.at_pass(self._pass) if self._pass else self._epoch
            self._tap = Tap(self._plan._open(epoch, self._start), self._start)
        ready = self._tap.ready or self._tap.refill()
        if ready is None:
            raise StopIteration
        return ready.popleft()

    def get_state(self) -> dict[str, Any]:
        return {"pass": self._pass, "position": self._tap.cursor() if self._tap else self._start}

    def __len__(self) -> int:
        return len(self._plan)


def _swap_inputs(node: object, swap: Callable[[Node[Any]], Any]) -> None:
    for name, value in list(vars(node).items()):
        if isinstance(value, Node):
            setattr(node, name, swap(value))
        elif type(value) in (list, tuple) and value and all(isinstance(v, Node) for v in value):
            setattr(node, name, type(value)(map(swap, value)))
        elif type(value) is dict and value and all(isinstance(v, Node) for v in value.values()):
            setattr(node, name, {key: swap(each) for key, each in value.items()})
