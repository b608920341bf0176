"""Runs work on several threads at once, and counts which native functions they met in."""

import ctypes
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import BuiltinFunctionType, ModuleType
from typing import Any

from soak.tsan.build import OVERLAP

THREADS = 4


class Meeting:
    def __init__(self) -> None:
        #: By function: its calls, those that gave up the GIL, and those that then had company.
        self.calls: Counter[str] = Counter()
        self.releases: Counter[str] = Counter()
        self.meetings: Counter[str] = Counter()
        self._overlap = ctypes.PyDLL(str(OVERLAP))

    def watch(self, module: ModuleType) -> None:
        """Count the calls of a native module, which nothing may have imported names from yet."""
        for name, value in list(vars(module).items()):
            if isinstance(value, BuiltinFunctionType):
                label = f"{module.__name__.rpartition('_native_')[2]}.{name}"
                self.calls[label] = 0
                setattr(module, name, partial(self._call, label, value))

    def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        releases, meetings = self._overlap.thread_releases, self._overlap.thread_meetings
        before = releases(), meetings()
        try:
            return function(*arguments)
        finally:
            if threading.current_thread() is not threading.main_thread():
                self.calls[name] += 1
                self.releases[name] += releases() > before[0]
                self.meetings[name] += meetings() > before[1]

    def run(self, work: Callable[[], Any]) -> list[Any]:
        """Return each thread's result."""
        start = threading.Barrier(THREADS)

        def together(_: int) -> Any:
            start.wait()
            return work()

        self._overlap.wait_for_company(True)
        try:
            with ThreadPoolExecutor(THREADS) as pool:
                return list(pool.map(together, range(THREADS)))
        finally:
            self._overlap.wait_for_company(False)


if __name__ == "__main__":
    import _native_race

    Meeting().run(_native_race.count)
