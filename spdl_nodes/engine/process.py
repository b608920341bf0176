"""Worker processes. Each is a fresh interpreter, never a fork, and has one thread to talk to it."""

import itertools
import json
import os
import pickle
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any

import numpy as np

from spdl_nodes.engine import lifeline, probe, shared_memory, shipment
from spdl_nodes.engine.channel import Channel
from spdl_nodes.engine.child import Child
from spdl_nodes.engine.errors import WorkerDied
from spdl_nodes.engine.pool import Job, Worker
from spdl_nodes.engine.shared_memory import Mapping
from spdl_nodes.engine.work import Outcome

_BOOTSTRAP = (
    "import json, sys; sys.path[:], sys.argv[:], arguments = json.loads(sys.argv[1]); "
    "from spdl_nodes.engine.child import main; main(*arguments)  # spdl_nodes worker"
)
# Each large tensor gets fresh pages, and faulting in small ones costs more than filling them.
_HUGE_PAGES = (
    {"THP_MEM_ALLOC_ENABLE": "1"} if os.path.exists("/sys/kernel/mm/transparent_hugepage") else {}
)
_SHARED_FROM = 1 << 20
_ALIGNMENT = 64
_tokens = itertools.count()


class _Crate:
    """Pickled cargo. Its large arrays are copied once, and all workers map that copy."""

    def __init__(self, cargo: Any) -> None:
        self.token, self.descriptor = next(_tokens), -1
        self.spans: list[range] = []
        buffers: list[memoryview] = []
        self.payload = shipment.pack(cargo, lambda buffer: self._set_aside(buffer, buffers))
        if not buffers:
            return
        self.size = self.spans[-1].stop
        try:
            self.descriptor = shared_memory.reserve(self.size)
        except OSError:
            self.payload, self.spans = shipment.pack(cargo), []
            return
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        memory = Mapping(self.descriptor, self.size).array(self.size)
        for span, buffer in zip(self.spans, buffers, strict=True):
            memory[span.start : span.stop] = np.frombuffer(buffer, np.uint8)

    def _set_aside(self, buffer: pickle.PickleBuffer, buffers: list[memoryview]) -> bool:
        data = buffer.raw()
        if len(data) < _SHARED_FROM:
            return True
        start = -(-self.spans[-1].stop // _ALIGNMENT) * _ALIGNMENT if self.spans else 0
        self.spans.append(range(start, start + len(data)))
        buffers.append(data)
        return False


class ProcessWorker(Worker):
    """Runs its jobs in a process of its own, which dies with this one."""

    def __init__(self, single_threaded: bool = True) -> None:
        super().__init__()
        self._single_threaded = single_threaded
        self._process: subprocess.Popen[bytes] | None = None
        self._owner = os.getpid()
        self._interrupted = False
        self._delivered: dict[int, weakref.ref[_Crate]] = {}
        self._progress = np.zeros(1, np.int64)
        #: It holds the progress, and after that the answers to `probe`.
        self._progress_file = -1

    def open(self) -> None:
        with suppress(OSError):  # The first job tries again, and has somebody to tell.
            self._spawn()

    def run(self, job: Job) -> Outcome:
        self._progress[0] = 0
        try:
            known = set(self._delivered)
            token = self.deliver(job.task)
            job.started, job.cold = perf_counter(), token not in known
            outcome: Outcome = self.call(Child.run, token, job.keys, job.seconds)
            return outcome
        finally:
            job.offset = self.progress

    def deliver(self, cargo: Any) -> int:
        """Send `cargo` unless the process has it, and return its key in `Child.cargo`."""
        crate = shipment.once(cargo, _Crate)
        if self._process is None:
            self._spawn()
        if crate.token not in self._delivered:
            if gone := [token for token, ref in self._delivered.items() if ref() is None]:
                self.call(Child.forget, gone)
                self._delivered = {t: ref for t, ref in self._delivered.items() if t not in gone}
            segment = None
            if crate.spans:
                with suppress(ConnectionError):  # The call reports it.
                    segment = self._channel.send_private(crate.descriptor, crate.size)
            self.call(Child.unpack, crate.token, crate.payload, crate.spans, segment)
            self._delivered[crate.token] = weakref.ref(crate)
        return crate.token

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(child, *arguments)` from the process."""
        try:
            self._channel.send((function, *arguments))
            succeeded, value = self._channel.receive()
        except ConnectionError as error:
            raise self._post_mortem(error) from None
        if not succeeded:
            raise value
        return value

    @property
    def progress(self) -> int:
        """Where the running job is in its keys."""
        return int(self._progress[0])

    def probe(self) -> tuple[str | None, str]:
        """Ask the process what it is doing, from any thread."""
        if (process := self._process) is not None and self._progress_file >= 0:
            with suppress(OSError):
                return probe.ask(process.pid, self._progress_file)
        return None, ""

    @property
    def alive(self) -> bool:
        return self._process is not None

    def interrupt(self) -> None:
        self._interrupted = True
        self._kill()

    def close(self) -> None:
        if self._process is not None:
            self._kill()
            self._process.wait()
            self._channel.close()
            self._lifeline.close()
            self._process = None
            self._close_progress_file()
            self._delivered.clear()
            self._progress = self._progress.copy()  # Unmapped, but still there to be read.

    def _close_progress_file(self) -> None:
        descriptor, self._progress_file = self._progress_file, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _kill(self) -> None:
        process = self._process
        if process is not None and process.returncode is None and self._owner == os.getpid():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # With any programs that it has started.

    def _spawn(self) -> None:
        environment = {**_HUGE_PAGES, **os.environ}
        if self._single_threaded:
            environment.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        ours, theirs = lifeline.pair()
        self._lifeline, their_line = lifeline.pair()
        try:
            with suppress(OSError):
                self._progress_file = shared_memory.reserve(8)
                self._progress = Mapping(self._progress_file, 8).array(8).view(np.int64)
            paths = [os.fspath(path) for path in sys.path]
            descriptors = [their_line.fileno(), theirs.fileno(), self._progress_file]
            setup = [paths, sys.argv, descriptors]
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOTSTRAP, json.dumps(setup)],
                stdin=subprocess.DEVNULL,
                env=environment,
                pass_fds=[each for each in descriptors if each >= 0],
                start_new_session=True,  # Ctrl-C is the trainer's to handle.
            )
        except BaseException:
            ours.close()
            self._lifeline.close()
            self._close_progress_file()
            raise
        finally:
            theirs.close()
            their_line.close()
        self._channel = Channel(ours)
        if self._interrupted:
            self._kill()

    def _post_mortem(self, error: ConnectionError) -> WorkerDied:
        process = self._process
        assert process is not None
        try:
            fate = _fate(process.wait(timeout=2))
        except subprocess.TimeoutExpired:
            fate = f"could not be reached: {error}"
        self.close()
        return WorkerDied(f"worker process {process.pid} {fate}")


def _fate(code: int) -> str:
    if code >= 0:
        return f"ended with exit code {code}"
    name = next((known.name for known in signal.Signals if known == -code), "unknown")
    hint = "; if nobody killed it, the system ran out of memory" if name == "SIGKILL" else ""
    return f"was killed by signal {-code} ({name}){hint}"
