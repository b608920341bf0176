"""`SPDL_NODES_DIAGNOSE`: profile a graph of an unchanged script, and exit."""

import itertools
import os
import sys
import threading
from typing import Any

from spdl_nodes.nodes.operation import Operation
from spdl_nodes.tuning.profiling import Profiler

_VARIABLE = "SPDL_NODES_DIAGNOSE"
_started = itertools.count(1)


def diagnose(graph: Operation[Any]) -> None:
    """Called as each graph starts. The variable says which one to profile, from 1."""
    wanted = os.environ.get(_VARIABLE, "1")
    if wanted.isdecimal() and next(_started) < int(wanted):
        return
    del os.environ[_VARIABLE]  # The profile starts graphs too, here and in subprocesses.
    rank = os.environ.get("RANK", "0")
    if rank != "0":
        _exit()
    print(f"{_VARIABLE}: profiling\n{graph!r}\n", flush=True)
    found = Profiler(graph).run(None)
    print(found)
    path = os.path.abspath("spdl-nodes-profile.html")
    try:
        found.to_html(path)
        print(f"\nThe report is {path}")
    except OSError as error:
        print(f"\nThe report was not saved: {error}")
    _exit()


def _exit() -> None:
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(0)
    sys.stdout.flush()
    os._exit(0)  # SystemExit would end only this thread, and leave the trainer waiting for it.
