"""Copying to a GPU through pinned memory, beside whatever else the GPU is doing."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from spdl_nodes.io._gpu import Gpu, find_gpu, hand_over


class Upload:
    """The copies of one batch. Their results are valid once its `with` block has ended."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._stream = gpu, gpu.side_stream()
        self._sources: list[torch.Tensor] = []
        #: Every dense tensor on the GPU that it has given out, also those that were there already.
        self.tensors: list[torch.Tensor] = []

    def __enter__(self) -> "Upload":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wait()

    def wait(self) -> None:
        # torch keeps only its own pinned memory alive for a copy, not memory that a user pinned.
        if self._sources:
            self._stream.synchronize()
            self._sources.clear()

    def move(self, value: Any) -> Any:
        """Move a tensor, or an object that has a `to` method."""
        if isinstance(value, torch.Tensor):
            return self._move_tensor(value)
        with suppress(TypeError, copy.Error):
            value = copy.copy(value)  # Many change themselves, and the source may keep them.
        with _Redirect(self):
            moved = value.to(self._gpu.device)
        return value if moved is None else moved

    def is_target(self, device: Any) -> bool:
        return isinstance(device, torch.device) and device == self._gpu.device

    def note(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and _is_dense(value) and self._gpu.holds(value):
            self.tensors.append(value)

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        gpu = self._gpu
        is_plain = type(tensor) is torch.Tensor and not tensor.requires_grad and _is_dense(tensor)
        if gpu.holds(tensor):
            moved = tensor
        elif is_plain and tensor.is_cpu:
            with gpu.on(self._stream):
                self._sources.append(gpu.pinned(tensor))
                moved = gpu.start_copy(self._sources[-1])
            hand_over(gpu, [moved])
        else:
            moved = tensor.to(gpu.device)
        self.note(moved)
        return moved


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


class _Redirect(TorchFunctionMode):
    """Takes over each `tensor.to(device)` inside an object's own `to`."""

    def __init__(self, upload: Upload) -> None:
        super().__init__()
        self._upload = upload

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        given = [*args[1:], *(value for name, value in kwargs.items() if name != "non_blocking")]
        if func is torch.Tensor.to and len(given) == 1 and self._upload.is_target(given[0]):
            moved = self._upload.move(args[0])
            self._upload.wait()  # The method may go on to compute with it.
            return moved
        result = func(*args, **kwargs)
        self._upload.note(result)
        return result


def move_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, which for a CUDA GPU does not queue behind the training step."""
    if device.type != "cuda":
        # Only from pinned memory does torch keep the source alive until the copy is done.
        return tensor.to(device, non_blocking=tensor.is_cpu and tensor.is_pinned())
    with Upload(find_gpu(device, f"a move to {str(device)!r}")) as upload:
        moved: torch.Tensor = upload.move(tensor)
    return moved
