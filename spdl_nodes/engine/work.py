"""The loop that calls a user's function, wherever it runs.

Sub-interpreters import this module, so it may not import NumPy or torch when loaded.
"""

import copy
import os
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from threading import get_native_id
from time import perf_counter
from types import CoroutineType
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from spdl_nodes.engine import cpu_clock
from spdl_nodes.engine.errors import describe, escaped_stop
from spdl_nodes.engine.hooks import TaskHooks
from spdl_nodes.engine.readers import Read, Reader

# The items of a longer chunk take so little time that noting each one's would show.
_TIMED_SINGLY = 256
_UNHOOKED = nullcontext()


@dataclass
class Failed:
    """Stands in the outputs for an item that raised."""

    error: BaseException
    #: None if the item could not be read. That is the source's error: no stage may tolerate it.
    item: str | None


class Spent(NamedTuple):
    """The part of a task's time that belongs to a stage upstream."""

    seconds: float
    cpu: float
    times: Sequence[float] = ()

    @classmethod
    def of(cls, times: Sequence[float], cpu_share: float) -> "Spent":
        seconds = sum(times)
        return cls(seconds, seconds * cpu_share, times if len(times) <= _TIMED_SINGLY else ())


@dataclass(slots=True)
class Outcome:
    """Outputs for the first items of a task: fewer than all if it ran out of time, or failed."""

    outputs: list[Any]
    seconds: float = 0.0
    #: Where `outputs` holds a `Failed`.
    failed: Sequence[int] = ()
    #: Each item's time without its read, if that is known.
    times: Sequence[float] = ()
    #: The read's part of `seconds`; or, nearest first, those of the stages fused into it.
    reads: Sequence[Spent] = ()
    #: `measured` and `placed` fill these in.
    cpu: float = 0.0
    started: float = 0.0
    process: int = 0
    thread: int = 0
    #: The seconds in line for a core, for each of `cpu`.
    crowding: float = 0.0


class Task(Protocol):
    hooks: TaskHooks | None

    def __call__(self, keys: Any, seconds: float, progress: Any = None) -> Outcome:
        """Work on `keys` for about `seconds` at most, writing its place to `progress[0]`."""

    def identify_key(self, key: Any) -> str:
        """Describe an item that may never have been read."""


def measured(
    task: Task, keys: Any, seconds: float, progress: Any = None, cpu_weight: int = 1
) -> Outcome:
    """Run `task`, and note when, and for how long on a CPU."""
    cpu = cpu_weight and cpu_clock.now()
    started = perf_counter()
    outcome = task.__call__(keys, seconds, progress)  # By name, as in `Pool._serve`.
    outcome.started = started
    if cpu_weight:
        outcome.cpu = cpu_weight * (cpu_clock.now() - cpu)
    return outcome


def placed(outcome: Outcome) -> Outcome:
    """Note where it ran. That takes system calls, so our own threads do it only for a trace."""
    outcome.process, outcome.thread = os.getpid(), get_native_id()
    return outcome


@dataclass
class Drained:
    """What a generator gave in a worker: its values, then its error if it had one."""

    values: list[Any] = field(default_factory=list)
    error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        yield from self.values
        if self.error is not None:
            raise self.error


@dataclass(eq=False)
class Work:
    """A `Task` that reads each key, if keys stand for items, and applies `function`.

    `filter` outputs a tuple of no item or one, and `flat_map` an iterable. If `takes_seeds`, each
    key comes as `(key, seed)`.
    """

    name: str
    function: Callable[..., Any]
    kind: Literal["map", "filter", "flat_map"] = "map"
    read: Reader | None = None
    key: Any = None
    tolerated: Any = ()
    passes_rng: bool = False
    reseeds: bool = False
    drains: bool = False
    hooks: TaskHooks | None = None

    def __post_init__(self) -> None:
        self.takes_seeds = self.passes_rng or self.reseeds
        self._is_plain = self.kind == "map" and self.key is None and not self.passes_rng
        self._prepares = self.read is not None or self.takes_seeds

    def __call__(self, keys: Any, seconds: float, progress: Any = None) -> Outcome:
        plain, prepares = self._is_plain and self.hooks is None, self._prepares
        if plain and not prepares and len(keys) == 1 and progress is None:
            # Hundreds of waiting workers run this under one GIL, so it skips the loop's set-up.
            item = key = keys[0]
            started = perf_counter()
            try:
                if type(value := self.function(item)) is CoroutineType:
                    _refuse_coroutine(value)
            except Exception as error:
                failed = Failed(escaped_stop(error), self.identify(key, item))
                return Outcome([failed], spent := perf_counter() - started, (0,), (spent,))
            return Outcome([value], spent := perf_counter() - started, (), (spent,))
        outputs: list[Any] = []
        failures: list[int] = []
        function = self.function
        apply = self._apply if self.hooks is None else self._apply_hooked
        times: list[float] | None = [] if len(keys) <= _TIMED_SINGLY else None
        read_times: list[float] | None = None if self.read is None else []
        seed, read_cpu = 0, 0.0 if read_times is None else cpu_clock.now()
        started = last = perf_counter()
        deadline = started + seconds
        rest, hurries = iter(keys), times is None and plain and not prepares and progress is None
        for key in rest:
            if progress is not None:
                progress[0] = len(outputs)
            item = key
            if prepares:
                try:
                    item, seed = self.prepare(key)
                except Exception as error:
                    failures.append(len(outputs))
                    outputs.append(Failed(error, None))
                    break
                if read_times is not None:
                    if not read_times:  # This clock is slow, so the first read stands for all.
                        read_cpu = cpu_clock.now() - read_cpu
                    read_times.append(-last + (last := perf_counter()))
            try:
                # The first call also shows whether the function is async in disguise.
                outputs.append(function(item) if plain and outputs else apply(item, seed))
                if hurries and perf_counter() <= deadline:  # The same, for very cheap items.
                    for item in rest:
                        outputs.append(function(item))
                        if perf_counter() > deadline:
                            break
            except Exception as error:
                failures.append(len(outputs))
                outputs.append(failed := Failed(escaped_stop(error), self.identify(key, item)))
                if not isinstance(failed.error, self.tolerated):
                    break
                if len(outputs) == 1 and type(error) is TypeError:  # A coroutine, perhaps.
                    plain = hurries = False
            if times is not None:
                times.append(-last + (last := perf_counter()))
            else:
                last = perf_counter()
            if last > deadline:
                break
        spent = (perf_counter() if failures else last) - started
        reads = self.reads(read_times, read_cpu / max(read_times[0], 1e-9)) if read_times else ()
        return Outcome(outputs, spent, tuple(failures), times or (), reads)

    def reads(self, times: Sequence[float], cpu_share: float) -> list[Spent]:
        """Share out the `times` that the reads of a task took."""
        columns = self.read.take_times() if isinstance(self.read, Fused) else [times]
        return [Spent.of(column, min(cpu_share, 1.0)) for column in columns]

    async def run_async(self, key: Any) -> Outcome:
        started = perf_counter()
        item, seed = self.prepare(key)
        try:
            with _UNHOOKED if self.hooks is None else self.hooks.around(item):
                value = self.function(*self._arguments(item, seed))
                if not hasattr(value, "__aiter__"):
                    value = await value
                if hasattr(value, "__aiter__") and self.kind == "flat_map":
                    value = await _drain_async(value)
                outcome = Outcome([self._output(item, value)])
        except Exception as error:
            outcome = Outcome([Failed(escaped_stop(error), self.identify(key, item))], failed=[0])
        outcome.seconds, outcome.started = perf_counter() - started, started
        return outcome

    def prepare(self, key: Any) -> tuple[Any, int]:
        key, seed = key if self.takes_seeds else (key, 0)
        if self.read is not None:
            if self.reseeds:
                reseed_globals(seed ^ 1)
            key = self.read(key)
        if self.reseeds:  # After the read, so that the function draws alike if it is not fused.
            reseed_globals(seed)
        return key, seed

    def identify(self, key: Any, item: Any) -> str:
        if isinstance(self.read, Read):
            return f"{describe(item)} (index {key[0] if self.takes_seeds else key} of the source)"
        return describe(item)

    def identify_key(self, key: Any) -> str:
        key = key[0] if self.takes_seeds else key
        if isinstance(self.read, Fused):
            return self.read.work.identify_key(key)
        return f"index {key} of the source" if isinstance(self.read, Read) else describe(key)

    def _apply_hooked(self, item: Any, seed: int) -> Any:
        assert self.hooks is not None
        with self.hooks.around(item):
            return self._apply(item, seed)

    def _apply(self, item: Any, seed: int) -> Any:
        value = self.function(*self._arguments(item, seed))
        if type(value) is CoroutineType:
            _refuse_coroutine(value)
        return self._output(item, value)

    def _arguments(self, item: Any, seed: int) -> tuple[Any, ...]:
        value = item if self.key is None else item[self.key]
        if not self.passes_rng:
            return (value,)
        from numpy.random import PCG64, Generator

        return value, Generator(PCG64(seed))

    def _output(self, item: Any, value: Any) -> Any:
        if self.kind == "filter":
            return (item,) if value else ()
        if self.kind == "map":
            return value if self.key is None else with_field(item, self.key, value)
        values = iter(value)
        if self.key is not None:
            values = (with_field(item, self.key, each) for each in values)
        return _drain(values) if self.drains else values


@dataclass(eq=False)
class Fused:
    """A stage's work, done as the read of the next stage, which saves a trip between processes."""

    name: str
    work: Work
    #: For each call, the time of this stage and of those fused into it. Only one thread calls it.
    _times: deque[list[float]] = field(default_factory=lambda: deque(maxlen=1 << 12))

    def take_times(self) -> list[Sequence[float]]:
        columns: list[Sequence[float]] = list(zip(*self._times, strict=False))
        self._times.clear()
        return columns

    def __call__(self, key: Any) -> Any:
        outcome = self.work([key], 0.0)
        self._times.append([sum(outcome.times), *[read.seconds for read in outcome.reads]])
        output = outcome.outputs[0]
        if not outcome.failed:
            return output
        if output.item is not None:
            output.error.add_note(f"Raised in stage {self.name!r}, on {output.item}.")
        raise output.error


def _refuse_coroutine(value: Any) -> NoReturn:
    value.close()
    raise TypeError(
        "the function returned a coroutine without being async itself; "
        "write it with async def, or wrap the async one in functools.partial"
    )


def with_field(item: Any, key: Any, value: Any) -> Any:
    """Return a copy, since the source may hand out the same item again next epoch."""
    if isinstance(item, tuple):
        values = list(item)
        values[key] = value
        return getattr(item, "_make", tuple)(values)
    if isinstance(item, Mapping) and not isinstance(item, dict):
        return {**item, key: value}
    if hasattr(item, "set_column"):  # An Arrow record batch, which cannot be changed.
        return item.set_column(item.schema.names.index(key), key, value)
    result = item.clone() if hasattr(item, "clone") else copy.copy(item)
    result[key] = value
    return result


def _drain(values: Iterable[Any]) -> Drained:
    drained = Drained()
    try:
        drained.values.extend(values)
    except Exception as error:
        drained.error = error
    return drained


async def _drain_async(values: Any) -> Drained:
    drained = Drained()
    try:
        async for value in values:
            drained.values.append(value)
    except Exception as error:
        drained.error = error
    return drained


def reseed_globals(seed: int) -> None:
    """Seed the global generators of a worker process, each with a stream of its own."""
    import numpy as np

    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
