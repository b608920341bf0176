"""Runs a user's subclass of `Node`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torchdata.nodes import BaseNode

from spdl_nodes.engine.chunk import Cursor, Tap
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.foreign import Stepped, Stepper
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.state import Tie

T = TypeVar("T", covariant=True)


class UserNode(Stepped[T]):
    """A user's subclass of `Node`. Its attributes that hold nodes are its inputs."""

    _kind = "apply"
    _replays = _nests = _count_varies = True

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

    def _carry(self, cursor: Cursor) -> Cursor:
        carried = cursor.get(self._key, {}).get("carried")
        return {self._key: {"inputs": carried}} if carried else super()._carry(cursor)

    def _bind(self, run: Run) -> None:
        self._idle: tuple[Any, list[Input]] | None = None

    def _running_copy(self) -> tuple[Any, list["Input"]]:
        feeds = [Input(node) for node in self.inputs]
        by_id = {id(node): feed for node, feed in zip(self._originals, feeds, strict=True)}
        running = copy.copy(self._node)
        _swap_inputs(running, lambda node: by_id[id(node)])
        return running, feeds

    def _position(self, epoch: Epoch, cursor: Cursor) -> Stepper:
        # One copy serves epoch after epoch; a stream that overlaps another gets its own.
        (running, feeds), self._idle = self._idle or self._running_copy(), None
        stepper, saved = Stepper(running, epoch, feeds), cursor.get(self._key, {})
        stepper.released = partial(self._release, running, feeds)
        passes = saved.get("passes", [0] * len(feeds))
        states = [
            {"pass": number, "position": part}
            for number, part in zip(passes, self._input_cursors(cursor), strict=True)
        ]
        for feed, state in zip(feeds, states, strict=True):
            feed.enter(epoch.in_order(), state)
        running._running_in = epoch.number
        running.reset(copy.deepcopy(saved.get("state")))
        if "state" in saved:  # Again, in case `reset` read its inputs or moved them on.
            for feed, state in zip(feeds, states, strict=True):
                feed.reset(state)
        return stepper

    def _release(self, running: Any, feeds: list["Input"]) -> None:
        for feed in feeds:
            feed.reset(feed.get_state())  # Ends what feeds it.
        self._idle = running, feeds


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

    def carried(self) -> Cursor:
        return self._plan._carry(self.get_state()["position"])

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
