"""Threads that run jobs. The process and interpreter backends are these threads with a helper."""

import atexit
import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic, perf_counter
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakSet

from spdl_nodes.engine.crowding import linked_symbols
from spdl_nodes.engine.current_gpu import on_current_gpu
from spdl_nodes.engine.running import run_for
from spdl_nodes.engine.work import Outcome, Task

if TYPE_CHECKING:
    from spdl_nodes.engine.epoch import Scope

_EXIT_SECONDS = 1.0


class Inbox:
    """Finished jobs. The driver sleeps until it has something to do: a wake is what costs most."""

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self._signal: SimpleQueue[None] = SimpleQueue()
        self._awaited: Job | None = None
        self._enough: float = math.inf

    def put(self, job: "Job") -> None:
        self.jobs.append(job)
        if job is self._awaited or len(self.jobs) >= self._enough:
            self._enough = math.inf
            self.wake()

    def wake(self) -> None:
        self._signal.put(None)

    def wait(self, awaited: "Job | None", enough: int, timeout: float | None) -> None:
        """Sleep until `awaited`, or `enough` others, have finished. It may return early."""
        self._awaited, self._enough = awaited, enough
        try:
            if not self.jobs:
                self._signal.get(timeout=timeout)
        except Empty:
            pass
        finally:
            self._awaited, self._enough = None, math.inf


class Job:
    """One call of a task. Whoever finishes it puts it on `finished`."""

    __slots__ = (
        *("task", "keys", "seconds", "finished", "scope", "cpu_weight", "cancelled", "started"),
        *("cold", "worker", "offset", "future", "on_cancel", "result"),
    )

    def __init__(self, task: Task, keys: Any, seconds: float, finished: Inbox) -> None:
        self.task = task
        self.keys = keys
        self.seconds = seconds
        self.finished = finished
        #: Cancelled once nobody waits for the result.
        self.scope: Scope | None = None
        #: For how many jobs its CPU time stands.
        self.cpu_weight = 1
        self.cancelled = False
        self.started: float | None = None
        #: Its worker had to start, or to load the task, first.
        self.cold = False
        self.worker: Any = None
        #: Where in `keys` the worker was, if the whole job is lost.
        self.offset = 0
        self.future: Any = None
        #: Set while the job runs somewhere that can stop it.
        self.on_cancel: Callable[[], None] | None = None
        self.result: Outcome | BaseException | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if (stop := self.on_cancel) is not None:
            stop()

    def finish(self, result: Outcome | BaseException) -> None:
        self.result, self.keys = result, None
        finished = self.finished
        del self.finished  # Or an abandoned result would wait for the cycle collector.
        finished.put(self)

    def __call__(self, worker: "Worker") -> None:
        if self.cancelled:
            return
        self.worker = worker
        try:
            outcome = worker.run(self)
        except BaseException as error:
            self.finish(error)
        else:
            self.finish(outcome)


class Backend(Protocol):
    """Where a stage's jobs run."""

    def submit(self, job: Job) -> None: ...

    def start(self) -> None:
        """Start the workers before they are needed."""

    def resize(self, workers: int) -> None:
        """Run that many jobs at once, from now on or after those that have been submitted."""

    def abandon(self, job: Job) -> None:
        """Give up on a job that has overrun its timeout, and free its place for another."""


class Worker:
    """Runs jobs on the thread that owns it."""

    def __init__(self) -> None:
        self.retired = False

    def open(self) -> None:
        """Get ready, on the worker's thread."""

    def run(self, job: Job) -> Outcome:
        job.started = perf_counter()
        return run_for(job.scope, job.task, job.keys, job.seconds, job.cpu_weight)

    def interrupt(self) -> None:
        """Stop the running job if that can be done. Called from any thread."""

    def close(self) -> None:
        """Release everything, on the worker's thread."""


class SerialWorker(Worker):
    """One of several threads: each would otherwise start a team of OpenMP threads in torch."""

    def open(self) -> None:
        if torch := sys.modules.get("torch"):
            torch.get_num_threads()  # A thread's first call into torch resets its setting.
            # `torch.set_num_threads` would also change the default for the trainer's threads.
            with suppress(AttributeError, OSError, TypeError):
                linked_symbols().omp_set_num_threads(1)


def worker_class(backend: str) -> Callable[[], Worker]:
    if backend == "process":
        from spdl_nodes.engine.process import ProcessWorker

        return ProcessWorker
    if backend == "interpreter":
        from spdl_nodes.engine.interpreter import InterpreterWorker

        return InterpreterWorker
    return SerialWorker


class Pool:
    """Up to `size` daemon threads, started on demand. An idle one refers to no user object."""

    def __init__(
        self, name: str, size: int, make_worker: Callable[[], Worker] = Worker, queue: Any = None
    ) -> None:
        self.name, self._size, self._make_worker = name, size, make_worker
        self._queue = SimpleQueue() if queue is None else queue
        self._threads: dict[Worker, threading.Thread] = {}
        self._active = 0
        self._growing = threading.Lock()
        self._closed = False
        _POOLS.add(self)

    def submit(self, job: Callable[[Worker], None]) -> None:
        if self._closed:
            return
        self._queue.put(job)
        if self._active < self._size:
            self._add_thread()

    def start(self) -> None:
        for _ in range(self._size - self._active):
            self._add_thread()

    def resize(self, workers: int) -> None:
        self._size = workers
        for _ in range(self._active - workers):
            self._queue.put(self._retire_if_spare)

    def _retire_if_spare(self, worker: Worker) -> None:
        with self._growing:
            if self._active > self._size:
                self._active -= 1
                worker.retired = True

    def abandon(self, job: Job) -> None:
        job.worker.retired = True
        job.worker.interrupt()
        with self._growing:
            self._active -= 1
        self._add_thread()

    def close(self) -> None:
        """Tell the threads to end. Takes no lock, because the garbage collector calls it."""
        self._closed = True
        self._queue.put(None)
        for worker in self._threads.copy():
            worker.interrupt()

    def join(self, deadline: float) -> bool:
        """Wait until `deadline` on the monotonic clock, and return whether all threads ended."""
        others = [t for t in self._threads.copy().values() if t is not threading.current_thread()]
        for thread in others:
            with suppress(RuntimeError):  # It is only now being started.
                thread.join(max(0.0, deadline - monotonic()))
        return not any(thread.is_alive() for thread in others)

    def _add_thread(self) -> None:
        with self._growing:
            if self._active >= self._size or self._closed:
                return
            worker = self._make_worker()
            name = f"spdl_nodes {self.name}"
            thread = threading.Thread(
                target=on_current_gpu(self._serve), args=(worker,), name=name, daemon=True
            )
            self._threads[worker] = thread
            try:
                thread.start()
            except RuntimeError:  # The system allows no more, so the others do the work.
                del self._threads[worker]
                if not self._active:
                    raise
                self._size = self._active
                return
            self._active += 1

    def _serve(self, worker: Worker) -> None:
        try:
            worker.open()
            while not worker.retired:
                job = self._queue.get()
                if job is None:
                    self._queue.put(None)  # For the next thread.
                    break
                if not self._closed:
                    job.__call__(worker)  # By name, so that it needs no second interpreter loop.
                del job
        finally:
            worker.close()
            if worker.retired and not self._closed:
                del self._threads[worker]


_POOLS: WeakSet[Any] = WeakSet()


@atexit.register
def _end_threads() -> None:
    """Python aborts if it shuts down under a thread that is in torch, so wait a little."""
    pools = list(_POOLS)
    for pool in pools:
        pool.close()
    deadline = monotonic() + _EXIT_SECONDS
    for pool in pools:
        pool.join(deadline)
