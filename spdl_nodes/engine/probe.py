"""Asks a worker process what it is doing, by a signal, so that it may be stuck in anything.

`faulthandler` writes its stacks at once, without the GIL. If Python can run there, an account
that names the stage and the item follows.
"""

import faulthandler
import os
import signal
import threading
from time import monotonic, sleep
from typing import Any

# A process that has no handler yet ignores it.
_SIGNAL = signal.SIGURG
_BEGIN, _END = b"\1", b"\2"
_ANSWER_SECONDS = 5.0
_LONGEST_ANSWER = 1 << 16


def listen(descriptor: int) -> None:
    """In the worker: answer into the file `descriptor`."""

    def answer(number: int, frame: Any) -> None:
        try:
            from spdl_nodes.engine.stalls import explain

            text = explain(threading.get_ident(), frame)
        except Exception:  # It must not surface in the user's code, which it has interrupted.
            return
        os.write(descriptor, _BEGIN + text.encode(errors="replace") + _END)

    os.set_inheritable(descriptor, False)
    signal.signal(_SIGNAL, answer)
    faulthandler.register(_SIGNAL, descriptor, all_threads=True, chain=True)


def ask(pid: int, descriptor: int) -> tuple[str | None, str]:
    """Return the worker's own account, if it could give one, and its raw stacks."""
    own = os.dup(descriptor)  # The worker may be closed meanwhile.
    try:
        start = os.lseek(own, 0, os.SEEK_END)
        os.kill(pid, _SIGNAL)
        deadline, answer = monotonic() + _ANSWER_SECONDS, b""
        while _END not in answer and monotonic() < deadline and _exists(pid):
            sleep(0.02)
            answer = os.pread(own, _LONGEST_ANSWER, start)
    finally:
        os.close(own)
    stacks, _, account = answer.partition(_END)[0].partition(_BEGIN)
    return account.decode(errors="replace") or None, stacks.decode(errors="replace").strip()


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
