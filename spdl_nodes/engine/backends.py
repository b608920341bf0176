"""Chooses where a stage's jobs run. Each backend is imported only when it is asked for."""

from typing import Any

from spdl_nodes.engine.pool import Backend, Pool, worker_class
from spdl_nodes.engine.run import Run


def make_backend(run: Run, name: str, workers: int, kind: Any, depth: int) -> Backend:
    if kind == "async":
        from spdl_nodes.engine.event_loop import AsyncBackend

        return AsyncBackend(run, name, workers)
    if isinstance(kind, str):
        return run.own(Pool(name, workers, worker_class(kind)))
    from spdl_nodes.engine.executors import ExecutorBackend, PriorityBackend, PriorityExecutor

    if isinstance(kind, PriorityExecutor):
        return PriorityBackend(kind, workers, depth)
    return ExecutorBackend(kind, workers)
