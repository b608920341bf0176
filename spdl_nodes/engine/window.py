"""The one concurrency mechanism: a window of chunks in flight, driven by whoever pulls."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias

from spdl_nodes.engine import tracing
from spdl_nodes.engine.auto import Adapter
from spdl_nodes.engine.chunk import CHUNK_SECONDS, Chunk, Sizer
from spdl_nodes.engine.epoch import Scope
from spdl_nodes.engine.errors import Cancelled
from spdl_nodes.engine.meter import Ledger, Meter
from spdl_nodes.engine.pieces import JobLost, Piece, combined, take_singles
from spdl_nodes.engine.pool import Backend, Inbox, Job
from spdl_nodes.engine.running import run_for
from spdl_nodes.engine.work import Failed, Outcome, Task

#: Input items, and the outputs for them.
Result: TypeAlias = tuple[Chunk, Outcome]

_NARROW, _WIDE = 2, 16
# The CPU clock takes system calls, so with many workers it is read for one job in seven.
_MANY, _CPU_SAMPLED = 64, 7
# Finished jobs of one item are delivered together: up to one for this many workers.
_WORKERS_PER_JOINED = 8
# How long many quick workers' results may gather before the puller is woken.
_GATHER_SECONDS = 0.001
# A chunk whose items turn out slow hands back the rest, to be spread over all workers.
_OVERRUN_SECONDS = 0.05


def run_inline(task: Task, chunks: Iterator[Chunk], sizer: Sizer, scope: Scope) -> Iterator[Result]:
    """Run `task` on the calling thread."""
    for chunk in chunks:
        if not chunk:
            yield chunk, Outcome([])
        done = 0
        while done < len(chunk):
            scope.check()
            outcome = run_for(scope, task, chunk.items[done : done + sizer.size], sizer.target)
            count = len(outcome.outputs)
            sizer.record(count, outcome.seconds)
            yield chunk[done : done + count], outcome
            done += count


@dataclass
class Window:
    """Runs `task` on `backend`, a bounded number of chunks ahead of the consumer."""

    task: Task
    backend: Backend
    workers: int
    sizer: Sizer
    meter: Meter
    ledger: Ledger
    timeout: float | None = None
    #: It changes `workers`, and `widest`: the most chunks held for each.
    adapter: Adapter | None = None
    widest: int = _WIDE
    #: The CPU time of each job is not needed, since no stage upstream has a part in it.
    samples_cpu: bool = False

    def run(self, chunks: Iterator[Chunk], scope: Scope, ordered: bool = True) -> Iterator[Result]:
        flight = Flight(self, chunks, ordered)
        scope.wakers.add(flight.cancel)
        next_result = flight.next_result
        if self.adapter is not None:
            self.adapter.resume()
            next_result = partial(flight.next_result_timed, self.adapter)
        try:
            while (result := next_result(scope)) is not None:
                piece, outcome = result
                count = len(outcome.outputs)
                if count == len(piece.items):
                    yield result
                else:
                    yield piece[:count], outcome
                    yield from self.run(iter([piece[count:]]), scope, ordered)
                del result, piece, outcome  # So that their memory can be reused during the wait.
        finally:
            scope.wakers.discard(flight.cancel)
            flight.cancel()


@dataclass(eq=False)
class Flight:
    """The chunks that one stream has in a window."""

    window: Window
    chunks: Iterator[Chunk] | None
    ordered: bool
    #: The chunk that is being cut into jobs, and how much of it has been.
    chunk: Chunk | None = None
    cut: int = 0
    finished: Inbox = field(default_factory=Inbox)
    #: The jobs' own scope, since a flight may be dropped while its epoch goes on.
    jobs_scope: Scope = field(default_factory=Scope)
    held: int = 0
    submitted: int = 0
    running: set[Piece] = field(default_factory=set)
    #: In order of delivery: of submission if `ordered`, else of completion.
    line: deque[Piece] = field(default_factory=deque)
    upstream_error: Exception | None = None
    #: How far the window has had to grow, because its head kept workers idle.
    width: int = 0
    pull_seconds: float = 0.0
    job_seconds: float = 0.0
    #: Since the last delivery.
    waited: float = 0.0

    def next_result(self, scope: Scope) -> Result | None:
        while True:
            if self.finished.jobs:
                self._note(self.finished.jobs)
            if scope.cancelled:  # After that, or a job that was cut short could be delivered.
                raise Cancelled
            ready = bool(self.line) and self.line[0] not in self.running
            if self.chunks is not None and (room := self._room(ready)) > 0:
                if self.chunk is None:
                    self._pull(self.chunks)
                else:
                    self.pull_seconds = 0.0
                    self._submit(self.chunk, room, perf_counter())
            elif ready:
                return self._deliver(self.line.popleft())
            elif self.held:
                self._wait()
            elif self.upstream_error is not None:
                raise self.upstream_error
            else:
                return None

    def next_result_timed(self, adapter: Adapter, scope: Scope) -> Result | None:
        meter = self.window.meter
        started = perf_counter() - meter._pulling
        result = self.next_result(scope)
        adapter.step.attended += perf_counter() - meter._pulling - started
        return result

    def cancel(self) -> None:
        for job in self.running.copy():
            job.cancel()
        self.jobs_scope.cancel()
        self.finished.wake()

    def _room(self, ready: bool) -> int:
        """Return how many more jobs to submit now."""
        held, workers = self.held, self.window.workers
        if ready and self.pull_seconds > CHUNK_SECONDS:
            # The finished head goes first, unless running dry would cost more than the pull.
            return held <= workers and self.pull_seconds < self.job_seconds
        if held < _NARROW * workers:
            return _NARROW * workers - held
        # A few spare jobs keep the workers busy while the consumer is not here to submit more.
        idle, spare = workers - len(self.running), workers // 4
        if idle + spare <= 0:
            return 0
        if not ready and idle > 0:
            self.width = max(self.width, held + idle + spare)
        self.width = min(self.width, self.window.widest * workers)
        return min(self.width - held, idle + spare)

    def _pull(self, chunks: Iterator[Chunk]) -> None:
        started = perf_counter()
        try:
            chunk = next(chunks)
        except StopIteration:
            self.chunks = None
            return
        except Exception as error:  # It takes its turn, after the items before it.
            self.chunks, self.upstream_error = None, error
            return
        self.pull_seconds = (now := perf_counter()) - started
        self.window.meter._pulling += self.pull_seconds
        self.chunk, self.cut = chunk, 0
        job = self._submit(chunk, 1, now)
        # A job that is quick beside the next pull should not have to wait for that pull.
        patience = self.pull_seconds / 4
        if self.pull_seconds > CHUNK_SECONDS and self.job_seconds < patience:
            self._sleep(job, 1, patience)

    def _submit(self, chunk: Chunk, most: int, now: float) -> Job:
        """Cut up to `most` jobs from `chunk`, and return the last."""
        window, items, stop = self.window, chunk.items, self.cut
        size, length = window.sizer.size, len(items)
        samples_cpu = window.workers >= _MANY and window.samples_cpu
        for number in range(self.submitted, self.submitted + most):
            start = stop
            stop = start + size if start + size < length else length
            job = Piece(window.task, items[start:stop], _OVERRUN_SECONDS, self.finished)
            job.chunk, job.start, job.stop = chunk, start, stop
            job.scope, job.submitted = self.jobs_scope, now
            if samples_cpu:
                job.cpu_weight = 0 if number % _CPU_SAMPLED else _CPU_SAMPLED
            self.running.add(job)
            if self.ordered:
                self.line.append(job)
            if length:
                window.backend.submit(job)
            else:
                job.finish(Outcome([]))
            if stop == length:
                self.chunk = None
                break
        self.held += number + 1 - self.submitted
        self.cut, self.submitted = stop, number + 1
        return job

    def _note(self, finished: deque[Any]) -> None:
        """Take in the jobs that have finished, and learn from them."""
        window, running, last = self.window, self.running, None
        jobs = items = 0
        seconds = cpu = in_flight = 0.0
        cold = False
        while finished:
            job = finished.popleft()
            if job not in running:  # It has been abandoned.
                continue
            running.remove(job)
            if not self.ordered:
                self.line.append(job)
            if type(outcome := job.result) is Outcome and outcome.outputs:
                last = job
                jobs += 1
                items += len(outcome.outputs)
                seconds += outcome.seconds
                cpu += outcome.cpu
                in_flight += outcome.started - job.submitted
                cold = cold or job.cold
        if last is not None:
            self.job_seconds = last.result.seconds
            window.sizer.record(items, seconds)
            window.meter._in_flight += in_flight + seconds
            if window.adapter is not None:
                window.adapter.step.add(jobs, items, seconds, cpu)
                window.adapter.finished(window, last.result, last.cut, cold)

    def _wait(self) -> None:
        timeout = self.window.timeout
        if timeout is not None:
            starts = {job: job.started for job in self.running if job.started is not None}
            if starts:
                oldest = min(starts, key=starts.__getitem__)
                timeout += starts[oldest] - perf_counter()
                if timeout <= 0:
                    self._abandon(oldest)
                    return
        workers = self.window.workers
        spare = len(self.running) - workers
        if (
            workers >= _MANY
            and not self.waited
            and self.job_seconds < workers * _GATHER_SECONDS / 4
        ):
            # Jobs end so often that a wake for each would cost more than the jobs themselves.
            self._sleep(None, max(spare // 2, 1), min(timeout or math.inf, _GATHER_SECONDS))
            return
        head = self.line[0] if self.line else None
        self._sleep(head, max(spare // 2, 1) if self.ordered else 1, timeout)

    def _sleep(self, awaited: Job | None, enough: int, timeout: float | None) -> None:
        window, started = self.window, perf_counter()
        self.finished.wait(awaited, enough, timeout)
        seconds = perf_counter() - started
        self.waited += seconds
        window.ledger.seconds += seconds
        if window.adapter is not None:
            window.adapter.step.waited += seconds
        if tracing.spans is not None:
            tracing.record(f"wait for {window.meter.name}", "wait", started, seconds, 0)

    def _count(self, job: Job) -> None:
        meter, waited, self.waited = self.window.meter, self.waited, 0.0
        if job.cold or not meter._looks:  # A worker's start is not the stage's speed.
            waited = min(waited, getattr(job.result, "seconds", 0.0))
        meter._held += waited
        if not waited:
            held, room = self.held, _NARROW * self.window.workers
            meter._fullness += (held - len(self.running)) / (held if held > room else room)
        meter._looks += 1

    def _abandon(self, job: Piece) -> None:
        if job.result is None:
            job.cancelled = True
            self.window.backend.abandon(job)
        self._note(deque([job]))

    def _deliver(self, job: Piece) -> Result:
        self._count(job)
        self.held -= 1
        result, timeout = job.result, self.window.timeout
        most = self.window.workers // _WORKERS_PER_JOINED
        if most > 1 and tracing.spans is None:
            singles = take_singles(job, self.line, self.running, most, timeout)
            if (count := len(singles)) > 1:
                self.held -= count - 1
                return job.chunk[job.start : job.start + count], combined(singles)
        piece = job.cut()
        if timeout is not None and (job.cancelled or getattr(result, "seconds", 0) > timeout):
            error = TimeoutError(f"the call took longer than timeout={timeout} seconds")
            failed = Failed(error, job.task.identify_key(piece.items[0]))
            return piece, Outcome([failed], timeout, (0,))
        if isinstance(result, Outcome):
            return piece, result
        assert result is not None
        # The whole job is lost: an exit, a dead worker, or something that could not be pickled.
        raise JobLost(piece[job.offset : job.offset + 1], result)
