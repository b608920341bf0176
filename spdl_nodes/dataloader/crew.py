"""What an epoch asks of its workers, whether they are processes or threads."""

from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import numpy as np

from spdl_nodes.dataloader.fetch import Reply


class Seeds(NamedTuple):
    workers: int
    base: int
    #: For DataPipes' shufflers.
    shared: int | None


def numpy_seed(seeds: Seeds, worker_id: int) -> Any:
    entropy = [worker_id, seeds.base & 0xFFFFFFFF, seeds.base >> 32, 0]
    return np.random.SeedSequence(entropy).generate_state(4)


class Lost(Exception):
    """A worker has gone."""

    def __init__(self, worker: int, fate: str) -> None:
        self.worker, self.fate = worker, fate


class Crew(Protocol):
    """Each worker answers its requests in order, one reply each."""

    kind: str

    @property
    def workers(self) -> Sequence[Any]: ...

    def send(self, worker: int, request: Any) -> None: ...

    def receive(self, timeout: float | None) -> tuple[int, Reply] | None:
        """Return some worker's next reply, or None after `timeout`. Raises `Lost`."""

    def interrupt(self) -> None:
        """Tell the workers to stop, and make a `receive` on another thread raise."""

    def close(self, timeout: float) -> None: ...


class Mailbox:
    """Replies that threads put here, for `Crew.receive`."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[int, Reply] | Lost] = SimpleQueue()
        self.put = self._queue.put

    def receive(self, timeout: float | None) -> tuple[int, Reply] | None:
        try:
            message = self._queue.get(timeout=timeout)
        except Empty:
            return None
        if isinstance(message, Lost):
            raise message
        return message
