"""The thread pool of `tokenizers`, whose only switch is an environment variable.

Under our workers it is slower than their own threads, hides its CPU time from the statistics, takes
all cores whatever `workers` says, and never ends.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_SWITCH = "TOKENIZERS_PARALLELISM"

_holders: set[object] = set()
_lock = threading.RLock()  # The collector may end a dropped stream on any thread, at any time.


def turn_off() -> None:
    """For good, in a process that is not the user's own."""
    _holders.clear()
    os.environ[_SWITCH] = "false"


@cache
def guard_forks() -> None:
    """The pool's threads do not survive a fork, and the child would wait for them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    turn_off()


@contextmanager
def paused() -> Iterator[None]:
    """Keep the pool out of use for a while, unless the user has set the switch."""
    holder = object()
    with _lock:
        if _holders or _SWITCH not in os.environ:
            _holders.add(holder)
            os.environ.setdefault(_SWITCH, "false")
    try:
        yield
    finally:
        with _lock:
            if holder in _holders:
                _holders.remove(holder)
                if not _holders and os.environ.get(_SWITCH) == "false":
                    del os.environ[_SWITCH]
