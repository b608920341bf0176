"""What the tests of graphs share."""

import subprocess
import sys
import textwrap
import threading
import time
import tracemalloc
from pathlib import Path

import psutil
import pytest
from forked_script import ForkedScript

import spdl_nodes as sn

needs_interpreters = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
BACKENDS = ["thread", "process", pytest.param("interpreter", marks=needs_interpreters)]


def bytes_a_thread():
    """Python's own cost: a few KiB, but MiB if it is free-threaded and has much code loaded."""
    thread = threading.Thread(target=lambda: None)
    tracemalloc.start()
    thread.start()
    thread.join()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def indexed(items):
    return sn.source(list(items))


def stream(items):
    items = list(items)
    return sn.source(lambda: iter(items))


both_sources = pytest.mark.parametrize("source", [indexed, stream])


def check(node, backends=("thread",)):
    return sn.testing.check_node(node, backends=backends)


def pull(node, count):
    items = iter(node)
    return [next(items) for _ in range(count)]


def notes(caught):
    return "\n".join(caught.value.__notes__)


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("spdl_nodes")]


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def start_script(code, fresh=False, **options):
    """Start a script that finds torch imported, unless it is `fresh` or has `Popen`'s options."""
    code = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n" + textwrap.dedent(code)
    if sys.platform == "linux" and not fresh and not options:
        return ForkedScript(code)
    command = [sys.executable, "-u", "-c", code]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    defaults = {"stdin": subprocess.PIPE, "start_new_session": True}
    return subprocess.Popen(command, **pipes, **defaults | options)


def run_script(code, **options):
    """Return the output of a script that must end by itself, and well."""
    with start_script(code, **options) as script:
        try:
            output, errors = script.communicate(timeout=90)
        finally:
            script.kill()
    assert script.returncode == 0, errors
    return output
