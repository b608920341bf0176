"""Jobs for parts of a chunk, and how finished ones are put together again."""

from collections import deque

from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.pool import Job
from spdl_nodes.engine.work import Outcome, Spent


class Piece(Job):
    """A job for part of a chunk.

    It is cut from the chunk only on delivery. Each object that waits in a wide window brings the
    next full garbage collection nearer, and one takes 100 ms once torch is loaded.
    """

    __slots__ = ("chunk", "start", "stop", "submitted")
    chunk: Chunk
    start: int
    stop: int
    submitted: float

    def cut(self) -> Chunk:
        return self.chunk[self.start : self.stop]


class JobLost(Exception):
    """Carries a job's error up to the stage, which knows how to name itself and the item."""

    def __init__(self, item: Chunk, error: BaseException) -> None:
        self.item, self.error = item, error


def take_singles(
    job: Piece, line: deque[Piece], running: set[Piece], most: int, timeout: float | None
) -> list[Outcome]:
    """Return the outcomes of `job` and of the finished jobs that follow it in its chunk.

    Only jobs of one item that went well count. Those after `job` are taken from `line`.
    """
    singles: list[Outcome] = []
    chunk = job.chunk
    for place in range(job.start, job.start + most):
        outcome = job.result
        if job.start != place or job.stop != place + 1 or job.chunk is not chunk:
            break
        if type(outcome) is not Outcome or outcome.failed or not outcome.outputs:
            break
        if timeout is not None and (job.cancelled or outcome.seconds > timeout):
            break
        if singles:
            line.popleft()
        singles.append(outcome)
        if not line or (job := line[0]) in running:
            break
    return singles


def combined(singles: list[Outcome]) -> Outcome:
    """Return one outcome for several that each hold one item, which did not fail."""
    outputs, times = [], []
    seconds = cpu = queued = 0.0
    for each in singles:
        outputs.append(each.outputs[0])
        if each.times:
            times.append(each.times[0])
        else:
            times.append(each.seconds - sum([read.seconds for read in each.reads]))
        seconds += each.seconds
        if each.cpu:
            cpu += each.cpu
            queued += each.cpu * each.crowding
    reads = []
    if singles[0].reads:
        for column in zip(*[each.reads for each in singles], strict=False):
            spent, spent_cpu, _ = zip(*column, strict=True)
            reads.append(Spent(sum(spent), sum(spent_cpu), spent))
    return Outcome(outputs, seconds, (), times, reads, cpu, crowding=cpu and queued / cpu)
