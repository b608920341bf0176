"""The one concurrency mechanism: a window of chunks in flight, driven by whoever pulls."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import TypeAlias

from spdl_nodes.engine import tracing
from spdl_nodes.engine.auto import Adapter
from spdl_nodes.engine.chunk import CHUNK_SECONDS, Chunk, Sizer
from spdl_nodes.engine.epoch import Scope
from spdl_nodes.engine.meter import Ledger, Meter
from spdl_nodes.engine.pool import Backend, Inbox, Job
from spdl_nodes.engine.running import run_for
from spdl_nodes.engine.work import Failed, Outcome, Task

#: Input items, and the outputs for them.
Result: TypeAlias = tuple[Chunk, Outcome]

_NARROW, _WIDE = 2, 16
# The CPU clock takes system calls, so with many workers it is read for one job in seven.
_MANY, _CPU_SAMPLED = 64, 7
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
        flight = Flight(self, self._pieces(chunks), ordered)
        scope.wakers.add(flight.cancel)
        next_result = flight.next_result
        if self.adapter is not None:
            self.adapter.resume()
            next_result = partial(flight.next_result_timed, self.adapter)
        try:
            while (result := next_result(scope)) is not None:
                piece, outcome = result
                count = len(outcome.outputs)
                if count == len(piece):
                    yield result
                else:
                    yield piece[:count], outcome
                    yield from self.run(iter([piece[count:]]), scope, ordered)
                del result, piece, outcome  # So that their memory can be reused during the wait.
        finally:
            scope.wakers.discard(flight.cancel)
            flight.cancel()

    def _pieces(self, chunks: Iterator[Chunk]) -> Iterator[tuple[Chunk, range]]:
        for chunk in chunks:
            span = range(0)
            while True:
                span = range(span.stop, min(span.stop + self.sizer.size, len(chunk)))
                yield chunk, span
                if span.stop == len(chunk):
                    break


class _Piece(Job):
    """A job for part of a chunk.

    It is cut from the chunk only on delivery. Each object that waits in a wide window brings the
    next full garbage collection nearer, and one takes 100 ms once torch is loaded.
    """

    chunk: Chunk
    span: range

    def cut(self) -> Chunk:
        return self.chunk[self.span.start : self.span.stop]


@dataclass(eq=False)
class Flight:
    """The chunks that one stream has in a window."""

    window: Window
    pieces: Iterator[tuple[Chunk, range]] | None
    ordered: bool
    finished: Inbox = field(default_factory=Inbox)
    #: The jobs' own scope, since a flight may be dropped while its epoch goes on.
    jobs_scope: Scope = field(default_factory=Scope)
    held: int = 0
    pulled: int = 0
    running: set[Job] = field(default_factory=set)
    #: In order of delivery: of submission if `ordered`, else of completion.
    line: deque[Job] = field(default_factory=deque)
    upstream_error: Exception | None = None
    #: How far the window has had to grow, because its head kept workers idle.
    width: int = 0
    pull_seconds: float = 0.0
    job_seconds: float = 0.0
    #: Since the last delivery.
    waited: float = 0.0

    def next_result(self, scope: Scope) -> Result | None:
        while True:
            scope.check()
            while self.finished.jobs:
                self._note(self.finished.jobs.popleft())
            ready = bool(self.line) and self.line[0] not in self.running
            if self.pieces is not None and self._should_pull(ready):
                self._pull(self.pieces)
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

    def _should_pull(self, ready: bool) -> bool:
        held, workers = self.held, self.window.workers
        if ready and self.pull_seconds > CHUNK_SECONDS:
            # The finished head goes first, unless running dry would cost more than the pull.
            return held <= workers and self.pull_seconds < self.job_seconds
        if held < _NARROW * workers:
            return True
        # A few spare jobs keep the workers busy while the consumer is not here to submit more.
        if len(self.running) >= workers + workers // 4:
            return False
        if not ready and len(self.running) < workers:
            self.width = max(self.width, held + workers // 4 + 1)
        self.width = min(self.width, self.window.widest * workers)
        return held < self.width

    def _pull(self, pieces: Iterator[tuple[Chunk, range]]) -> None:
        started = perf_counter()
        try:
            chunk, span = next(pieces)
        except StopIteration:
            self.pieces = None
            return
        except Exception as error:  # It takes its turn, after the items before it.
            self.pieces, self.upstream_error = None, error
            return
        self.pull_seconds = (now := perf_counter()) - started
        self.window.meter._pulling += self.pull_seconds
        keys = chunk.items[span.start : span.stop]
        job = _Piece(self.window.task, keys, _OVERRUN_SECONDS, self.finished)
        job.chunk, job.span, job.scope, job.submitted = chunk, span, self.jobs_scope, now
        if self.window.workers >= _MANY and self.window.samples_cpu:
            self.pulled += 1
            job.cpu_weight = 0 if self.pulled % _CPU_SAMPLED else _CPU_SAMPLED
        self.held += 1
        self.running.add(job)
        if self.ordered:
            self.line.append(job)
        if span:
            self.window.backend.submit(job)
        else:
            job.finish(Outcome([]))
        # A job that is quick beside the next pull should not have to wait for that pull.
        patience = self.pull_seconds / 4
        if self.pull_seconds > CHUNK_SECONDS and self.job_seconds < patience:
            self._sleep(job, 1, patience)

    def _note(self, job: Job) -> None:
        if job not in self.running:
            return
        self.running.remove(job)
        if not self.ordered:
            self.line.append(job)
        if isinstance(outcome := job.result, Outcome) and outcome.outputs:
            self.job_seconds = outcome.seconds
            window = self.window
            window.sizer.record(len(outcome.outputs), outcome.seconds)
            window.meter._in_flight += outcome.started + outcome.seconds - job.submitted
            if window.adapter is not None:
                assert isinstance(job, _Piece)
                window.adapter.finished(window, outcome, job.cut, job.cold)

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
        spare = len(self.running) - self.window.workers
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

    def _abandon(self, job: Job) -> None:
        if job.result is None:
            job.cancelled = True
            self.window.backend.abandon(job)
        self._note(job)

    def _deliver(self, job: Job) -> Result:
        assert isinstance(job, _Piece)
        self._count(job)
        self.held -= 1
        piece = job.cut()
        result, timeout = job.result, self.window.timeout
        if timeout is not None and (job.cancelled or getattr(result, "seconds", 0) > timeout):
            error = TimeoutError(f"the call took longer than timeout={timeout} seconds")
            failed = Failed(error, job.task.identify_key(piece.items[0]))
            return piece, Outcome([failed], timeout, (0,))
        if isinstance(result, Outcome):
            return piece, result
        assert result is not None
        # The whole job is lost: an exit, a dead worker, or something that could not be pickled.
        raise JobLost(piece[job.offset : job.offset + 1], result)


class JobLost(Exception):
    """Carries a job's error up to the stage, which knows how to name itself and the item."""

    def __init__(self, item: Chunk, error: BaseException) -> None:
        self.item, self.error = item, error
