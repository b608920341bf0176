"""The steps of a field's list that the workers run, each on a run of samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.engine.seeds import Hashes, hashes
from spdl_nodes.engine.work import reseed_globals
from spdl_nodes.nodes.fields.batch import Declared, Memory, Path, Step
from spdl_nodes.nodes.fields.operation import Rows
from spdl_nodes.nodes.fields.protocol import Decoder, SampleFunction, SampleOperation
from spdl_nodes.nodes.fields.stacking import decode_sample, from_pil

#: One value for each sample of the run. Those of samples that have failed mean nothing.
Column: TypeAlias = list[Any]


class InBatch:
    """Stands for a value that has been written to the batch's memory."""


@dataclass
class SampleRun:
    """What the fields of a run of samples share. A sample that fails in one is left out of all."""

    count: int
    memory: dict[Path, NDArray[Any]]
    #: Where a worker process tells its parent which sample it is on.
    progress: Any
    reseeds: bool
    ids: Sequence[int] | None
    errors: dict[int, Exception] = field(default_factory=dict)
    #: What each decoder that another field follows was given.
    followed: dict["Native", tuple[Column, Hashes]] = field(default_factory=dict)

    def rows(self) -> Iterable[int]:
        """Return the samples that have not failed."""
        return self._tracked() if self.errors or self.progress is not None else range(self.count)

    def _tracked(self) -> Iterator[int]:
        for row in range(self.count):
            if row not in self.errors:
                if self.progress is not None:
                    self.progress[0] = row
                yield row

    def spans(self) -> Iterator[slice]:
        """Yield the longest stretches of samples that can go into one native call."""
        if self.progress is not None:
            yield from (slice(row, row + 1) for row in self.rows())
            return
        start = 0
        for stop in [*sorted(self.errors), self.count]:
            if start < stop:
                yield slice(start, stop)
            start = stop + 1

    def each(self, function: Any, *columns: Any) -> Column:
        results: Column = [None] * self.count
        arguments = list(zip(*columns, strict=True))
        for row in self.rows():
            try:
                results[row] = function(*arguments[row])
            except Exception as error:
                self.errors[row] = error
        return results


@dataclass(eq=False)
class Native:
    """Operations that have fused into one decoder."""

    decoder: Decoder
    #: None if it draws from its list's own seeds.
    key: int | None = None
    leader: "Native | None" = None
    is_followed: bool = False
    #: Its first operation, if that comes straight after the user's code.
    first: SampleOperation | None = None

    def run(self, values: Column, seeds: Hashes, run: SampleRun, last_of: Path | None) -> Column:
        """Return tensors for the next stage, or arrays if it is the last of a list."""
        decoder = self.decoder
        if self.first is not None and not self.first._takes_floats:
            run.each(self._refuse_floats, values)
        if self.leader is not None:
            theirs, seeds = run.followed[self.leader]
            values = list(zip(values, theirs, strict=True))
        elif self.key is not None:
            seeds = hashes(self.key, seeds)
        if self.is_followed:
            run.followed[self] = values, seeds
        if decoder.shape is None:
            arrays = run.each(decoder.decode, values, seeds.tolist())
            return arrays if last_of else run.each(lambda a: decoder.as_tensor(a[None])[0], arrays)
        memory = run.memory.get(last_of) if last_of else None
        out = np.empty((run.count, *decoder.shape), decoder.dtype) if memory is None else memory
        for span in run.spans():
            for offset, error in decoder.decode_into(values[span], seeds[span], out[span]).items():
                run.errors[span.start + offset] = error
        if memory is not None:
            return [InBatch] * run.count
        return list(out if last_of else decoder.as_tensor(out))

    def _refuse_floats(self, value: Any) -> None:
        if "float" in str(getattr(value, "dtype", "")):
            name = type(self.first).__name__
            raise TypeError(
                f"V.{name} takes uint8 pixels, but the step before it gave {value.dtype}; move "
                f"V.{name} before that step, or drop the conversion: V.Normalize and V.ToDtype "
                "make floats themselves"
            )


@dataclass(eq=False)
class DefaultDecode:
    """The implicit decoder of a list that has no native operation."""

    name: str

    def run(self, values: Column, seeds: Hashes, run: SampleRun, last_of: Path | None) -> Column:
        return run.each(partial(decode_sample, self.name), values)


@dataclass(eq=False)
class Call:
    """The user's own code, on one sample at a time."""

    step: SampleFunction | Declared
    key: int
    #: The values are the source's own, or other branches' too, and it might change them in place.
    copies: bool = False
    #: The name of a field that follows this one's geometry.
    follower: str | None = None

    def run(self, values: Column, seeds: Hashes, run: SampleRun, last_of: Path | None) -> Column:
        ids: Sequence[int | None] = run.ids or [None] * run.count
        return run.each(partial(self._call, run.reseeds), values, hashes(self.key, seeds), ids)

    def _call(self, reseeds: bool, value: Any, seed: np.uint64, id: int | None) -> Any:
        if self.copies and isinstance(value, torch.Tensor | np.ndarray):
            value = value.clone() if isinstance(value, torch.Tensor) else value.copy()
        if reseeds:
            reseed_globals(int(seed) ^ 1)
        with torch.no_grad():
            if isinstance(self.step, Declared):
                result = self.step(_batch_of_one(value), partial(_one_row, seed, id))[0]
            else:
                result = from_pil(self.step._call(value, int(seed)))
        if self.follower is not None and _size(result) != _size(value):
            raise ValueError(
                f"field {self.follower!r} follows only native operations, but another step has "
                f"changed the image's size from {_size(value)} to {_size(result)}"
            )
        return result


def _batch_of_one(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | int | float):
        value = torch.from_numpy(np.array(value))
    return value[None] if isinstance(value, torch.Tensor) else value


def _one_row(seed: np.uint64, id: int | None, channels_last: bool) -> Rows:
    allocate = partial(Memory().empty, None, channels_last)
    return Rows(np.array([seed]), None if id is None else [id], allocate, {})


def _size(image: Any) -> tuple[int, ...]:
    shape = tuple(getattr(image, "shape", ()))
    return shape[:2] if isinstance(image, np.ndarray) else shape[-2:]


Stage: TypeAlias = Native | DefaultDecode | Call


@dataclass(eq=False)
class FieldRoute:
    """A field's list, or a branch of one: stages, then either branches or steps on the batch."""

    path: Path
    #: Turns the seeds of the list that it branches from, or the samples', into its own.
    key: int
    stages: list[Stage] = field(default_factory=list)
    branches: list["FieldRoute"] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    stacks: bool = True
    #: The name of a field that follows this one's geometry, so that `steps` must keep the size.
    follower: str | None = None

    @property
    def decoder(self) -> Decoder | None:
        """The decoder whose arrays make up its batch, if they do."""
        last = self.stages[-1] if self.stages and not self.branches else None
        return last.decoder if isinstance(last, Native) else None

    def walk(self) -> Iterator["FieldRoute"]:
        yield self
        for branch in self.branches:
            yield from branch.walk()

    def run(self, values: Column, seeds: Hashes, run: SampleRun) -> Column:
        seeds = hashes(self.key, seeds)
        for stage in self.stages:
            is_last = stage is self.stages[-1] and not self.branches
            values = stage.run(values, seeds, run, self.path if is_last else None)
        if not self.branches:
            return values
        return list(zip(*(each.run(values, seeds, run) for each in self.branches), strict=True))
