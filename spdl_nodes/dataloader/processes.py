"""Worker processes, started and seeded as torch's are, on our transport."""

import gc
import os
import random
import select
import signal
import socket
import threading
import warnings
from collections import deque
from contextlib import suppress
from pickle import PicklingError
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import worker as torch_worker

from spdl_nodes.dataloader import collate, wire
from spdl_nodes.dataloader.crew import Lost, Seeds, numpy_seed
from spdl_nodes.dataloader.fetch import Recipe, Reply
from spdl_nodes.dataloader.generators import GLOBAL
from spdl_nodes.dataloader.replica import Replica
from spdl_nodes.engine import lifeline, outbox
from spdl_nodes.engine.channel import MORE, Channel
from spdl_nodes.engine.errors import traceback_text

_SEND_BUFFER = 1 << 22


class Processes:
    """The trainer's thread talks to them itself: a thread between would cost a wake a batch."""

    kind = "process"

    def __init__(self, recipe: Recipe, seeds: Seeds, context: Any, depth: int) -> None:
        self.workers: list[Any] = []
        self._channels: list[Channel] = []
        self._sockets: list[socket.socket] = []
        self._lifelines: list[socket.socket] = []
        self._poll = select.poll()
        self._by_descriptor: dict[int, int] = {}
        self._ready: deque[int] = deque()
        self._unflushed: set[int] = set()
        self._sending = threading.Lock()  # A pinning thread flushes too.
        try:
            for worker_id in range(seeds.workers):
                self._start(context, recipe, seeds, worker_id, depth)
        except BaseException:
            self.close(0)
            raise

    def _start(
        self, context: Any, recipe: Recipe, seeds: Seeds, worker_id: int, depth: int
    ) -> None:
        (ours, theirs), (our_line, their_line) = lifeline.pair(), lifeline.pair()
        self._sockets.append(ours)
        self._lifelines.append(our_line)
        arguments = ([recipe], seeds, worker_id, depth, theirs, their_line)
        process = context.Process(target=_serve, args=arguments, daemon=True)
        with theirs, their_line:
            try:
                process.start()
            except (TypeError, AttributeError, PicklingError):
                warnings.warn(
                    "Got pickle error while starting a worker: with this start method, the "
                    "dataset, collate_fn and worker_init_fn must be picklable. Define them at the "
                    "top of a module, or pass multiprocessing_context='fork' or "
                    "worker_method='thread'.",
                    stacklevel=2,
                )
                raise
        self.workers.append(process)
        self._channels.append(Channel(ours, wire.dumps))
        self._by_descriptor[ours.fileno()] = worker_id
        self._poll.register(ours, select.POLLIN)

    def send(self, worker: int, request: Any) -> None:
        """It never blocks: a worker may itself be waiting for us to read."""
        with self._sending:
            self._channels[worker].post(request)
            self._flush(worker)

    def _flush(self, worker: int) -> None:
        flushed = True
        with suppress(ConnectionError):  # Reading reports it.
            flushed = self._channels[worker].flush()
        if flushed == (worker in self._unflushed):
            self._unflushed ^= {worker}
            events = select.POLLIN if flushed else select.POLLIN | select.POLLOUT
            self._poll.modify(self._sockets[worker], events)

    def receive(self, timeout: float | None) -> tuple[int, Reply] | None:
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            while self._ready:
                worker = self._ready.popleft()
                try:
                    reply = self._channels[worker].receive_part()
                except ConnectionError as error:
                    raise Lost(worker, self._fate(worker, error)) from None
                except Exception as error:
                    error.add_note("The batch could not be unpickled, having come from a worker.")
                    reply = Reply.of_error(error)
                if reply is not MORE:
                    return worker, reply
            wait = None if deadline is None else max(deadline - monotonic(), 0) * 1000
            if not (events := self._poll.poll(wait)):
                return None
            for descriptor, event in events:
                worker = self._by_descriptor[descriptor]
                if event & select.POLLOUT:
                    with self._sending:
                        self._flush(worker)
                if event != select.POLLOUT:
                    self._ready.append(worker)

    def _fate(self, worker: int, error: ConnectionError) -> str:
        process = self.workers[worker]
        process.join(2)
        code, subject = process.exitcode, f"DataLoader worker (pid {process.pid})"
        if code is None:
            return f"{subject} could not be reached: {error}"
        if code >= 0:
            return f"{subject} exited unexpectedly with exit code {code}"
        hint = "; if nobody killed it, the system ran out of memory" * (code == -signal.SIGKILL)
        return f"{subject} is killed by signal: {signal.strsignal(-code)}{hint}"

    def interrupt(self) -> None:
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self, timeout: float) -> None:
        """Let each finish the batch that it is making, which may be writing a cache."""
        self.interrupt()
        try:
            for end, seconds in (("", timeout), ("terminate", 1), ("kill", 1)):
                deadline = monotonic() + seconds
                alive = [process for process in self.workers if process.exitcode is None]
                for process in alive if end else ():
                    getattr(process, end)()
                for process in alive:
                    process.join(max(deadline - monotonic(), 0))
        finally:
            for channel in self._channels:
                channel.close()
            for connection in (*self._sockets, *self._lifelines):
                connection.close()


def _serve(
    parcel: list[Recipe],
    seeds: Seeds,
    worker_id: int,
    depth: int,
    connection: socket.socket,
    line: socket.socket,
) -> None:
    lifeline.hold(line)
    lifeline.keep_from_forks(connection)
    connection.settimeout(None)
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    # A collection would write to every object inherited from the trainer, and so copy its page.
    gc.freeze()
    torch._C._set_worker_signal_handlers()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the trainer's to handle.
    torch.set_num_threads(1)
    seed, recipe = seeds.base + worker_id, parcel.pop()
    random.seed(seed)
    torch.manual_seed(seed)
    np.random.seed(numpy_seed(seeds, worker_id))
    torch_worker._worker_info = torch_worker.WorkerInfo(
        id=worker_id, num_workers=seeds.workers, seed=seed, dataset=recipe.dataset
    )
    channel = Channel(connection, wire.dumps, backlog=depth + 1)
    outbox.install(channel.empty)
    os.register_at_fork(after_in_child=lambda: outbox.install(None))
    collate.install()
    replica = Replica(recipe, GLOBAL)
    replica.initialise(worker_id, seeds.shared)
    with suppress(ConnectionError):
        while True:
            _answer(channel, replica)
    torch_worker._worker_info = None


def _answer(channel: Channel, replica: Replica) -> None:
    try:
        request = channel.receive()
    except ConnectionError:
        raise
    except Exception as error:
        error.add_note("The sampler's indices could not be unpickled in a worker.")
        channel.send(Reply.of_error(error))
        return
    box = [replica.answer(request)]
    rest = {name: value for name, value in vars(box[0]).items() if name != "batch"}
    try:
        channel.hand_over(box)
    except ConnectionError:
        raise
    except Exception as error:
        error.add_note("The batch could not be pickled, to be sent from its worker.")
        reply = Reply()
        vars(reply).update(rest)
        reply.error = _as_text(reply.error) if reply.error else error
        reply.failures = [(index, _as_text(failure)) for index, failure in reply.failures]
        channel.send(reply)


def _as_text(error: BaseException) -> RuntimeError:
    """Stand in for an error whose class the trainer cannot import."""
    notes = "\n".join([*getattr(error, "__notes__", ()), traceback_text(error)])
    return RuntimeError(f"{type(error).__name__}: {error}\n{notes}")
