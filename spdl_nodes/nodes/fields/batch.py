"""The steps of a field's list that act on the whole batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from spdl_nodes.engine.buffers import BufferPool
from spdl_nodes.engine.errors import describe
from spdl_nodes.engine.seeds import Hashes, hashes
from spdl_nodes.nodes.fields.checks import check_channels_first
from spdl_nodes.nodes.fields.operation import FieldOperation, Rows, SampleSpec

#: A field's name, then the number of each branch taken.
Path: TypeAlias = tuple[Any, ...]

_MARK = bytes.fromhex("9e3779b97f4a7c15")


class Memory:
    """Tensors for a run's batches. Those on the CPU reuse the memory of batches that are gone."""

    def __init__(self) -> None:
        self.pools: defaultdict[Any, BufferPool] = defaultdict(BufferPool)

    def empty(self, user: Any, channels_last: bool, spec: SampleSpec, count: int) -> torch.Tensor:
        shape = (count, *spec.shape)
        if permutes := channels_last and len(shape) == 4:
            shape = (count, *shape[2:], shape[1])
        size = math.prod(shape) * spec.dtype.itemsize
        if spec.device.type == "cpu" and size and user is not None:
            raw = self.pools[user].empty((size,), np.dtype(np.uint8))
            tensor = torch.from_numpy(raw).view(spec.dtype).view(shape)
        else:
            tensor = torch.empty(shape, dtype=spec.dtype, device=spec.device)
        return tensor.permute(0, 3, 1, 2) if permutes else tensor


@dataclass
class Finishing:
    """One batch on its way through the steps."""

    fields: dict[str, Any]
    seeds: Hashes
    ids: Sequence[int] | None
    memory: Memory
    #: For each field that an operation has replaced, the list that holds that operation.
    replaced_by: dict[str, Path] = field(default_factory=dict)


class Declared:
    """Holds an operation to its declaration."""

    def __init__(self, name: str, operation: FieldOperation) -> None:
        self.operation = operation
        self._where = f"in field {name!r}, {type(operation).__name__}"
        self._last: tuple[SampleSpec, SampleSpec | None] | None = None
        self._has_written = False

    def output(self, given: SampleSpec) -> SampleSpec | None:
        if (last := self._last) is not None and last[0] == given:
            return last[1]
        try:
            spec = self.operation.declare(given)
        except Exception as error:
            error.add_note(f"Raised {self._where}, which was given samples of {given}.")
            raise
        if not isinstance(spec, SampleSpec | None):
            raise TypeError(f"{self._where}.declare gave {describe(spec)}, not a SampleSpec")
        if spec and self.operation.per_sample and spec.device.type != "cpu":
            raise ValueError(f"{self._where} has per_sample = True, so it must stay on the CPU")
        self._last = given, spec
        return spec

    def __call__(self, batch: Any, rows: Callable[[bool], Rows]) -> torch.Tensor:
        """`rows` is told whether new memory should be channels-last."""
        if not isinstance(batch, torch.Tensor) or not batch.ndim:
            raise TypeError(
                f"{self._where} takes a batch that is one tensor, got {describe(batch)}; for "
                "samples that are not stacked, set per_sample = True or use a plain function"
            )
        spec = self.output(SampleSpec(batch.shape[1:], batch.dtype, batch.device))
        context = rows(batch.ndim == 4 and batch.permute(0, 2, 3, 1).is_contiguous())
        if len(context) != len(batch):
            raise ValueError(f"{self._where} got {len(batch)} rows for {len(context)} samples")
        out = context.empty(spec) if spec and self.operation.allocates else None
        is_untouched = _watch(out) if out is not None and not self._has_written else None
        result = self.operation.apply(batch, out, context)
        if result is None:
            result = batch if out is None else out
        if is_untouched is not None and result is out and is_untouched():
            raise ValueError(
                f"{self._where}.apply has not filled `out`; write to it, like out.copy_(...), "
                "return the result, or set allocates = False to work in place"
            )
        self._has_written = True
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"{self._where}.apply gave {describe(result)}, not a tensor or None")
        if spec and not _fits(result, spec, len(batch)):
            raise ValueError(
                f"{self._where} declared {len(batch)} samples of {spec}, but gave a batch of "
                f"{SampleSpec(result.shape, result.dtype, result.device)}; correct its declare()"
            )
        return result


def _watch(out: torch.Tensor) -> Callable[[], bool] | None:
    """Mark the start of `out`, which would pass for data if an operation forgot to fill it."""
    if not out.is_cpu or out.numel() * out.itemsize < len(_MARK):
        return None
    start = out.as_strided((out.numel(),), (1,)).view(torch.uint8).numpy()[: len(_MARK)]
    start[:] = list(_MARK)
    return lambda: start.tobytes() == _MARK


def _fits(batch: torch.Tensor, spec: SampleSpec, count: int) -> bool:
    device = spec.device
    same_index = device.index is None or batch.device.index in (None, device.index)
    is_there = batch.device.type == device.type and same_index
    return is_there and batch.dtype == spec.dtype and batch.shape == (count, *spec.shape)


@dataclass(eq=False)
class OperationStep:
    declared: Declared
    path: Path
    key: int

    def __call__(self, value: Any, batch: Finishing) -> Any:
        names = self.declared.operation.other_fields
        if missing := [name for name in names if name not in batch.fields]:
            raise KeyError(
                f"in field {self.path[0]!r}, {type(self.declared.operation).__name__} needs the "
                f"field {missing[0]!r}, but the batch has only {list(batch.fields)}"
            )
        others = {name: batch.fields[name] for name in names}
        result = self.declared(value, partial(self._rows, batch, others))
        for name in names:
            if others[name] is not batch.fields[name]:
                self._claim(name, batch)
                batch.fields[name] = others[name]
        return result

    def _rows(self, batch: Finishing, others: dict[str, Any], channels_last: bool) -> Rows:
        calls = iter(range(2**31))

        def allocate(spec: SampleSpec, count: int) -> torch.Tensor:
            return batch.memory.empty((self, next(calls)), channels_last, spec, count)

        return Rows(hashes(self.key, batch.seeds), batch.ids, allocate, others)

    def _claim(self, name: str, batch: Finishing) -> None:
        if batch.replaced_by.setdefault(name, self.path) != self.path:
            raise ValueError(
                f"the field {name!r} is replaced from two lists or views, each with its own draws, "
                f"so it would fit neither; keep {type(self.declared.operation).__name__} in one"
            )


@dataclass(eq=False)
class CallableStep:
    function: Callable[[Any], Any]

    def __call__(self, value: Any, batch: Finishing) -> Any:
        check_channels_first(self.function, value)
        return self.function(value)


@dataclass(eq=False)
class BranchStep:
    branches: list[list["Step"]]

    def __call__(self, value: Any, batch: Finishing) -> Any:
        # A branch may work in place, so only the last gets the original.
        values = [*(_copied(value) for _ in self.branches[1:]), value]
        pairs = zip(self.branches, values, strict=True)
        return [run_steps(steps, each, batch) for steps, each in pairs]


Step: TypeAlias = OperationStep | CallableStep | BranchStep


def run_steps(steps: Sequence[Step], value: Any, batch: Finishing) -> Any:
    for step in steps:
        value = step(value, batch)
    return value


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_copied, value))
    return value.clone() if isinstance(value, torch.Tensor) else value
