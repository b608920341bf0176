"""`pin_memory` and `to_device`."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.run import Run
from spdl_nodes.io._gpu import Device, Gpu, Stream, as_device, find_gpu
from spdl_nodes.io._upload import Upload, move_tensor
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.transform import Map

T = TypeVar("T", covariant=True)


class _Transfer(Map[T]):
    _transparent = True
    _chunk_limit = 1  # Memory on the device is scarce: move one item at a time.

    def _fuses_into(self, later: Any) -> bool:
        return False

    def _is_current(self) -> bool:
        return self._target() == self._bound and super()._is_current()

    def _target(self) -> torch.device | None:
        raise NotImplementedError

    def _bind(self, run: Run) -> None:
        # "The current device" is the consumer's. A prefetch thread's would always be device 0.
        self._bound = self._target()
        self._function = self._moving_to(self._bound)
        super()._bind(run)

    def _moving_to(self, device: torch.device | None) -> Callable[[Any], Any]:
        raise NotImplementedError


class PinMemory(_Transfer[T]):
    _kind = "pin_memory"

    def __init__(self, node: Node[T]) -> None:
        super().__init__(node, _unchanged, {"name": "pin_memory"})

    def _label(self) -> str:
        return "pin_memory()"

    def _target(self) -> torch.device | None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is None or accelerator.type == "mps":  # Apple's memory is shared anyway.
            return None
        return _with_index(accelerator)

    def _moving_to(self, device: torch.device | None) -> Callable[[Any], Any]:
        if device is None:
            warnings.warn("pin_memory() does nothing: there is no accelerator", stacklevel=1)
            return _unchanged

        def pin(batch: Any) -> Any:
            with torch.accelerator.device_index(device.index):
                return _each_leaf(batch, "pin_memory", _pinned)

        return pin


class ToDevice(_Transfer[T]):
    """To a CUDA GPU, a worker copies the next item while the consumer works on this one."""

    _kind = "to_device"

    def __init__(self, node: Node[T], device: Device) -> None:
        self._device = as_device(device)
        workers = int(self._device.type == "cuda")
        super().__init__(node, _unchanged, {"name": "to_device", "workers": workers})

    def _label(self) -> str:
        return f"to_device({str(self._device)!r})"

    def _workers_read(self) -> bool:
        return self._device.type != "cuda"  # The dataset stays on the thread that it was on.

    def _target(self) -> torch.device:
        if self._device.type in ("cpu", "meta"):
            return self._device
        if self._device.type == "cuda":
            return find_gpu(self._device, self._label()).device
        if not torch.get_device_module(self._device).is_available():
            raise RuntimeError(
                f"{self._label()} needs a device that torch cannot find here. "
                "Run `spdl-nodes doctor`, or use to_device('cpu')."
            )
        return _with_index(self._device)

    def _is_current(self) -> bool:
        same_stream = self._gpu is None or self._gpu.current_stream() == self._loop_stream
        return same_stream and super()._is_current()

    def _moving_to(self, device: torch.device | None) -> Callable[[Any], Any]:
        assert device is not None
        self._gpu = find_gpu(device, self._label()) if device.type == "cuda" else None
        if self._gpu is not None:
            self._loop_stream = self._gpu.current_stream()
            return partial(_uploaded, self._gpu)

        def move(leaf: Any) -> Any:
            return move_tensor(leaf, device) if isinstance(leaf, torch.Tensor) else leaf.to(device)

        return lambda batch: _each_leaf(batch, "to", move)

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        chunks = super()._stream(epoch, cursor, indices)
        return chunks if self._gpu is None else _received(chunks, self._gpu, self._loop_stream)


def _uploaded(gpu: Gpu, batch: Any) -> tuple[Any, list[torch.Tensor]]:
    with Upload(gpu) as upload:
        return _each_leaf(batch, "to", upload.move), upload.tensors


def _received(chunks: Iterator[Chunk], gpu: Gpu, loop_stream: Stream) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk.holding([_for_streams(gpu, loop_stream, *item) for item in chunk.items])
        del chunk


def _for_streams(gpu: Gpu, loop_stream: Stream, batch: Any, tensors: list[torch.Tensor]) -> Any:
    """Make a batch safe on this thread's stream and the loop's, which a prefetch sets apart."""
    default = gpu.default_stream()
    for stream in {gpu.current_stream(), loop_stream} - {default}:
        # Workers upstream, and an object's own `to`, compute on the default stream.
        stream.wait_stream(default)
        for tensor in tensors:
            gpu.record(tensor, stream)
    return batch


def _pinned(leaf: Any) -> Any:
    return leaf if isinstance(leaf, torch.Tensor) and not leaf.is_cpu else leaf.pin_memory()


def _unchanged(batch: Any) -> Any:
    return batch


def _with_index(device: torch.device) -> torch.device:
    if device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def _each_leaf(value: Any, method: str, apply: Callable[[Any], Any]) -> Any:
    """Rebuild `value` with `apply` done to everything in it that has `method`."""
    if callable(getattr(value, method, None)):
        return apply(value)
    if isinstance(value, Mapping):
        changed = {key: _each_leaf(each, method, apply) for key, each in value.items()}
        if not isinstance(value, MutableMapping):
            return changed
        twin = copy.copy(value)
        for key, each in changed.items():  # A `Counter`'s `update` would add.
            twin[key] = each
        return twin
    if isinstance(value, list | tuple):
        members = [_each_leaf(each, method, apply) for each in value]
        return getattr(value, "_make", type(value))(members)
    if isinstance(value, SimpleNamespace):
        space = copy.copy(value)
        vars(space).update(_each_leaf(vars(value), method, apply))
        return space
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            moved = _each_leaf(getattr(value, field.name), method, apply)
            object.__setattr__(instance, field.name, moved)
        return instance
    return value
