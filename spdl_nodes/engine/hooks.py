"""Hooks: users' code around each stage, and around each call in it.

Sub-interpreters import this module, so it may not import NumPy or torch when loaded.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StageInfo:
    """Which stage a hook is called for."""

    #: Tells the running graphs of one trainer apart.
    graph: int
    #: The stage's id in `stats()`.
    id: int
    name: str
    #: The count that it started with; 0 is inline.
    workers: int
    backend: str
    #: The "path:line" that added it to the graph.
    location: str | None


class Hook:
    """Override either method with a context manager, and pass an instance to `node.watch`.

    A hook sees errors but cannot suppress them. Its own count as the stage's.

    >>> import contextlib
    >>> class Echo(sn.Hook):
    ...     @contextlib.contextmanager
    ...     def task(self, info, item):
    ...         print(info.name, item)
    ...         yield
    >>> list(sn.source([-1]).map(abs).watch(Echo()))
    map(abs) -1
    [1]
    """

    def stage(self, info: StageInfo) -> AbstractContextManager[Any]:
        """Surround each pass of a stage over its input, on the thread that pulls it."""
        return nullcontext()

    def task(self, info: StageInfo, item: Any) -> AbstractContextManager[Any]:
        """Surround each call, in the worker that makes it. A process has its own copy of `self`."""
        return nullcontext()


@dataclass(frozen=True)
class TaskHooks:
    info: StageInfo
    hooks: tuple[Hook, ...]

    @classmethod
    def of(cls, info: StageInfo, hooks: Iterable[Hook]) -> "TaskHooks | None":
        """Leave out the hooks that have no `task`, which then need not pickle."""
        wanted = tuple(hook for hook in hooks if type(hook).task is not Hook.task)
        return cls(info, wanted) if wanted else None

    def around(self, *items: Any) -> AbstractContextManager[None]:
        return entered(hook.task(self.info, item) for item in items for hook in self.hooks)


@contextmanager
def entered(managers: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter all. None can swallow an error, which would leave an item with no output."""
    failure: BaseException | None = None
    with ExitStack() as stack:
        try:
            for manager in managers:
                stack.enter_context(manager)
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure
