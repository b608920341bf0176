"""The scope that this thread's task works for, so that a long wait inside it can be ended."""

import threading
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine.work import Outcome, Task, measured

if TYPE_CHECKING:
    from spdl_nodes.engine.epoch import Scope


class _Running(threading.local):
    scope: "Scope | None" = None


running = _Running()


def run_for(scope: "Scope | None", task: Task, keys: Any, seconds: float) -> Outcome:
    outer, running.scope = running.scope, scope  # A task may pull a graph of its own.
    try:
        return measured(task, keys, seconds)
    finally:
        running.scope = outer
