"""A thread that pins batches as they come from the workers."""

from collections.abc import Sequence
from time import monotonic, perf_counter
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from spdl_nodes.dataloader.crew import Crew, Lost, Mailbox
from spdl_nodes.dataloader.fetch import Reply
from spdl_nodes.engine.pool import Pool, SerialWorker, Worker


def pin(reply: Reply) -> None:
    started = perf_counter()
    try:
        reply.batch = [pin_memory(batch) for batch in reply.batch]
    except Exception as error:
        error.add_note("Raised while pinning the batch's memory.")
        reply.batch, reply.error = (), error
    reply.pin_seconds = perf_counter() - started


class Pinning:
    def __init__(self, crew: Crew) -> None:
        self._crew, self.kind, self.send = crew, crew.kind, crew.send
        self._pinned = Mailbox()
        self._device = torch.accelerator.current_device_index()
        self._pool = Pool("pin_memory", 1, SerialWorker)
        self._pool.submit(self._run)

    @property
    def workers(self) -> Sequence[Any]:
        return self._crew.workers

    def receive(self, timeout: float | None) -> tuple[int, Reply] | None:
        return self._pinned.receive(timeout)

    def interrupt(self) -> None:
        self._crew.interrupt()

    def close(self, timeout: float) -> None:
        self.interrupt()
        self._pool.close()
        self._pool.join(monotonic() + max(timeout, 1))
        self._crew.close(timeout)

    def _run(self, _: Worker) -> None:
        try:
            torch.accelerator.set_device_index(self._device)
            while True:
                # With a timeout, so that it comes to flush requests that were too long to send.
                if (message := self._crew.receive(0.1)) is not None:
                    pin(message[1])
                    self._pinned.put(message)
                del message
        except Lost as lost:
            self._pinned.put(lost)
        except BaseException as error:
            self._pinned.put(Lost(0, f"the thread that pins memory failed with {error!r}"))
