"""Scripts in processes of their own, forked from a server that has imported torch and no more.

That import takes seconds, and a fork does not. A script still ends as any program does, through
`atexit` and the interpreter's finalisation.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        subprocess.run([sys.executable, "-u", __file__], stdin=theirs, check=True)
    return ours


class ForkedScript:
    """The part of `subprocess.Popen` that tests use. Each script leads its own session."""

    def __init__(self, code):
        self.returncode = None
        self._news, their_news = socket.socketpair()
        (their_in, stdin), (stdout, their_out), (stderr, their_err) = (os.pipe() for _ in range(3))
        theirs = [their_in, their_out, their_err, their_news.detach()]
        request = json.dumps([code, os.getcwd(), dict(os.environ)]).encode()
        socket.send_fds(_server(), [request], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.stdin, self.stdout, self.stderr = map(open, (stdin, stdout, stderr), "wrr")
        self.pid = int(self._news.recv(10))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for pipe in self.stdin, self.stdout, self.stderr:
            pipe.close()
        self.wait()

    def wait(self, timeout=None):
        if self.returncode is None:
            self._news.settimeout(timeout)
            self.returncode = int(self._news.recv(10))
            self._news.close()
        return self.returncode

    def communicate(self, timeout):
        self.stdin.close()
        with self, ThreadPoolExecutor(2) as readers:
            texts = [readers.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
            try:
                self.wait(timeout)
            finally:
                self.kill()
            return tuple(text.result() for text in texts)

    def send_signal(self, number):
        if self.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve():
    """Return, in a new process for each request, the code to run."""
    if os.fork():  # So that tests which count their child processes do not see this one.
        os._exit(0)
    gc.disable()
    import torch  # noqa: F401

    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, 1 << 20, 4)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *pipes, news = descriptors
    script = os.fork()
    for number, pipe in enumerate(pipes):
        if not script:
            os.dup2(pipe, number)
        os.close(pipe)
    if script:
        os.write(news, b"%10d" % os.waitstatus_to_exitcode(os.waitpid(script, 0)[1]))
        os._exit(0)
    os.setsid()
    os.write(news, b"%10d" % os.getpid())
    os.close(news)
    code, folder, environment = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    return code


if __name__ == "__main__":
    code = compile(_serve(), "<string>", "exec")
    sys.argv[0], sys.path[0] = "-c", ""
    main = sys.modules["__main__"] = type(sys)("__main__")
    exec(code, vars(main))
