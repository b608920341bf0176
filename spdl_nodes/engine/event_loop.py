"""The one event loop of a graph, for its async functions and sources."""

import asyncio
from collections.abc import AsyncIterable, Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

from spdl_nodes.engine import tracing
from spdl_nodes.engine.epoch import Scope
from spdl_nodes.engine.gate import Gate
from spdl_nodes.engine.pool import Job, Pool, Worker
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.work import placed


class _LoopWorker(Worker):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop

    def open(self) -> None:
        # On its way out, the runner cancels what is left and closes async generators.
        with asyncio.Runner(loop_factory=lambda: self._loop):
            self._loop.run_forever()

    def interrupt(self) -> None:
        if not self.retired:
            self.retired = True
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._loop.stop)


def _loop_of(run: Run, stage: str) -> asyncio.AbstractEventLoop:
    with run.lock:
        if "event loop" not in run.shared:
            loop = run.shared["event loop"] = asyncio.new_event_loop()
            run.own(Pool(f"event loop of {stage}", 1, partial(_LoopWorker, loop))).start()
    shared: asyncio.AbstractEventLoop = run.shared["event loop"]
    return shared


class AsyncBackend:
    """Keeps up to `workers` calls in flight."""

    def __init__(self, run: Run, name: str, workers: int) -> None:
        self._run, self._name, self._gate = run, name, Gate(workers)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lanes: set[asyncio.Task[None]] = set()  # The loop refers to its tasks only weakly.

    def start(self) -> None:
        self._loop = self._loop or _loop_of(self._run, self._name)

    def submit(self, job: Job) -> None:
        if self._gate.enter(job):
            self._soon(self._open_lane, job)

    def resize(self, workers: int) -> None:
        for job in self._gate.resize(workers):
            self._soon(self._open_lane, job)

    def abandon(self, job: Job) -> None:
        self._soon(self._cancel, job)

    def _soon(self, function: Callable[[Job], None], job: Job) -> None:
        self.start()
        assert self._loop is not None
        with suppress(RuntimeError):  # The graph has been closed.
            self._loop.call_soon_threadsafe(function, job)

    def _open_lane(self, job: Job) -> None:
        lane = asyncio.ensure_future(self._lane(job))
        self._lanes.add(lane)
        lane.add_done_callback(self._lanes.discard)

    def _cancel(self, job: Job) -> None:
        if job.result is None and job.worker is not None:
            job.worker.cancel()

    async def _lane(self, first: Job) -> None:
        """Run jobs for as long as any are waiting, which saves making a task for each."""
        job: Job | None = first
        del first
        while job is not None:
            job.worker, job.started = asyncio.current_task(), perf_counter()
            job.on_cancel = partial(self.abandon, job)
            try:
                if not job.cancelled:
                    outcome = await job.task.run_async(job.keys[0])  # type: ignore[attr-defined]
                    job.finish(outcome if tracing.spans is None else placed(outcome))
                    del outcome
            except BaseException as error:
                job.finish(error)
            job.on_cancel = None
            if job.worker.cancelling():  # This task is spent: another takes over.
                if not self._run.closed and (job := self._gate.leave()):
                    self._open_lane(job)
                return
            job = self._gate.leave()


def iterate(stream: AsyncIterable[Any], run: Run, name: str, scope: Scope) -> Iterator[Any]:
    """Read an async iterable from a thread."""
    loop, iterator, end = _loop_of(run, name), aiter(stream), object()

    async def step() -> Any:
        return await anext(iterator, end)

    while True:
        scope.check()
        future = asyncio.run_coroutine_threadsafe(step(), loop)
        scope.wakers.add(future.cancel)
        try:
            scope.check()
            item = future.result()
        except CancelledError:
            scope.check()
            raise
        finally:
            scope.wakers.discard(future.cancel)
            future.cancel()
        if item is end:
            return
        yield item
