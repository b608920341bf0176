"""What a Dask cluster's executor needs beyond any other. It does not import Dask."""

import threading
from concurrent.futures import Future
from time import sleep
from typing import Any

# Dask spends some 10 ms on each task, in the client, the scheduler and the worker.
DASK_CHUNK_SECONDS = 0.2
_WATCH_SECONDS = 0.25


def is_dask(executor: object) -> bool:
    return type(executor).__module__ == "distributed.cfexecutor"


def tasks_to_fill(executor: Any) -> int:
    """Two for each of the cluster's threads, so that none idles during a round trip."""
    threads: int = sum(executor._client.nthreads().values())
    return 2 * threads


class ClientWatch:
    """A Dask client that is closed leaves its executor's futures pending. This cancels them."""

    def __init__(self, executor: Any) -> None:
        self._client = executor._client
        self._pending: set[Future[Any]] = set()
        self._lock, self._watching = threading.Lock(), False

    def add(self, future: Future[Any]) -> None:
        with self._lock:
            self._pending.add(future)
            idle, self._watching = not self._watching, True
        future.add_done_callback(self._pending.discard)
        if idle:
            threading.Thread(target=self._watch, name="spdl_nodes dask", daemon=True).start()

    def _watch(self) -> None:
        while True:
            sleep(_WATCH_SECONDS)  # The client tells nobody that it has closed.
            for future in self._pending.copy() if self._client.status == "closed" else ():
                future.cancel()
            with self._lock:
                if not self._pending:
                    self._watching = False
                    return
