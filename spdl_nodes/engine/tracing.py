"""`trace`: each chunk of work and each wait, as a file for Perfetto or chrome://tracing."""

import json
import logging
import math
import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from spdl_nodes.engine.errors import describe

_log = logging.getLogger("spdl_nodes")
_SPANS_KEPT = 1_000_000
# torch's traces count from the last multiple of this, so that microseconds keep their precision.
_TORCH_BASE_NS = 7_889_238 * 10**9


class Span(NamedTuple):
    name: str
    #: A backend, or "wait".
    category: str
    #: By `perf_counter`, which all processes of a machine share.
    started: float
    seconds: float
    process: int
    thread: int
    items: int


#: Not None while a trace is being made.
spans: deque[Span] | None = None


def add(*more: Span) -> None:
    if (kept := spans) is not None:
        kept.extend(more)


def record(name: str, category: str, started: float, seconds: float, items: int) -> None:
    """Add a span on the calling thread."""
    add(Span(name, category, started, seconds, os.getpid(), threading.get_native_id(), items))


def follow(on: bool) -> list[Span]:
    """In a subprocess: record if the parent does, and hand over what has gathered."""
    global spans
    kept = spans if spans is not None else deque(maxlen=_SPANS_KEPT)
    spans = kept if on else None
    return [kept.popleft() for _ in range(len(kept))]


@contextmanager
def trace(path: str | os.PathLike[str], profiler: Any = None) -> Iterator[None]:
    """Record all of this process's graphs during a `with` block, and write a Chrome trace.

    With a `torch.profiler.profile(...)` that has not been started, the block runs under it, and
    the file holds its events too, on the same clock. Open it in Perfetto or chrome://tracing.
    """
    global spans
    if spans is not None:
        raise RuntimeError("a trace is already being made; one covers all graphs of this process")
    if profiler is not None and not hasattr(profiler, "export_chrome_trace"):
        raise TypeError(f"profiler must be a torch.profiler.profile(...), got {describe(profiler)}")
    with open(path, "w", encoding="utf-8") as file:  # Now, so that a bad path wastes no run.
        kept = spans = deque(maxlen=_SPANS_KEPT)
        begun = math.inf
        offset_ns = time.time_ns() - time.perf_counter_ns()
        try:
            with nullcontext() if profiler is None else profiler:
                begun = time.perf_counter()  # torch's profiler takes seconds to start and to stop.
                try:
                    yield
                finally:
                    spans = None
        finally:
            spans = None
            if len(kept) == _SPANS_KEPT:
                _log.warning("the trace holds only its last %d spans", _SPANS_KEPT)
            has_run = profiler is not None and begun < math.inf
            document = _torch_trace(profiler) if has_run else _empty()
            shift_ns = offset_ns - document.get("baseTimeNanoseconds", 0)
            during = [span for span in kept.copy() if span.started + span.seconds >= begun]
            document["traceEvents"] += _events(during, shift_ns / 1000)
            json.dump(document, file)


def _empty() -> dict[str, Any]:
    base = time.time_ns() // _TORCH_BASE_NS * _TORCH_BASE_NS
    return {"traceEvents": [], "displayTimeUnit": "ms", "baseTimeNanoseconds": base}


def _torch_trace(profiler: Any) -> dict[str, Any]:
    if profiler.profiler is None:  # Its schedule never came to an active step.
        return _empty()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := os.path.join(folder, "torch.json"))
        document: dict[str, Any] = json.loads(Path(path).read_bytes(), strict=False)
    return document


def _events(kept: list[Span], shift: float) -> Iterator[dict[str, Any]]:
    # A prefetch's thread is named after all that it pulls, which is too long for a track.
    names = {thread.native_id: thread.name.partition(" of ")[0] for thread in threading.enumerate()}
    threads: dict[tuple[int, int], str] = {}
    for number, span in enumerate(kept):
        start, length = span.started * 1e6 + shift, span.seconds * 1e6
        event = {"name": span.name, "cat": f"spdl_nodes.{span.category}", "ts": round(start, 3)}
        event |= {"pid": span.process, "tid": span.thread, "args": {"items": span.items}}
        if span.category == "async":  # They overlap on one thread, so they get tracks of their own.
            yield {**event, "ph": "b", "id": number}
            yield {**event, "ph": "e", "id": number, "ts": round(start + length, 3)}
        else:
            yield {**event, "ph": "X", "dur": round(length, 3)}
        threads[span.process, span.thread] = names.get(span.thread, f"spdl_nodes {span.name}")
    for (process, thread), name in threads.items():
        yield {
            "ph": "M",
            "name": "thread_name",
            "pid": process,
            "tid": thread,
            "args": {"name": name},
        }
    for process in {process for process, _ in threads} - {os.getpid()}:
        yield {
            "ph": "M",
            "name": "process_name",
            "pid": process,
            "args": {"name": "spdl_nodes worker"},
        }


def _forget() -> None:
    global spans
    spans = None


os.register_at_fork(after_in_child=_forget)
