"""The supervisor's children. They are forks, so that none has to import torch again."""

import ctypes
import faulthandler
import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

#: Sends the supervisor an event: `tell(kind, **details)`.
Tell = Callable[..., None]

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Become the parent of any process that a child leaves behind, so that none can hide."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _run(work: Callable[..., None], arguments: tuple[Any, ...], pipe: int, log: Path) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)

    def tell(kind: str, **details: Any) -> None:
        os.write(pipe, json.dumps([kind, details]).encode() + b"\n")

    work(tell, *arguments)


class Child:
    """Runs `work(tell, *arguments)`. Its warnings and stacks go to `log`."""

    def __init__(self, log: Path, work: Callable[..., None], *arguments: Any) -> None:
        self.log, self.last_heard = log, time.monotonic()
        self._pipe, theirs = os.pipe()
        self._unfinished = b""
        os.set_blocking(self._pipe, False)
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=_run, args=(work, arguments, theirs, log))
        self.process.start()
        os.close(theirs)

    def fileno(self) -> int:
        return self._pipe

    def events(self) -> list[tuple[str, dict[str, Any]]]:
        """Return what it has told since the last call."""
        try:
            news = os.read(self._pipe, 1 << 20)
        except BlockingIOError:
            return []
        if news:
            self.last_heard = time.monotonic()
        *lines, self._unfinished = (self._unfinished + news).split(b"\n")
        return [json.loads(line) for line in lines]

    def stacks(self) -> str:
        """Return where each of its threads is."""
        start = self.log.stat().st_size
        os.kill(self.process.pid, signal.SIGUSR1)
        for _ in range(50):
            time.sleep(0.1)
            if b"Current thread" in (text := self.log.read_bytes()[start:]):
                break
        return text.decode(errors="replace")

    def kill(self) -> list[tuple[str, dict[str, Any]]]:
        """End it as `kill -9` does, and return its last events."""
        self.process.kill()
        # With a timeout, `join` would wait for a pipe that the child's own forks hold open.
        self.process.join()
        events = self.events()
        os.close(self._pipe)
        return events
