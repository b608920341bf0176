"""The scope that this thread's task works for, so that a long wait inside it can be ended."""

import threading
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine import tracing
from spdl_nodes.engine.crowding import with_crowding
from spdl_nodes.engine.work import Outcome, Task, measured, placed

if TYPE_CHECKING:
    from spdl_nodes.engine.epoch import Scope


class _Running(threading.local):
    scope: "Scope | None" = None


running = _Running()


def run_for(
    scope: "Scope | None", task: Task, keys: Any, seconds: float, cpu_weight: int = 1
) -> Outcome:
    outer, running.scope = running.scope, scope  # A task may pull a graph of its own.
    try:
        outcome = measured(task, keys, seconds, None, cpu_weight)
        if cpu_weight:
            with_crowding(outcome)
        return outcome if tracing.spans is None else placed(outcome)
    finally:
        running.scope = outer
