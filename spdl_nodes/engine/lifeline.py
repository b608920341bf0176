"""Ties a worker process's life to its owner's, whatever the worker is stuck in.

The owner holds one end of a socket that nobody writes to, and the kernel kills the worker when
that end closes. Unlike a parent-death signal, this works from any thread and through a fork server.
"""

import fcntl
import os
import signal
import socket
import threading
from weakref import WeakSet

_PRIVATE: WeakSet[socket.socket] = WeakSet()


def pair() -> tuple[socket.socket, socket.socket]:
    """Return our end, which forked children do not keep open, and the worker's."""
    ours, theirs = socket.socketpair()
    keep_from_forks(ours)
    ours.settimeout(None)  # Whatever socket.setdefaulttimeout says.
    theirs.settimeout(None)
    return ours, theirs


def keep_from_forks(end: socket.socket) -> None:
    _PRIVATE.add(end)


def hold(line: socket.socket) -> None:
    """In the worker: die when the other end of `line` closes."""
    descriptor = line.detach()
    os.set_inheritable(descriptor, False)
    if not hasattr(fcntl, "F_SETSIG"):
        os.set_blocking(descriptor, True)
        threading.Thread(target=_exit_at_end, args=(descriptor,), daemon=True).start()
        return
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    _exit_at_end(descriptor)  # The owner may have gone already.


def _exit_at_end(descriptor: int) -> None:
    try:
        os.read(descriptor, 1)
    except BlockingIOError:
        return
    os._exit(1)


def _close_private() -> None:
    for end in list(_PRIVATE):
        end.close()


os.register_at_fork(after_in_child=_close_private)
