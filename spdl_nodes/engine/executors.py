"""Stages on executors that the graph does not own."""

import concurrent.futures
import heapq
import itertools
import threading
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from time import monotonic, perf_counter
from typing import Any, Literal, ParamSpec, TypeVar

from spdl_nodes.engine import pickling, shipment
from spdl_nodes.engine.dask import DASK_CHUNK_SECONDS, ClientWatch, is_dask
from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.engine.gate import Gate
from spdl_nodes.engine.hooks import TaskHooks
from spdl_nodes.engine.limits import own_cpus
from spdl_nodes.engine.options import check_backend
from spdl_nodes.engine.pool import Inbox, Job, Pool, Worker, worker_class
from spdl_nodes.engine.work import Outcome

P = ParamSpec("P")
R = TypeVar("R")

_EXIT_SECONDS = 5  # Idle workers end at once. Only an abandoned one takes this long.
# A larger function is sent only once a worker has said that it lacks it.
_SENT_WITH_EACH_TASK = 1 << 16


class ExecutorBackend:
    """Any `concurrent.futures.Executor`."""

    def __init__(self, executor: Executor, workers: int) -> None:
        self._executor, self._gate = executor, Gate(workers)
        self._holding: dict[Job, None] = {}
        self._least_seconds = 4 * DASK_CHUNK_SECONDS if is_dask(executor) else 0.0
        # Else Dask would pickle and hash each task several times, to find equal ones.
        self._options = {"pure": False} if is_dask(executor) else {}
        self._watch = ClientWatch(executor) if is_dask(executor) else None

    def start(self) -> None:
        """The executor starts its own workers."""

    def resize(self, workers: int) -> None:
        for job in self._gate.resize(workers):
            self._launch(job)

    def submit(self, job: Job) -> None:
        if self._gate.enter(job):
            self._launch(job)

    def abandon(self, job: Job) -> None:
        self._release(job)

    def _launch(self, job: Job | None) -> None:
        while job is not None:
            self._holding[job] = None
            try:
                self._dispatch(job)
                return
            except Exception as error:
                del self._holding[job]
                job.finish(error)
                job = self._gate.leave()

    def _dispatch(self, job: Job) -> None:
        job.seconds = max(job.seconds, self._least_seconds)  # Before it hands items back.
        self._send(_Call(job, whole=False))

    def _send(self, call: "_Call") -> None:
        function: Any = call
        future = self._executor.submit(function, **self._options)
        if self._watch is not None:
            self._watch.add(future)
        future.add_done_callback(partial(self._done, call.job))

    def _done(self, job: Job, future: Future[Any]) -> None:
        if future.cancelled():  # By a shutdown, which holds the lock that `submit` would need.
            self._holding.pop(job, None)
            waiting: Job | None = job
            while waiting is not None:
                waiting.finish(RuntimeError("the executor was shut down, or cancelled the task"))
                waiting = self._gate.leave()
            return
        try:
            result = future.result()
            if isinstance(result, bytes) and result == shipment.LACKS_TASK:
                self._send(_Call(job, whole=True))
                return
            job.finish(shipment.read_reply(result) if isinstance(result, bytes) else result)
        except BaseException as error:
            job.finish(error)
        self._release(job)

    def _release(self, job: Job) -> None:
        if self._holding.pop(job, self) is None:  # Once, though a job can time out and then end.
            self._launch(self._gate.leave())


class _Call:
    """Runs a job as it is, or, if the executor pickles it, with our own pickling both ways."""

    def __init__(self, job: Job, whole: bool) -> None:
        self.job, self._whole = job, whole

    def __call__(self) -> Outcome:
        return Outcome([]) if self.job.cancelled else Worker().run(self.job)

    def __reduce__(self) -> tuple[Any, ...]:
        job = self.job
        job.started = perf_counter()
        token, task = shipment.once(job.task, shipment.as_bytes)
        arguments = (pickling.dumps(job.keys), job.seconds, uuid.uuid4().hex)
        sent = task if self._whole or len(task) <= _SENT_WITH_EACH_TASK else None
        return partial, (shipment.run_packed, token, sent, *arguments)


class _PriorityQueue:
    """Hands out the deepest stage's job first. Putting None takes no lock, as `Pool` needs."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int, Any]] = []
        self._tickets: SimpleQueue[bool] = SimpleQueue()
        self._order, self._lock = itertools.count(), threading.Lock()

    def put(self, job: Any) -> None:
        if job is not None:
            with self._lock:
                heapq.heappush(self._heap, (-job.priority, next(self._order), job))
        self._tickets.put(job is not None)

    def get(self) -> Any:
        if not self._tickets.get():
            return None
        with self._lock:
            return heapq.heappop(self._heap)[2]


class PriorityExecutor(Executor):
    """One pool of threads, processes or interpreters for several stages, later stages first.

    Pass it as `backend=`. Finishing items before starting new ones keeps latency and memory low.
    A pickled copy has the same settings and its own workers. It is also an ordinary `Executor`.

    >>> with PriorityExecutor(4) as pool:
    ...     list(sn.source([-1, 2]).map(abs, backend=pool).map(str, backend=pool))
    ['1', '2']
    """

    def __init__(
        self,
        max_workers: int | None = None,
        backend: Literal["thread", "process", "interpreter"] = "thread",
    ) -> None:
        check_backend("backend", backend)
        workers = own_cpus() if max_workers is None else whole_number("max_workers", max_workers, 1)
        self._max_workers, self._worker_kind = workers, backend
        self._pool = Pool("PriorityExecutor", workers, worker_class(backend), _PriorityQueue())
        self._pending: dict[Future[Any], None] = {}
        self._shut_down = False
        weakref.finalize(self, self._pool.close).atexit = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._max_workers, self._worker_kind)

    def __repr__(self) -> str:
        return f"PriorityExecutor({self._max_workers}, backend={self._worker_kind!r})"

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Run `fn(*args, **kwargs)` on a worker, after the work of any stage that is waiting."""
        job = Job(_Plain(partial(fn, *args, **kwargs)), [None], 0.0, Inbox())
        return self._enqueue(job, priority=0, unwrap=True)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end the workers once they have done what they were given."""
        self._shut_down = True
        if cancel_futures:
            for future in self._pending.copy():
                future.cancel()
        if not self._pending:
            self._pool.close()
        if wait:
            concurrent.futures.wait(list(self._pending))
            self._pool.close()
            self._pool.join(monotonic() + _EXIT_SECONDS)

    def _enqueue(self, job: Job, priority: int, unwrap: bool = False) -> Future[Any]:
        if self._shut_down:
            raise RuntimeError("this PriorityExecutor has been shut down; make a new one")
        future: Future[Any] = Future()
        self._pending[future] = None
        future.add_done_callback(self._settled)
        self._pool.submit(_Queued(job, priority, future, unwrap))
        return future

    def _settled(self, future: Future[Any]) -> None:
        self._pending.pop(future, None)
        if self._shut_down and not self._pending:
            self._pool.close()


class _Queued:
    def __init__(self, job: Job, priority: int, future: Future[Any], unwrap: bool) -> None:
        self.priority, self._job, self._future, self._unwrap = priority, job, future, unwrap
        job.future = future

    def __call__(self, worker: Worker) -> None:
        job, future = self._job, self._future
        if not future.set_running_or_notify_cancel():
            return
        job.worker = worker
        try:
            outcome = Outcome([]) if job.cancelled else worker.run(job)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(outcome.outputs[0] if self._unwrap else outcome)


class _Plain:
    """A `Task` that makes one call."""

    hooks: TaskHooks | None = None

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function = function

    def __call__(self, keys: Any, seconds: float, progress: Any = None) -> Outcome:
        return Outcome([self._function() for _ in keys])

    def identify_key(self, key: Any) -> str:
        return describe(self._function)


class PriorityBackend(ExecutorBackend):
    def __init__(self, executor: PriorityExecutor, workers: int, depth: int) -> None:
        super().__init__(executor, workers)
        self._shared, self._depth = executor, depth

    def start(self) -> None:
        self._shared._pool.start()

    def abandon(self, job: Job) -> None:
        self._shared._pool.abandon(job)
        self._shared._settled(job.future)  # So that shutting down does not wait for it.
        super().abandon(job)

    def _dispatch(self, job: Job) -> None:
        self._shared._enqueue(job, self._depth).add_done_callback(partial(self._done, job))
