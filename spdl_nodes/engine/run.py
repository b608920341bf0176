"""What a started graph owns, and the figures that it gathers."""

import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol, TypeVar

from spdl_nodes.engine.epoch import Scope


class Resource(Protocol):
    name: str

    def close(self) -> None: ...

    def join(self, deadline: float) -> bool: ...


R = TypeVar("R", bound=Resource)


@dataclass
class StageStats:
    name: str
    workers: int
    items: int = 0
    failures: int = 0
    #: Time spent in the stage's function, summed over its workers.
    seconds: float = 0.0


@dataclass(frozen=True)
class Stats:
    """Totals for each stage that calls a function or reads data, upstream first."""

    stages: tuple[StageStats, ...]

    @property
    def bottleneck(self) -> str | None:
        """The name of the stage that has needed the most time per worker."""
        used = [stage for stage in self.stages if stage.items]
        slowest = max(used, key=lambda stage: stage.seconds / max(stage.workers, 1), default=None)
        return None if slowest is None else slowest.name

    def __iter__(self) -> Iterator[StageStats]:
        return iter(self.stages)


class Run:
    """Owns a graph's pools. It refers to no node or user object, so it can outlive them."""

    def __init__(self) -> None:
        self.closed = False
        self.stats: list[StageStats] = []
        #: Resources that stages share, by kind.
        self.shared: dict[Any, Any] = {}
        self.lock = threading.Lock()
        self._resources: list[Resource] = []
        # Not a WeakSet, which cannot be listed while another thread adds to it.
        self._scopes: set[weakref.ref[Scope]] = set()
        self._pid = os.getpid()

    def own(self, resource: R) -> R:
        self._resources.append(resource)
        if self.closed:
            resource.close()
        return resource

    def disown(self, resource: Resource) -> None:
        self._resources.remove(resource)

    def scope(self) -> Scope:
        scope = Scope()
        self._scopes.add(weakref.ref(scope, self._scopes.discard))
        if self.closed:
            scope.cancel()
        return scope

    def stage_stats(self, name: str, workers: int) -> StageStats:
        self.stats.append(stats := StageStats(name, workers))
        return stats

    def close(self, timeout: float) -> list[str]:
        """Stop everything, and return the names of the stages that did not stop in time."""
        if self._pid != os.getpid():  # A forked child must leave its parent's workers alone.
            return []
        self.closed = True
        for reference in self._scopes.copy():
            if scope := reference():
                scope.cancel()
        resources = self._resources.copy()
        for resource in resources:
            resource.close()
        deadline = monotonic() + timeout
        return [resource.name for resource in resources if not resource.join(deadline)]
