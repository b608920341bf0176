"""A whole graph in one subprocess, for `prefetch(backend="process")`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

from spdl_nodes.engine import tracing
from spdl_nodes.engine.child import Child
from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import WorkerDied
from spdl_nodes.engine.hooks import Hook
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.process import ProcessWorker
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stats import BufferStats, StageStats
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.nodes.shard import pinned
from spdl_nodes.nodes.watching import unwatched

T = TypeVar("T", covariant=True)

# Figures go with a chunk at most this often, and always with the end of a stream.
_FIGURES_SECONDS = 0.02


@dataclass(eq=False)
class _Served:
    """The graph as the subprocess holds it."""

    graph: Operation[Any]
    hooks: list[Hook]
    graph_id: int
    first_id: int
    plan: Operation[Any] | None = None
    figures_sent: float = 0.0
    streams: dict[int, tuple[Epoch, Iterator[Chunk]]] = field(default_factory=dict)


class Remote(Operation[T]):
    """Stands in a plan for its input, which is planned in the subprocess instead.

    Only the thread of `worker` may pull from it.
    """

    _kind = "remote"
    _transparent = _keeps_positions = True

    def __init__(self, node: Operation[T], run: Run) -> None:
        super().__init__(node._rebuilt(pinned)._rebuilt(unwatched))
        self.worker = ProcessWorker(single_threaded=False)
        self._original = node
        # A thread over there keeps the graph working while a chunk is being sent.
        graph = self.input.prefetch(1, across_epochs=False)._as_operation()
        # Planning may add nodes, and `on_error="replace"` plans its input again.
        self._id = run.take_ids(4 * len(list(graph._walk())))
        self._served = _Served(graph, run.hooks, run.id, self._id)
        self._run, self._numbers = run, itertools.count()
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
                traces = tracing.spans is not None
                chunk, failures, figures, spans = worker.call(_pull, token, number, traces)
                epoch.failures.extend(failures)
                self._keep(figures)
                tracing.add(*spans)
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

    def _keep(self, figures: list[StageStats | BufferStats]) -> None:
        for row in figures:
            if isinstance(row, BufferStats):
                self._run.buffers[row.id] = row
            else:
                self._run.remote[row.id] = row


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
    served.plan = served.plan or served.graph._plan(
        Run(served.hooks, served.graph_id, served.first_id)
    )
    for old in abandoned:
        if old in served.streams:
            served.streams.pop(old)[0].scope.cancel()
    epoch = Epoch(*there, scope=served.plan._run.scope())
    served.streams[number] = epoch, served.plan._open(epoch, cursor, indices)
    return bool(epoch.others_go_on)


def _pull(child: Child, token: int, number: int, traces: bool) -> tuple[Any, ...]:
    served: _Served = child.cargo[token]
    assert served.plan is not None
    epoch, chunks = served.streams[number]
    spans = tracing.follow(traces)
    chunk: Chunk | Exception | None
    try:
        chunk = next(chunks, None)
    except Exception as error:
        chunk = error
    figures: list[StageStats | BufferStats] = []
    if not isinstance(chunk, Chunk) or monotonic() - served.figures_sent > _FIGURES_SECONDS:
        stats, served.figures_sent = served.plan._run.read_stats(), monotonic()
        figures = [*stats.stages, *(row for row in stats.buffers if row.id != served.plan._id)]
    return chunk, epoch.take_failures(), figures, spans + tracing.follow(traces)
