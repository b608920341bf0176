"""Ends, from any thread, whatever a reading thread is waiting for."""

import threading
from collections.abc import Callable


class Cancel:
    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.RLock()
        self._interrupt: Callable[[], object] | None = None

    @property
    def is_set(self) -> bool:
        return self._event.is_set()

    def set(self) -> None:
        with self._lock:
            self._event.set()
            if self._interrupt is not None:
                self._interrupt()

    def interrupt_with(self, interrupt: Callable[[], object] | None) -> None:
        """Name what ends the coming wait. Once this returns, the previous one is never called."""
        with self._lock:
            self._interrupt = interrupt
            if interrupt is not None and self.is_set:
                interrupt()

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    def check(self) -> None:
        if self._event.is_set():
            raise ValueError("the stream is closed")
