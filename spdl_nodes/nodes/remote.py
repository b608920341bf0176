"""A whole graph in one subprocess, for `prefetch(backend="process")`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from spdl_nodes.engine.child import Child
from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import WorkerDied
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.process import ProcessWorker
from spdl_nodes.engine.run import Run, StageStats
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.shard import pinned

T = TypeVar("T", covariant=True)


@dataclass(eq=False)
class _Served:
    """The graph as the subprocess holds it."""

    graph: Operation[Any]
    plan: Operation[Any] | None = None
    streams: dict[int, tuple[Epoch, Iterator[Chunk]]] = field(default_factory=dict)


class Remote(Operation[T]):
    """Stands in a plan for its input, which is planned in the subprocess instead.

    Only the thread of `worker` may pull from it.
    """

    _kind = "remote"
    _transparent = _keeps_positions = True

    def __init__(self, node: Operation[T], run: Run) -> None:
        super().__init__(node._rebuilt(pinned))
        self.worker = ProcessWorker(single_threaded=False)
        self._original = node
        # A thread over there keeps the graph working while a chunk is being sent.
        self._served = _Served(self.input.prefetch(1, across_epochs=False)._as_operation())
        self._run, self._numbers = run, itertools.count()
        self._stats: list[StageStats] = []
        self._abandoned: list[int] = []

    def _is_current(self) -> bool:
        return self._original._placement() == self._placement()

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        number, worker = next(self._numbers), self.worker
        try:
            token = worker.deliver(self._served)
            # Closed here and not when dropped, which may happen on any thread.
            abandoned = [self._abandoned.pop() for _ in range(len(self._abandoned))]
            there = (epoch.number, epoch.passes, epoch.needs_order)
            if worker.call(_open, token, number, abandoned, there, cursor, indices):
                epoch.others_go_on.append(True)
            while True:
                epoch.scope.check()
                chunk, failures, stats = worker.call(_pull, token, number)
                epoch.failures.extend(failures)
                self._copy_stats(stats)
                if not isinstance(chunk, Chunk):
                    break
                yield chunk
                del chunk
        except WorkerDied as error:
            error.add_note(f"It was the prefetch process, which ran:\n{self.input!r}")
            raise
        finally:
            self._abandoned.append(number)
        if chunk is not None:
            raise chunk

    def _copy_stats(self, stats: list[StageStats]) -> None:
        for place, theirs in enumerate(stats):
            if place == len(self._stats):
                self._stats.append(self._run.stage_stats(theirs.name, theirs.workers))
            vars(self._stats[place]).update(vars(theirs))


def _open(
    child: Child,
    token: int,
    number: int,
    abandoned: list[int],
    there: tuple[int, tuple[int, ...], bool],
    cursor: Cursor,
    indices: Indices | None,
) -> bool:
    served: _Served = child.cargo[token]
    served.plan = served.plan or served.graph._plan(Run())
    for old in abandoned:
        if old in served.streams:
            served.streams.pop(old)[0].scope.cancel()
    epoch = Epoch(*there, scope=served.plan._run.scope())
    served.streams[number] = epoch, served.plan._open(epoch, cursor, indices)
    return bool(epoch.others_go_on)


def _pull(child: Child, token: int, number: int) -> tuple[Any, ...]:
    served: _Served = child.cargo[token]
    assert served.plan is not None
    epoch, chunks = served.streams[number]
    chunk: Chunk | Exception | None
    try:
        chunk = next(chunks, None)
    except Exception as error:
        chunk = error
    return chunk, epoch.take_failures(), served.plan._run.stats
