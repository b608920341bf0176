"""The clock for a thread's CPU time. Call it as `cpu_clock.now()`, since a probe may swap it."""

from collections.abc import Callable
from time import thread_time

now: Callable[[], float] = thread_time
