"""What a stream is opened with: its epoch, and the scope that cancels it."""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakSet

from spdl_nodes.engine.errors import Cancelled
from spdl_nodes.engine.seeds import make_key


class Scope:
    """Lets any thread cancel a stream, and wakes whatever waits in it."""

    def __init__(self) -> None:
        self.cancelled = False
        self.wakers: set[Callable[[], object]] = set()
        #: The generators that read users' iterables. Only the pulling thread touches them.
        self.sources: WeakSet[Generator[Any, None, None]] = WeakSet()

    def cancel(self) -> None:
        self.cancelled = True
        for wake in self.wakers.copy():
            wake()

    def close_sources(self) -> None:
        """Free-threaded Python would finalise them only when their idle thread next runs."""
        for source in list(self.sources):
            with suppress(Exception):  # As when a generator is dropped.
                source.close()

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled


@dataclass(frozen=True)
class Failure:
    """An error that a stage tolerated."""

    stage: str
    epoch: int
    position: int
    #: A short description of the item; the item itself is not kept.
    item: str
    error: Exception


@dataclass(frozen=True)
class Epoch:
    number: int
    #: Which pass this is, of each operation downstream that opens its input more than once.
    passes: tuple[int, ...] = ()
    #: Something downstream resumes by replaying items, so `ordered=False` must keep its order.
    needs_order: bool = False
    #: Start workers on opening, not at the first pull.
    eager: bool = field(default=False, compare=False)
    #: A prefetch is going to open the next epoch as soon as this one ends.
    runs_on: bool = field(default=False, compare=False)
    scope: Scope = field(default_factory=Scope, compare=False)
    #: Stages append here; the consumer takes them away.
    failures: list[Failure] = field(default_factory=list, compare=False)
    #: What streams opened in one epoch share.
    shared: dict[Any, Any] = field(default_factory=dict, compare=False)
    #: Other ranks have items left, so this rank must not move on alone when it has none.
    others_go_on: list[bool] = field(default_factory=list, compare=False)

    @property
    def identity(self) -> tuple[int, ...]:
        """Equal for epochs that give the same items. First passes are as if unrepeated."""
        return (self.number, *self.passes) if any(self.passes) else (self.number,)

    def key(self, seed: int, salt: str) -> int:
        """Return the key of an operation's random draws."""
        return make_key(seed, salt, *self.identity)

    def take_failures(self) -> list[Failure]:
        taken = self.failures.copy()
        del self.failures[: len(taken)]
        return taken

    def in_order(self) -> "Epoch":
        return replace(self, needs_order=True)

    def at_pass(self, number: int) -> "Epoch":
        return replace(self, passes=(*self.passes, number))
