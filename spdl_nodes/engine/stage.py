"""A task on its backend: the part of a transform that is the same for all of them."""

from collections.abc import Iterator

from spdl_nodes.engine.backends import make_backend
from spdl_nodes.engine.chunk import CHUNK_SECONDS, MAX_CHUNK, Chunk, Sizer
from spdl_nodes.engine.dask import DASK_CHUNK_SECONDS, is_dask, tasks_to_fill
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.notes import locate
from spdl_nodes.engine.options import Settings
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.window import JobLost, Result, Window, run_inline
from spdl_nodes.engine.work import Task

# A trip to another process costs more than one to a thread, so it carries more.
_REMOTE_CHUNK_SECONDS = 0.01


class Stage:
    """Lives as long as the run, so that workers and the learnt chunk size outlive epochs."""

    def __init__(
        self,
        run: Run,
        name: str,
        task: Task,
        settings: Settings,
        *,
        depth: int = 0,
        is_async: bool = False,
        chunk_seconds: float = CHUNK_SECONDS,
        chunk_limit: int = MAX_CHUNK,
    ) -> None:
        """`depth` counts the nodes upstream; a `PriorityExecutor` serves deeper stages first."""
        workers = settings.worker_count()
        if workers and is_dask(settings.backend):
            chunk_seconds = max(chunk_seconds, DASK_CHUNK_SECONDS)
            if settings.workers in (None, "auto"):
                workers = max(workers, tasks_to_fill(settings.backend))
        if is_async or settings.timeout is not None:
            workers, chunk_limit = max(workers, 1), 1
        if workers and settings.backend != "thread":
            chunk_seconds = max(chunk_seconds, _REMOTE_CHUNK_SECONDS)
        self.name, self.stats = name, run.stage_stats(name, workers)
        self._task, self._sizer = task, Sizer(chunk_seconds, chunk_limit)
        self._window = None
        if workers:
            kind = settings.backend if settings.worker_count() else "thread"
            backend = make_backend(run, name, workers, "async" if is_async else kind, depth)
            self._window = Window(task, backend, workers, self._sizer, settings.timeout)

    def results(self, chunks: Iterator[Chunk], epoch: Epoch, ordered: bool) -> Iterator[Result]:
        if self._window is None:
            # It starts small each time, so that a short loop does little work in vain.
            sizer = Sizer(self._sizer.target, self._sizer.limit)
            return self._counted(run_inline(self._task, chunks, sizer, epoch.scope))
        if epoch.eager:
            self._window.backend.start()
        return self._counted(self._window.run(chunks, epoch.scope, ordered))

    def _counted(self, results: Iterator[Result]) -> Iterator[Result]:
        stats = self.stats
        try:
            for result in results:
                stats.items += len(result[0])
                stats.seconds += result[1].seconds
                yield result
                del result
            return
        except JobLost as raised:
            lost = raised
        item = self._task.identify_key(lost.item.items[0])
        locate(lost.error, self.name, lost.item.positions[0], item)
        raise lost.error
