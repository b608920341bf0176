"""What a started graph owns, and the figures that it gathers."""

import itertools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol, TypeVar

from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.epoch import Scope
from spdl_nodes.engine.errors import Cancelled
from spdl_nodes.engine.hooks import Hook, StageInfo, entered
from spdl_nodes.engine.meter import Consumer, Ledger, Meter
from spdl_nodes.engine.stats import BufferStats, StageStats, Stats

_log = logging.getLogger("spdl_nodes")
_graph_ids = itertools.count()


class Resource(Protocol):
    name: str

    def close(self) -> None: ...

    def join(self, deadline: float) -> bool: ...


R = TypeVar("R", bound=Resource)


class Run:
    """Owns a graph's pools. It refers to no node or user object, so it can outlive them."""

    def __init__(self, hooks: Iterable[Hook] = (), id: int | None = None, next_id: int = 0) -> None:
        """A part of a graph in a subprocess has the graph's `id`, and stage ids from `next_id`."""
        self.id = next(_graph_ids) if id is None else id
        self.next_id = next_id
        self.closed = False
        #: The figures of the stages and of the buffers, by id.
        self.meters: dict[int, Meter] = {}
        self.buffers: dict[int, BufferStats] = {}
        #: The latest figures from subprocesses.
        self.remote: dict[int, StageStats] = {}
        self.consumer, self.ledger = Consumer(), Ledger()
        #: Resources that stages share, by kind.
        self.shared: dict[Any, Any] = {}
        self.lock = threading.Lock()
        self._hooks = [weakref.ref(hook) for hook in hooks]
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

    def take_ids(self, count: int = 1) -> int:
        """Return the first of `count` new ids."""
        self.next_id += count
        return self.next_id - count

    def meter(self, id: int, name: str, location: str | None) -> Meter:
        if id not in self.meters:
            self.meters[id] = Meter(name, 0, id=id, location=location)
        return self.meters[id]

    def read_stats(self) -> Stats:
        """Any thread may call it."""
        stages = [meter.snapshot() for meter in self.meters.copy().values()]
        stages += map(replace, self.remote.copy().values())
        buffers = [replace(buffer) for _, buffer in sorted(self.buffers.copy().items())]
        consumer = self.consumer
        waited, away = consumer.times()
        return Stats(
            tuple(sorted(stages, key=lambda stage: stage.id)),
            tuple(buffers),
            *(consumer.items, waited + away, waited, consumer.startup),
        )

    @property
    def hooks(self) -> list[Hook]:
        return [hook for reference in self._hooks if (hook := reference()) is not None]

    def info(self, stage: StageStats) -> StageInfo:
        return StageInfo(
            self.id, stage.id, stage.name, stage.workers, stage.backend, stage.location
        )

    def hooked(self, chunks: Iterator[Chunk], scope: Scope, *stages: Meter) -> Iterator[Chunk]:
        """Return `chunks`, inside the hooks of the `stages` that make them."""
        return self._hooked(chunks, scope, stages) if self._hooks else chunks

    def _hooked(
        self, chunks: Iterator[Chunk], scope: Scope, stages: tuple[Meter, ...]
    ) -> Iterator[Chunk]:
        def leave() -> None:  # An error's traceback may keep this generator for long.
            try:
                stack.close()
            except Exception:
                _log.exception("a hook failed while stage %r was being stopped", stages[0].name)

        with ExitStack() as stack:
            managers = (hook.stage(self.info(stage)) for stage in stages for hook in self.hooks)
            stack.enter_context(entered(managers))
            scope.wakers.add(leave)
            try:
                yield from chunks
            except (GeneratorExit, Cancelled):
                leave()
                raise
            finally:
                scope.wakers.discard(leave)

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
