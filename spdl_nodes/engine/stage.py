"""A task on its backend: the part of a transform that is the same for all of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spdl_nodes.engine import tracing
from spdl_nodes.engine.auto import Adapter, Budget
from spdl_nodes.engine.backends import make_backend
from spdl_nodes.engine.chunk import CHUNK_SECONDS, MAX_CHUNK, Chunk, Sizer
from spdl_nodes.engine.dask import DASK_CHUNK_SECONDS, is_dask, tasks_to_fill
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.hooks import TaskHooks
from spdl_nodes.engine.meter import Meter
from spdl_nodes.engine.notes import locate, say_where_added
from spdl_nodes.engine.options import Settings
from spdl_nodes.engine.pieces import JobLost
from spdl_nodes.engine.readers import ReadEach, Reader
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.window import Result, Window, run_inline
from spdl_nodes.engine.work import Fused, Outcome, Task, Work

# A trip to another process costs more than one to a thread, so it carries more.
_REMOTE_CHUNK_SECONDS = 0.01


class Stage:
    """Lives as long as the run, so that workers and the learnt chunk size outlive epochs."""

    def __init__(
        self,
        run: Run,
        meter: Meter,
        task: Task,
        settings: Settings,
        *,
        reads: Sequence[Meter] = (),
        depth: int = 0,
        is_async: bool = False,
        chunk_seconds: float = CHUNK_SECONDS,
        chunk_limit: int = MAX_CHUNK,
    ) -> None:
        """`reads` are the stages upstream whose work `task` does too, the nearest first.

        `depth` counts the nodes upstream; a `PriorityExecutor` serves deeper stages first.
        """
        workers = settings.worker_count()
        if workers and is_dask(settings.backend):
            chunk_seconds = max(chunk_seconds, DASK_CHUNK_SECONDS)
            if settings.workers in (None, "auto"):
                workers = max(workers, tasks_to_fill(settings.backend))
        if is_async or settings.timeout is not None:
            workers, chunk_limit = max(workers, 1), 1
        if workers and settings.backend != "thread":
            chunk_seconds = max(chunk_seconds, _REMOTE_CHUNK_SECONDS)
        self.name, self.stats, self.reads = meter.name, meter, reads
        self._task, self._ledger, self._window = task, run.ledger, None
        self._sizer, self._batch_in = Sizer(chunk_seconds, chunk_limit), _batch_finder(task)
        if workers:
            kind = (
                "async" if is_async else settings.backend if settings.worker_count() else "thread"
            )
            backend = make_backend(run, self.name, workers, kind, depth)
            meter.workers, meter.backend = workers, kind if isinstance(kind, str) else "executor"
            meter._adapts = settings.workers == "auto" and isinstance(kind, str)
            self._window = Window(
                task, backend, workers, self._sizer, meter, run.ledger, settings.timeout
            )
            self._window.samples_cpu = not reads
            if meter._adapts:
                budget = run.shared.setdefault(Budget, Budget())
                self._window.adapter = Adapter(kind, workers, budget, backend.resize)
        for read in reads:
            read._host, read.workers, read.backend = meter.id, meter.workers, meter.backend
        if not meter._is_source:
            task.hooks = TaskHooks.of(run.info(meter), run.hooks)

    def results(self, chunks: Iterator[Chunk], epoch: Epoch, ordered: bool) -> Iterator[Result]:
        if self._window is None:
            # It starts small each time, so that a short loop does little work in vain.
            sizer = Sizer(self._sizer.target, self._sizer.limit)
            return self._counted(run_inline(self._task, chunks, sizer, epoch.scope))
        if epoch.eager:
            self._window.backend.start()
        return self._counted(self._window.run(chunks, epoch.scope, ordered))

    def _counted(self, results: Iterator[Result]) -> Iterator[Result]:
        try:
            for result in results:
                self._count(*result)
                yield result
                del result
            return
        except JobLost as raised:
            lost = raised
        item = self._task.identify_key(lost.item.items[0])
        locate(lost.error, self.name, lost.item.positions[0], item)
        say_where_added(lost.error, self.stats)
        raise lost.error

    def _count(self, chunk: Chunk, outcome: Outcome) -> None:
        meter, window = self.stats, self._window
        items, seconds, cpu = len(outcome.outputs), outcome.seconds, outcome.cpu
        if window is None:
            meter._held += seconds
            self._ledger.seconds += seconds
            self._ledger.cpu += cpu
        else:
            meter.workers = window.workers
            meter._load += seconds / window.workers
        if tracing.spans is not None and outcome.thread:
            where = outcome.process, outcome.thread
            tracing.add(
                tracing.Span(self.name, meter.backend, outcome.started, seconds, *where, items)
            )
        for read, spent in zip(self.reads, outcome.reads, strict=False) if outcome.reads else ():
            read.workers = meter.workers
            self._add(read, chunk, *spent)
            read._queued += spent.cpu * outcome.crowding
            read._own_load += spent.seconds / max(meter.workers, 1)
            seconds, cpu = max(seconds - spent.seconds, 0.0), max(cpu - spent.cpu, 0.0)
        if self._batch_in is None:
            meter.add(items, seconds, cpu, outcome.times)
        else:
            self._add(meter, chunk, seconds, cpu, outcome.times)
        meter._queued += cpu * outcome.crowding
        meter._own_load += seconds / (meter.workers or 1)
        if outcome.failed and (last := outcome.outputs[outcome.failed[-1]]).item is None:
            say_where_added(last.error, *self.reads)

    def _add(
        self, meter: Meter, chunk: Chunk, seconds: float, cpu: float, times: Sequence[float]
    ) -> None:
        if meter._is_source and self._batch_in is not None:  # A source's items are samples.
            meter.add(sum(map(len, map(self._batch_in, chunk.items))), seconds, cpu)
        else:
            meter.add(len(chunk.items), seconds, cpu, times)


def _batch_finder(task: Any) -> Callable[[Any], Any] | None:
    """If `task` reads whole batches, return the function from its key to a batch's keys."""
    if not isinstance(task, Work):
        return None
    if isinstance(task.read, Fused):
        inner = _batch_finder(task.read.work)
    else:
        inner = _same if isinstance(task.read or task.function, ReadEach) else None
    if inner is None or not task.takes_seeds:
        return inner
    return lambda pair: inner(pair[0])


def _same(keys: Any) -> Any:
    return keys


def read_inline(
    read: Reader, chunks: Iterator[Chunk], epoch: Epoch, meter: Meter, run: Run
) -> Iterator[Chunk]:
    """Turn keys into items on the pulling thread."""
    meter._is_source = True
    stage = Stage(run, meter, Work(read.name, read), Settings())
    return run.hooked(_read(stage.results(chunks, epoch, True), meter), epoch.scope, meter)


def _read(results: Iterator[Result], meter: Meter) -> Iterator[Chunk]:
    for chunk, outcome in results:
        if not outcome.failed:
            yield chunk.holding(outcome.outputs)
            continue
        if len(chunk) > 1:
            yield chunk.holding(outcome.outputs)[:-1]
        say_where_added(error := outcome.outputs[-1].error, meter)
        raise error
