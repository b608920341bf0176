"""Which worker makes which batch, and in which order the trainer gets them."""

import copy
import logging
from collections import deque
from collections.abc import Sequence
from multiprocessing.util import is_exiting
from typing import Any

from spdl_nodes.dataloader.crew import Crew, Lost
from spdl_nodes.dataloader.fetch import Reply, name_indices
from spdl_nodes.dataloader.order import Task
from spdl_nodes.dataloader.pinning import pin
from spdl_nodes.dataloader.progress import Progress
from spdl_nodes.dataloader.replica import Begin, Replica
from spdl_nodes.engine.errors import WorkerDied

_log = logging.getLogger("spdl_nodes")
_PATIENCE_SECONDS = 5.0
_STALL_SECONDS = 60.0


class Inline:
    """Makes each batch when it is asked for."""

    workers: Sequence[Any] = ()
    closed = False

    def __init__(self, replica: Replica, pins: bool) -> None:
        self._replica, self._pins = replica, pins

    def begin(self, progress: Progress, resumes: bool) -> None:
        self._progress, bookmark, reply = progress, progress.bookmarks[0], Reply()
        self._replica.begin(Begin(progress.number, None, bookmark if resumes else None), reply)
        bookmark.follow(reply, None)

    def fill(self, freed: int | None = None) -> None:
        pass

    def take(self) -> Task | None:
        order = self._progress.order
        if order is not None:
            task = order.next_task(idle=True)
        else:
            task = None if self._progress.bookmarks[0].stage == "ended" else Task(None)
        if task is not None:
            task.reply = self._replica.answer(task.index)
            if self._pins:
                pin(task.reply)
        return task

    def await_bookmarks(self) -> None:
        pass

    def close(self, timeout: float | None = None) -> None:
        pass


class Schedule:
    """Keeps `depth` tasks with each worker. In order, task k goes to worker k mod n, as in torch.

    So each worker's generators see the same samples in the same order.
    """

    def __init__(self, crew: Crew, count: int, depth: int, in_order: bool, timeout: float) -> None:
        self._crew, self._count, self._depth = crew, count, depth
        self._in_order, self._timeout = in_order, timeout
        self.workers, self.closed = crew.workers, False
        self._patience = _PATIENCE_SECONDS
        #: Each worker's unanswered tasks, and how many of them are from an abandoned epoch.
        self._sent: list[deque[Task]] = [deque() for _ in range(count)]
        self._stale = [0] * count
        #: In order of delivery: of submission if `in_order`, else of arrival.
        self._line: deque[Task] = deque()
        self._in_flight = self._unbegun = self._cycle = 0
        self._sampler_error: Exception | None = None

    def begin(self, progress: Progress, resumes: bool) -> None:
        self._progress, self._cycle = progress, progress.turn
        self._stale = [len(sent) for sent in self._sent]
        self._line.clear()
        self._in_flight, self._unbegun, self._sampler_error = 0, self._count, None
        for worker, bookmark in enumerate(progress.bookmarks):
            mark = copy.deepcopy(bookmark) if resumes else None
            begin = Begin(progress.number, progress.seeds.shared, mark, progress.named)
            self._send(Task(begin), worker)
        if progress.order is not None:
            self._top_up(None)
            return
        for number in range(self._depth * self._count):
            self.fill((progress.turn + number) % self._count)

    def fill(self, freed: int) -> None:
        """Replace a task that the worker `freed` has done."""
        try:
            if self._progress.order is None:
                if self._progress.bookmarks[freed].stage != "ended":
                    self._submit(Task(None), freed)
            elif self._sampler_error is None:
                self._top_up(None if self._in_order else freed)
        except Exception as error:  # It takes its turn, after the batches before it.
            self._sampler_error = error
        except BaseException:  # Such as Ctrl-C. To go on would be to skip a batch.
            self.close(0)
            raise

    def take(self) -> Task | None:
        """Return the next task with its reply, or None at the end of the epoch."""
        line = self._line
        while self._in_flight and not (line and line[0].reply is not None):
            self._receive()
        if self._in_flight:
            self._in_flight -= 1
            return line.popleft()
        if self.closed and not self._progress.finished:
            self._receive()
        error, self._sampler_error = self._sampler_error, None
        if error is not None:
            raise error
        return None

    def await_bookmarks(self) -> None:
        """Wait for workers that outlive epochs to say where this one found them."""
        while self._unbegun and not self.closed:
            self._receive()

    def close(self, timeout: float | None = None) -> None:
        if not self.closed:
            self.closed, self._in_flight = True, 0
            for task in self._line:
                task.reply = None
            self._line.clear()
            if timeout is None:
                timeout = min(self._patience, 1.0) if is_exiting() else self._patience
            self._crew.close(timeout)

    def _top_up(self, worker: int | None) -> None:
        order = self._progress.order
        while order is not None and self._in_flight < self._depth * self._count:
            if (task := order.next_task(idle=not self._in_flight)) is None:
                return
            self._submit(task, self._cycle if worker is None else worker)
            self._cycle, worker = (self._cycle + 1) % self._count, None

    def _submit(self, task: Task, worker: int) -> None:
        try:
            self._send(task, worker)
        except Exception as error:
            error.add_note("The sampler's indices could not be pickled, to be sent to a worker.")
            task.reply = Reply.of_error(error)
        self._in_flight += 1
        if self._in_order or task.reply is not None:
            self._line.append(task)

    def _send(self, task: Task, worker: int) -> None:
        task.worker = worker
        self._crew.send(worker, task.index)
        self._sent[worker].append(task)

    def _receive(self) -> None:
        if self.closed:
            raise RuntimeError(
                "this iterator's workers have been stopped; a new loop over the DataLoader starts "
                "others, and load_state_dict(loader.state_dict()) before it goes on from here"
            )
        try:
            if message := self._await_reply():
                self._file(*message)
        except Lost as lost:
            self.close(0)
            raise WorkerDied(lost.fate + self._task_of(lost.worker)) from None
        except BaseException:  # Such as Ctrl-C, which may have come in the middle of a message.
            self.close(0)
            raise
        if message is None:
            self._patience = 0
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout} seconds, waiting for {self._awaited()}"
            )

    def _await_reply(self) -> tuple[int, Reply] | None:
        """Return None after the timeout. A long silence is logged, once."""
        timeout = self._timeout
        if 0 < timeout <= _STALL_SECONDS:
            return self._crew.receive(timeout)
        if message := self._crew.receive(_STALL_SECONDS):
            return message
        _log.warning("next() has waited %.3g s for DataLoader %s", _STALL_SECONDS, self._awaited())
        return self._crew.receive(timeout - _STALL_SECONDS if timeout else None)

    def _awaited(self) -> str:
        busy = (worker for worker, sent in enumerate(self._sent) if sent)
        worker = self._line[0].worker if self._line else next(busy, 0)
        return f"worker {worker}{self._task_of(worker)}"

    def _file(self, worker: int, reply: Reply) -> None:
        task = self._sent[worker].popleft()
        if self._stale[worker]:
            self._stale[worker] -= 1
        elif type(task.index) is Begin:
            self._progress.bookmarks[worker].follow(reply, None)
            self._unbegun -= 1
        else:
            if reply.error is not None:
                name, kind = type(reply.error).__name__, self._crew.kind
                reply.error.add_note(f"Caught {name} in DataLoader worker {kind} {worker}.")
            task.reply = reply
            if not self._in_order:
                self._line.append(task)

    def _task_of(self, worker: int) -> str:
        index = self._sent[worker][0].index if self._sent[worker] else None
        if type(index) is Begin:
            return ". It was starting."
        return "" if index is None else f". It was reading {name_indices(index)}."
