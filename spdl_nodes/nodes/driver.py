"""Runs a graph for its root: epochs, state and the life cycle."""

from __future__ import annotations

import atexit
import copy
import logging
import os
import warnings
import weakref
from collections import Counter, deque
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine.background import Steps
from spdl_nodes.engine.chunk import Tap
from spdl_nodes.engine.epoch import Epoch, Failure
from spdl_nodes.engine.errors import Cancelled
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stats import Stats
from spdl_nodes.nodes import job_checks, state, watching
from spdl_nodes.nodes.handover import Resumed
from spdl_nodes.nodes.lockstep import Lockstep
from spdl_nodes.nodes.mask import with_validity
from spdl_nodes.nodes.resume import resume
from spdl_nodes.nodes.state import Identity, Place

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

_log = logging.getLogger("spdl_nodes")
FAILURES_KEPT = 10_000
# The garbage collector may run at any time, so it waits only for workers that are about to end.
_COLLECTED_SECONDS = 0.5


@dataclass
class _Loaded:
    """A state from which nothing was pulled yet."""

    saved: Any
    strict: bool
    identity: Identity
    others_may_go_on: bool


class Driver:
    """Workers never refer to it, so they end when the root and its iterators are dropped."""

    def __init__(self, graph: Operation[Any], place: Place | None = None) -> None:
        self._graph = graph
        self._start = place or Place()
        self._pulled = False
        self._loaded: _Loaded | None = None
        self._named_epoch: int | None = None
        self._error: Exception | None = None
        #: Iterators are numbered as they are made. Only the latest that was used is valid.
        self.iterators = self.current_iterator = 0

        self._run = Run(id=-1)
        self._background: list[Steps] = []
        self._plan: Operation[Any] | None = None
        self._identity: Identity | None = None
        self._epoch: Epoch | None = None
        self._tap: Tap | None = None
        self._lockstep: Lockstep | None = None
        self._warned = False
        self.ready: deque[Any] = deque()
        self.failures: deque[Failure] = deque(maxlen=FAILURES_KEPT)
        self._unreported: Counter[str] = Counter()
        _DRIVERS.add(self)

    def place(self) -> Place:
        return self._start if self._tap is None else replace(self._start, cursor=self._tap.cursor())

    @property
    def awaits_loop(self) -> bool:
        """Whether it has been sent somewhere past the beginning, and not been read from there."""
        return not self._pulled and self._start != Place()

    def state(self) -> dict[str, Any]:
        return state.save(self.place(), self._identity or self._graph._identify())

    def load(
        self,
        saved: Any,
        may_roll: bool,
        strict: bool = True,
        placement: tuple[int, int] | None = None,
    ) -> Resumed:
        found = resume(self._graph, saved, strict, placement)
        place = found.place
        named = not may_roll or (self._named_epoch == place.epoch and not self._pulled)
        self._move(place)
        identity = self._graph._identify()
        self._loaded = _Loaded(copy.copy(saved), strict, identity, found.others_may_go_on)
        self._named_epoch = place.epoch if named else None
        if found.report != Resumed():
            _log.warning("resuming with strict=False: %s", found.report)
        return found.report

    def set_epoch(self, number: int) -> None:
        place = self.place()
        if self._loaded is None or place.epoch != number:
            carried = self._graph._carry(place.cursor) if number > place.epoch else {}
            self._move(Place(number, carried))
        self._named_epoch = number

    def next_epoch_if_pulled(self) -> None:
        if self._pulled:
            self.set_epoch(self._start.epoch + 1)
            self._named_epoch = None

    def switch_iterator(self, number: int) -> None:
        self.next_epoch_if_pulled()
        self.current_iterator = number

    def iterator_dropped(self, number: int) -> None:
        if number == self.current_iterator:
            self._run.consumer.pause()
            if self._lockstep is not None:
                self._lockstep.leave()

    def start(self) -> None:
        """Open the stream that the next loop will read, with its workers."""
        finished = self._start.finished
        if self._pulled and finished:
            self.next_epoch_if_pulled()
        if self._tap is None and not self._start.finished:
            self._open(eager=True)

    def fetch(self) -> deque[Any]:
        """Return the next items, or raise `StopIteration`. `self.ready` must be empty."""
        if self._error is not None:
            raise self._error
        self._pulled = True
        try:
            tap = self._tap or self._open()
            ready = self._run.consumer.take(tap) if tap else None
            if ready is None and self._rolls():
                self.next_epoch_if_pulled()
                return self.fetch()
        except BaseException as error:
            if self._lockstep is not None and isinstance(error, Exception):
                self._lockstep.fail(error)
            # After Ctrl-C the stream is reopened where it was. An error stands until repositioned.
            self._drop_stream()
            if isinstance(error, Cancelled):
                raise RuntimeError("the graph was closed while it was being read") from None
            if isinstance(error, Exception):
                self._error = error
            raise
        self._loaded = None
        if ready is None:
            self._finish()
            raise StopIteration
        if self._epoch is not None and self._epoch.failures:
            self._take_failures(self._epoch)
        self.ready = ready
        return ready

    def close(self, timeout: float) -> None:
        self._drop_stream()
        self._plan = None
        self.current_iterator = self.iterators = self.iterators + 1
        if stuck := self._run.close(timeout):
            warnings.warn(
                f"abandoned the workers of {', '.join(map(repr, stuck))}, which were still in "
                f"user code after {timeout} seconds; they will not block exit",
                RuntimeWarning,
                stacklevel=3,
            )

    def stats(self) -> Stats:
        return self._run.read_stats()

    def _open(self, eager: bool = False) -> Tap | None:
        if self._start.finished:
            return None
        if self._graph._kinds["sync_ranks"]:  # First, so that the others hear of any error here.
            self._lockstep = Lockstep.of(self._graph, self._start.epoch)
        identity, loaded = self._graph._identify(), self._loaded
        if loaded is not None and loaded.identity != identity:  # The rank was not known then.
            found = resume(self._graph, loaded.saved, loaded.strict)
            self._start, loaded.others_may_go_on = found.place, found.others_may_go_on
        self._warned = self._warned or job_checks.warn_of_mistakes(self._graph)
        job_checks.require_enough_files(self._graph)
        if self._plan is None or not self._plan._is_current():
            self._plan = self._build()
        self._identity = identity
        self._epoch = Epoch(self._start.epoch, eager=eager, scope=self._run.scope())
        cursor, lockstep = self._start.cursor, self._lockstep
        chunks = with_validity(self._plan._open(self._epoch, cursor), self._plan)
        if not cursor:
            chunks = job_checks.never_empty(chunks, self._graph, lockstep is not None)
        self._tap = Tap(chunks if lockstep is None else lockstep.run(chunks), cursor)
        return self._tap

    def _build(self) -> Operation[Any]:
        self._run.close(_COLLECTED_SECONDS)
        self._plan = None
        watching.announce(self._graph)
        self._run = run = Run(watching.hooks_of(self._graph))
        weakref.finalize(self, run.close, _COLLECTED_SECONDS).atexit = False
        plan = self._graph._plan(run)
        self._background = watching.start_tasks(self._graph, run)
        return plan

    def _rolls(self) -> bool:
        """Whether a loaded state that has nothing left moves on to the next epoch."""
        if self._loaded is None or self._named_epoch is not None:
            return False
        if self._epoch is None or self._lockstep is not None:
            return True
        return not (self._epoch.others_go_on or self._loaded.others_may_go_on)

    def _finish(self) -> None:
        self._drop_stream()
        self._start = Place(self._start.epoch, self._graph._carry(self._start.cursor), True)
        self._report_failures()

    def _move(self, place: Place) -> None:
        self._drop_stream()
        self._report_failures()
        self.failures.clear()
        self._start, self._pulled, self._loaded, self._error = place, False, None, None

    def _drop_stream(self) -> None:
        self._start, self._tap, self._identity = self.place(), None, None
        self.ready.clear()
        self._run.consumer.pause()
        lockstep, self._lockstep = self._lockstep, None
        if lockstep is not None:
            lockstep.leave()
        epoch, self._epoch = self._epoch, None
        if epoch is not None:
            epoch.scope.cancel()
            epoch.shared.clear()
            self._take_failures(epoch)

    def _take_failures(self, epoch: Epoch) -> None:
        for failure in epoch.take_failures():
            self.failures.append(failure)
            self._unreported[failure.stage] += 1
            if self._unreported[failure.stage] == 1:
                _log.warning(
                    "stage %r tolerated a failure on %s: %r. node.failures() lists later ones.",
                    *(failure.stage, failure.item, failure.error),
                )

    def _report_failures(self) -> None:
        for stage, count in self._unreported.items():
            items = "1 item" if count == 1 else f"{count} items"
            _log.warning("stage %r failed on %s in epoch %d", stage, items, self._start.epoch)
        self._unreported.clear()


_DRIVERS: weakref.WeakSet[Driver] = weakref.WeakSet()


@atexit.register
def _drop_streams() -> None:
    """Later, their generators would be closed without their modules' globals, and complain."""
    for driver in list(_DRIVERS):
        driver._lockstep = None  # The closed connection tells the other ranks.
        driver._drop_stream()
        driver._plan = None  # It holds the streams of prefetch threads that have ended already.


def _forget_threads() -> None:
    """A forked child has none of its parent's threads, so it opens its graphs anew."""
    for driver in list(_DRIVERS):
        _INHERITED.append((driver._plan, driver._tap, driver._epoch, driver._background))
        driver._start = driver.place()
        driver._plan = driver._tap = driver._epoch = driver._lockstep = None
        driver.ready.clear()


# Finalising the parent's streams in the child could wait for a lock that nobody will release.
_INHERITED: list[object] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
