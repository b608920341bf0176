"""What any node can do as the root of a graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Self, TypeVar

from torchdata.nodes import BaseNode

from spdl_nodes.engine.background import BackgroundTask
from spdl_nodes.engine.epoch import Failure
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.hooks import Hook
from spdl_nodes.engine.stats import Stats
from spdl_nodes.nodes.driver import Driver
from spdl_nodes.nodes.epoch_iterator import EpochIterator
from spdl_nodes.nodes.handover import Resumed
from spdl_nodes.nodes.watching import watched

if TYPE_CHECKING:
    from spdl_nodes.nodes.node import Node
    from spdl_nodes.nodes.operation import Operation

T = TypeVar("T", covariant=True)


class Root(BaseNode[T]):
    """Epochs, state and the life cycle. A `Driver` does the work, on a copy of the graph."""

    _started: Driver | None = None
    #: Set on the copy of a user's node that a graph is running, to the number of the epoch.
    _running_in: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in ("reset", "next", "get_state"):
            method, inherited = getattr(cls, name), getattr(Root, name)
            if method is not inherited and not hasattr(method, "_when_running"):
                setattr(cls, name, _when_running(method, inherited))

    def __iter__(self) -> Iterator[T]:
        """Return an iterator over one epoch. It takes effect at its first `next()`."""
        return EpochIterator(self._driver)

    def __next__(self) -> T:
        return self.next()

    def __len__(self) -> int:
        """Return the number of items in an epoch, or raise `TypeError` if that is not known."""
        raise TypeError(f"{type(self).__name__} defines no __len__")

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return "\n".join(self._as_operation()._draw())

    def _repr_svg_(self) -> str:
        from spdl_nodes.nodes.picture import draw

        return draw(self._as_operation())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        """Return the same graph at its beginning, with nothing running."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        vars(twin).pop("_started", None)
        return twin

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any] | None]:
        started = self._started is not None and self._running_in is None
        return vars(copy.copy(self)), self.state_dict() if started else None

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any] | None]) -> None:
        vars(self).update(saved[0])
        if saved[1] is not None:
            self.load_state_dict(saved[1])

    @property
    def epoch(self) -> int:
        """The number of the current epoch, from 0."""
        return self._driver.place().epoch if self._running_in is None else self._running_in

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a state that was just loaded is in it.

        Each loop moves to the next epoch by itself, so this is optional.

        >>> node = sn.source(range(9)).shuffle()
        >>> first = list(node)
        >>> node.set_epoch(0)
        >>> list(node) == first
        True
        """
        self._driver.set_epoch(whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last item received, as small, plain data.

        It holds the epoch and positions, never samples, and it starts no worker.

        >>> node, again = sn.source("abc"), sn.source("abc")
        >>> next(node)
        'a'
        >>> _ = again.load_state_dict(node.state_dict())
        >>> list(again)
        ['b', 'c']
        """
        return self.get_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]], strict: bool = True
    ) -> Resumed:
        """Make the next loop go on from a state, or begin the next epoch if nothing is left.

        It also takes all ranks' states, in a list or from `Checkpoint`. Raises `StateMismatch` if
        the state is from another graph, or cannot go on exactly. With `strict=False` the world size
        and a merge's weights may differ: nothing is lost, and the result says how many items are
        `.repeated`.
        """
        return self._driver.load(state_dict, may_roll=True, strict=strict)

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        """Go to `initial_state`; or to the next epoch, if anything was pulled from this one."""
        if self._running_in is not None:
            return
        if initial_state is None:
            self._driver.next_epoch_if_pulled()
        else:
            self._driver.load(initial_state, may_roll=False)

    def next(self) -> T:
        """Return the next item of the current epoch, or raise `StopIteration`."""
        if self._running_in is not None:
            raise NotImplementedError(f"{type(self).__name__} must define next()")
        driver = self._driver
        item: T = (driver.ready or driver.fetch()).popleft()
        return item

    def get_state(self) -> dict[str, Any]:
        """Return the state, under torchdata's name for `state_dict`."""
        if self._running_in is not None:
            raise NotImplementedError(f"{type(self).__name__} defines no get_state()")
        return self._driver.state()

    def start(self) -> Self:
        """Start the workers and fill the prefetch buffers now, without waiting for them."""
        self._driver.start()
        return self

    def close(self, timeout: float = 5) -> None:
        """Stop all workers. The state stays, and a new loop starts them again.

        A thread that is still in user code after `timeout` seconds is abandoned with a warning.
        """
        if self._started is not None:
            self._started.close(timeout)

    def stats(self) -> Stats:
        """Return each stage's figures since the workers started. Print them for a table.

        >>> node = sn.source(range(9)).map(abs)
        >>> _ = list(node)
        >>> node.stats()["map(abs)"].items
        9
        """
        return self._driver.stats()

    def watch(self, *watchers: Hook | BackgroundTask) -> Node[T]:
        """Return this graph with hooks and background tasks. Its output and state stay the same.

        They cover the whole graph that this node becomes part of. See docs/stats.md.
        """
        return watched(self._as_operation(), watchers)

    def failures(self) -> list[Failure]:
        """Return the failures tolerated in the current epoch, at most the last 10,000.

        >>> node = sn.source(["1", "x"]).map(int, on_error="skip")
        >>> list(node), [failure.position for failure in node.failures()]
        ([1], [1])
        """
        return list(self._driver.failures)

    @property
    def _driver(self) -> Driver:
        if self._started is None:
            self._started = Driver(self._as_operation())
        return self._started

    def _as_operation(self) -> Operation[T]:
        """Return a copy of this node in the form that the engine runs."""
        raise NotImplementedError


def _when_running(method: Callable[..., Any], as_root: Callable[..., Any]) -> Callable[..., Any]:
    """A user's method serves the running copy; as a root, the node acts like any other."""

    @wraps(method)
    def choose(self: Root[Any], *args: Any, **kwargs: Any) -> Any:
        return (as_root if self._running_in is None else method)(self, *args, **kwargs)

    choose._when_running = True  # type: ignore[attr-defined]
    return choose
