"""Explains a long wait. It reads the threads' frames, so the hot path keeps no record for it."""

import asyncio
import gc
import logging
import math
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from time import perf_counter
from types import FrameType
from typing import Any

from spdl_nodes.engine.background import RunningGraph, Steps
from spdl_nodes.engine.errors import check_seconds
from spdl_nodes.engine.meter import Consumer, Meter
from spdl_nodes.engine.pool import Job, Worker
from spdl_nodes.engine.prefetch import Feed
from spdl_nodes.engine.readers import Read
from spdl_nodes.engine.window import Flight
from spdl_nodes.engine.work import Work, measured

_log = logging.getLogger("spdl_nodes")
_FRAMES_SHOWN = 20
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_reading_frames = threading.RLock()


@dataclass(frozen=True)
class StallWarning:
    """The background task that warns, once a wait, when `next()` takes longer than `seconds`.

    Every graph has one. Pass your own to `node.watch` for another limit, or None for no warning.
    """

    seconds: float | None = 60

    def __post_init__(self) -> None:
        if self.seconds is not None:
            check_seconds("seconds", self.seconds)

    def __call__(self, graph: RunningGraph) -> Steps:
        consumer, limit, warned = graph._run.consumer, self.seconds or math.inf, None
        while limit < math.inf:
            since = consumer.since
            waited = 0.0 if since is None or since == warned else perf_counter() - since
            if waited < limit:
                yield limit - waited
                continue
            warned, thread = since, _thread_in(Consumer.take, "self", consumer)
            account = None if thread is None else explain(thread)
            if account and consumer.since == since:
                _log.warning("next() has waited %.3g s for %s", waited, account)


def explain(thread: int, frame: FrameType | None = None) -> str:
    """Follow a thread's wait to the code that is running, and name its stage, item and stack."""
    frames = list(_outwards(frame or _innermost_frames().get(thread)))
    item = None
    for depth, each in enumerate(frames):
        code = each.f_code
        if not _is_ours(each):
            continue
        names = each.f_locals
        own: Any = names.get("self")
        if code is Flight._wait.__code__ and (job := _awaited(own)) is not None:
            return _explain_job(own.window.meter, job)
        if code is Feed._wait.__code__:
            for feeder in own._prefetcher.pool._threads.copy().values():
                if feeder.ident is not None:
                    return explain(feeder.ident)
        if code.co_qualname == "ProcessWorker.call":
            account, stacks = own.probe()
            return account or f"a subprocess that does not answer. Its stacks:\n{stacks}"
        if code.co_qualname == "Child.unpack":
            return _account("a worker", None, f"  It is still starting.\n{_stack(frames[:depth])}")
        if code is measured.__code__ and item is None:
            item = _item(frames[:depth], names["task"], names["keys"])
            frames = frames[:depth]
        if isinstance(meter := getattr(own, "stats", names.get("meter")), Meter):
            return _account(_title(meter), item, _stack(frames[:depth]))
    return _account("a worker" if item else "its input", item, _stack(frames))


def _awaited(flight: Flight) -> Job | None:
    running = flight.running.copy()
    head = next(iter(flight.line.copy()), None)
    oldest = min(running, key=lambda job: (job.submitted, job.start), default=None)
    return head if head in running else oldest


def _explain_job(meter: Meter, job: Job) -> str:
    title, worker, keys = _title(meter), job.worker, job.keys
    if keys is None:
        return f"{title}, which has just gone on."
    item = job.task.identify_key(keys[0])
    if isinstance(worker, asyncio.Task):
        stack = _stack(list(_awaiting(worker.get_coro()))[::-1])
        loop = [t for t in threading.enumerate() if t.name.startswith("spdl_nodes event loop")]
        for frame in (_innermost_frames().get(thread.ident or 0) for thread in loop):
            if any(each.f_code is Work.run_async.__code__ for each in _outwards(frame)):
                inner = takewhile(
                    lambda f: f.f_code is not Work.run_async.__code__, _outwards(frame)
                )
                stack += f"\nThe event loop is blocked in:\n{_stack(list(inner))}"
        return _account(title, item, stack)
    if hasattr(worker, "probe"):
        account, stacks = worker.probe()
        if account and account.startswith("a worker"):
            return title + str(account).removeprefix("a worker")
        item = job.task.identify_key(keys[min(worker.progress, len(keys) - 1)])
        return _account(title, item, stacks or "  The process is still starting.")
    if (thread := _thread_in(Worker.run, "job", job)) is not None:
        account = explain(thread)
        if account.startswith("a worker"):
            return title + account.removeprefix("a worker")
        return f"{_account(title, item)} That waits for {account}"
    where = "has not been started" if job.started is None else "runs where its stack cannot be read"
    return f"{_account(title, item)} The task {where}."


def _thread_in(function: Any, parameter: str, value: object) -> int | None:
    """Return the thread that is in a call of `function` with that argument."""
    for thread, innermost in _innermost_frames().items():
        for frame in _outwards(innermost):
            if frame.f_code is function.__code__ and frame.f_locals.get(parameter) is value:
                return thread
    return None


def _item(inner: list[FrameType], task: Any, keys: Any) -> str:
    """Describe the item that a task is at. `inner` are the frames that it has called."""
    for frame in inner:
        if frame.f_code is Read.__call__.__code__:
            return f"reading index {frame.f_locals['index']} of {frame.f_locals['self'].name}"
    for depth, frame in enumerate(inner):
        if frame.f_code is Work.__call__.__code__ and "item" in (names := frame.f_locals):
            work, key = names["self"], names["key"]
            if any(each.f_code is Work.prepare.__code__ for each in inner[:depth]):
                return f"reading {work.identify_key(key)}"
            fused = "" if work is task else f", in {work.name!r}"
            return f"{work.identify(key, names['item'])}{fused}"
    items = ", ".join(task.identify_key(keys[place]) for place in range(min(len(keys), 3)))
    return items if len(keys) == 1 else f"one of {len(keys)} items, which begin {items}"


def _title(meter: Meter) -> str:
    return f"stage {meter.name!r}" + (f" ({meter.location})" if meter.location else "")


def _account(title: str, item: str | None, stack: str = "") -> str:
    at = "" if item is None else f", {item}" if item.startswith("reading ") else f", on {item}"
    return f"{title}{at}." + (f" Its stack:\n{stack}" if stack else "")


def _innermost_frames() -> dict[int, FrameType]:
    """Python 3.11 can deadlock, with the GIL held, if it collects garbage while listing them."""
    with _reading_frames:  # Or another graph's watchdog could turn the collector on meanwhile.
        collects = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if collects:
                gc.enable()


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def _stack(inner_first: list[FrameType]) -> str:
    """Format the frames, from where the user's code begins if it has been reached."""
    frames = inner_first[:_FRAMES_SHOWN][::-1]
    frames = list(dropwhile(_is_ours, frames)) or frames
    lines = [(frame, frame.f_lineno) for frame in frames]
    return "".join(traceback.StackSummary.extract(iter(lines)).format()).rstrip()
