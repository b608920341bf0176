"""Workers in sub-interpreters, each with a GIL of its own. They need Python 3.14."""

import importlib
import sys
from time import perf_counter
from typing import Any

from spdl_nodes.engine import pickling, shipment
from spdl_nodes.engine.pool import Job, Worker
from spdl_nodes.engine.work import Outcome


class InterpreterWorker(Worker):
    def __init__(self) -> None:
        super().__init__()
        self._interpreter: Any = None
        self._known: set[str] = set()

    def run(self, job: Job) -> Outcome:
        if self._interpreter is None:
            self._interpreter = importlib.import_module("concurrent.interpreters").create()
            self._interpreter.prepare_main(paths=tuple(map(str, sys.path)))
            self._interpreter.exec("import sys; sys.path[:] = paths")
        token, task = shipment.once(job.task, shipment.as_bytes)
        try:
            if token not in self._known:  # Its imports do not count towards a timeout.
                self._call(token, task, [], 0.0)
                self._known.add(token)
                job.cold = True
            job.started = perf_counter()
            return self._call(token, task, job.keys, job.seconds)
        except Exception as error:
            error.add_note("For code that needs torch or NumPy, use backend='process'.")
            raise

    def _call(self, token: str, task: bytes, keys: Any, seconds: float) -> Outcome:
        reply = self._interpreter.call(
            shipment.run_packed, token, task, pickling.dumps(keys), seconds
        )
        return shipment.read_reply(reply)

    def close(self) -> None:
        if self._interpreter is not None:
            self._interpreter.close()
