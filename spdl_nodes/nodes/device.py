"""`pin_memory` and `to_device`."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

import torch

from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.transform import Map

T = TypeVar("T", covariant=True)


class _Transfer(Map[T]):
    _transparent = True
    _chunk_limit = 1  # Memory on the device is scarce: move nothing before it is asked for.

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
                return _each_leaf(batch, "pin_memory", lambda leaf: leaf.pin_memory())

        return pin


class ToDevice(_Transfer[T]):
    _kind = "to_device"

    def __init__(self, node: Node[T], device: torch.device | str | int) -> None:
        super().__init__(node, _unchanged, {"name": "to_device"})
        self._device = torch.device(device)

    def _label(self) -> str:
        return f"to_device({str(self._device)!r})"

    def _target(self) -> torch.device:
        if self._device.type in ("cpu", "meta"):
            return self._device
        if not torch.get_device_module(self._device).is_available():
            raise RuntimeError(
                f"{self._label()} needs a device that torch cannot find here. "
                "Run `spdl-nodes doctor`, or use to_device('cpu')."
            )
        return _with_index(self._device)

    def _moving_to(self, device: torch.device | None) -> Callable[[Any], Any]:
        def move(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf.to(device)
            # Only from pinned memory does torch keep the source alive until the copy is done.
            return leaf.to(device, non_blocking=leaf.is_cpu and leaf.is_pinned())

        return lambda batch: _each_leaf(batch, "to", move)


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
        twin.update(changed)
        return twin
    if isinstance(value, list | tuple):
        members = [_each_leaf(each, method, apply) for each in value]
        return getattr(value, "_make", type(value))(members)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in dataclasses.fields(value):
            moved = _each_leaf(getattr(value, field.name), method, apply)
            object.__setattr__(instance, field.name, moved)
        return instance
    return value
