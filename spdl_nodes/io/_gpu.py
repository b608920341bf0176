"""All that the package asks of CUDA. The tests put a stand-in for `Gpu` on machines without one.

One rule makes the rest simple: work goes on the calling thread's side stream, and the thread waits
for that stream before a result leaves. So results are valid on every stream and thread, and the
wait is never for the training step.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any, TypeAlias

import torch

Device: TypeAlias = torch.device | str | int
Stream: TypeAlias = Any


class _SideStreams(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, Stream] = {}


_side_streams = _SideStreams()


class Gpu:
    """One CUDA device. Without an index, it is the calling thread's current one."""

    def __init__(self, device: torch.device, needed_by: str) -> None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise RuntimeError(
                f"{needed_by} needs a device that torch cannot find here: it sees {count} CUDA "
                "GPUs. Run `spdl-nodes doctor`, or use the device 'cpu'."
            )
        self.index: int = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", self.index)

    def side_stream(self) -> Stream:
        streams = _side_streams.by_device
        if self.device not in streams:
            # Its short kernels go ahead of the step's, since a thread is waiting for them.
            streams[self.device] = torch.cuda.Stream(self.device, priority=-1)
        return streams[self.device]

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.device)

    def default_stream(self) -> Stream:
        return torch.cuda.default_stream(self.device)

    @contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        # Left to itself, a stream's block would end by making a context on a new thread's GPU 0.
        with torch.cuda.device(self.index), torch.cuda.stream(stream):
            yield

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self.device

    def empty(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self.device)

    def pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return `tensor` in page-locked memory, which torch's host allocator recycles."""
        if tensor.is_pinned():
            return tensor
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)

    def start_copy(self, pinned: torch.Tensor) -> torch.Tensor:
        return pinned.to(self.device, non_blocking=True)

    def record(self, tensor: torch.Tensor, stream: Stream) -> None:
        """Once `tensor` is freed, keep its memory until `stream` has done what it has queued."""
        tensor.record_stream(stream)

    def convert_nv12(self, job: Sequence[Any], stream: Stream) -> None:
        with torch.cuda.device(self.index):
            cuda_module().convert(*job, self.index, stream.cuda_stream)


def find_gpu(device: Device, needed_by: str) -> Gpu:
    """Return the GPU, or raise the one error for a machine that lacks it."""
    device = as_device(device)
    if device.type != "cuda":
        raise ValueError(f"{needed_by} takes the device 'cpu' or 'cuda', not {str(device)!r}")
    return Gpu(device, needed_by)


def as_device(device: Device) -> torch.device:
    """A number names a CUDA GPU on a machine without one too, where torch would fail on it."""
    if isinstance(device, int) and not torch.accelerator.is_available():
        return torch.device("cuda", device)
    return torch.device(device)


def cuda_module() -> Any:
    try:
        return import_module("spdl_nodes.io._native_cuda")
    except ModuleNotFoundError:
        raise RuntimeError(
            "spdl_nodes was built without its CUDA kernel, which converts video on the GPU. "
            "Put nvcc 12 or later on PATH and reinstall spdl_nodes, or use the device 'cpu'."
        ) from None


def hand_over(gpu: Gpu, tensors: Iterable[torch.Tensor]) -> None:
    """Tell the allocator which streams will read `tensors`, which another stream has made.

    Otherwise the side stream would get their memory back the moment they are freed, and overwrite
    it under the kernels that are still queued. Other threads' work is on the default stream.
    """
    readers = {gpu.current_stream(), gpu.default_stream()}
    for tensor in tensors:
        for stream in readers:
            gpu.record(tensor, stream)
