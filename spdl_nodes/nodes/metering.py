"""Gives a row in `stats()` to the nodes that work on the pulling thread without a `Stage`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from time import perf_counter
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

from spdl_nodes.engine import cpu_clock, tracing
from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.meter import Meter
from spdl_nodes.engine.notes import say_where_added
from spdl_nodes.engine.run import Run

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

F = TypeVar("F", bound=Callable[..., Iterator[Chunk]])

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def caller() -> str | None:
    """Return the "path:line" of the innermost call from outside this package."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def timed(stream: F) -> F:
    """Decorate a `_stream`, to count its items and the time that no stage upstream accounts for."""

    @wraps(stream)
    def metered(self: Operation[Any], epoch: Epoch, *arguments: Any) -> Iterator[Chunk]:
        meter, run = self._reading_stats(self._label()), self._run
        meter._is_source = not self.inputs or self._streams_files
        meter._is_fixed = True
        chunks = own_time(stream(self, epoch, *arguments), meter, run)
        return run.hooked(chunks, epoch.scope, meter)

    return metered  # type: ignore[return-value]


def own_time(
    chunks: Iterator[Chunk], meter: Meter, run: Run, counts_items: bool = True
) -> Iterator[Chunk]:
    ledger = run.ledger
    while True:
        # Clocks that stand still while another stage has the thread.
        started = perf_counter()
        wall, cpu = started - ledger.seconds, cpu_clock.now() - ledger.cpu
        try:
            chunk = next(chunks, None)
        except Exception as error:
            say_where_added(error, meter)
            raise
        now = perf_counter()
        seconds = max(now - ledger.seconds - wall, 0.0)
        cpu = max(cpu_clock.now() - ledger.cpu - cpu, 0.0)
        ledger.seconds += seconds
        ledger.cpu += cpu
        meter._held += seconds
        count = 0 if chunk is None else len(chunk.items)
        if counts_items:
            meter.add(count, seconds, cpu)
        else:
            meter.add(0, seconds, cpu)
            meter._unshared += seconds
        if tracing.spans is not None:
            tracing.record(meter.name, "inline", started, now - started, count)
        if chunk is None:
            return
        yield chunk
        del chunk


def reader_of(plan: Operation[Any]) -> Meter:
    """Return the row for the keys that `plan` carries: that of the node where they begin."""
    while len(plan.inputs) == 1 and plan.input._read is not None:
        plan = plan.input
    assert plan._read is not None
    meter = plan._reading_stats(plan._read.name)
    meter._is_source = True
    return meter
