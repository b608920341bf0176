"""Runs a command, and ends all that it started when it exits or when its owner lets go.

`python guard.py DESCRIPTOR COMMAND...`: the owner holds the other end of that pipe. So nothing is
left even if the owner is killed, or a launcher has put its workers in sessions of their own.
This file is run as a script, and imports only the standard library.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36
# srun and torchrun pass a request to stop on to their workers, which may be on other machines.
_GRACE_SECONDS = 3


def main(line: int, command: list[str]) -> int:
    if sys.platform == "linux":  # Orphans become our children, and can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127
    over = threading.Event()

    def after(wait: Callable[..., object], *arguments: int) -> None:
        wait(*arguments)
        over.set()

    signal.signal(signal.SIGTERM, lambda *_: over.set())
    threading.Thread(target=after, args=(os.read, line, 1), daemon=True).start()
    threading.Thread(target=after, args=(child.wait,), daemon=True).start()
    over.wait()
    _signal_group(child.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        child.wait(_GRACE_SECONDS)
    _signal_group(child.pid, signal.SIGKILL)
    status = child.wait()
    while orphans := _children():
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return status if status >= 0 else 128 - status


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            if int((path / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(path.name))
    return found


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
