"""Holds a stage to its `workers` on something that it shares with other stages."""

import threading
from collections import deque

from spdl_nodes.engine.pool import Job


class Gate:
    def __init__(self, limit: int) -> None:
        self._limit = self._free = limit
        self._waiting: deque[Job] = deque()
        self._lock = threading.Lock()

    def enter(self, job: Job) -> bool:
        """Return whether `job` may start now. If not, `leave` will return it."""
        with self._lock:
            if self._free > 0:
                self._free -= 1
                return True
            self._waiting.append(job)
            return False

    def leave(self) -> Job | None:
        """Return the job that takes a finished one's place, if any is waiting."""
        with self._lock:
            while self._waiting and self._free >= 0:
                if not (job := self._waiting.popleft()).cancelled:
                    return job
            self._free += 1
            return None

    def resize(self, limit: int) -> list[Job]:
        """Return the waiting jobs that may start now."""
        with self._lock:
            self._free += limit - self._limit
            self._limit, count = limit, max(min(self._free, len(self._waiting)), 0)
            self._free -= count
            return [self._waiting.popleft() for _ in range(count)]
