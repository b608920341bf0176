"""A GPU made of host memory, as unforgiving as CUDA's rules allow.

A stream does its work only when somebody waits for it, and freed memory is reused at the first
moment that torch's allocator might reuse it. So a missing wait or record gives wrong data.
"""

import threading
import weakref
from collections import deque
from contextlib import contextmanager

import numpy as np
import torch

from spdl_nodes.io import _native_nv12

GARBAGE = 0xA5


class Stream:
    def __init__(self, gpu):
        self._lock, self._queue, self.done = gpu.lock, deque(), 0
        self.cuda_stream = len(gpu.streams)
        gpu.streams.append(self)

    @property
    def queued(self):
        return self.done + len(self._queue)

    def enqueue(self, work):
        with self._lock:
            self._queue.append(work)

    def run_until(self, count):
        with self._lock:
            while self.done < count:
                self._queue[0]()
                self._queue.popleft()
                self.done += 1

    def synchronize(self):
        with self._lock:
            self.run_until(self.queued)

    def wait_stream(self, other):
        with self._lock:
            self.enqueue(lambda count=other.queued: other.run_until(count))


class Block:
    """Of the GPU's memory, or of pinned memory if it has no stream."""

    def __init__(self, size, stream):
        self.bytes, self.stream = np.full(size, GARBAGE, np.uint8), stream
        self.readers, self.free_after = set(), None

    def release(self):
        self.free_after = {reader: reader.queued for reader in self.readers}
        if self.stream is None:
            self.bytes[:] = GARBAGE

    def serves(self, size, stream):
        marks = self.free_after
        is_free = marks is not None and all(each.done >= mark for each, mark in marks.items())
        return is_free and self.stream is stream and len(self.bytes) == size


class FakeGpu:
    index, device = 0, torch.device("cuda", 0)

    def __init__(self):
        self.lock, self.streams, self.blocks = threading.RLock(), [], {}
        self._default, self._thread = Stream(self), threading.local()

    # What the package uses.

    def side_stream(self):
        return vars(self._thread).get("side") or vars(self._thread).setdefault("side", Stream(self))

    def current_stream(self):
        return getattr(self._thread, "current", self._default)

    def default_stream(self):
        return self._default

    @contextmanager
    def on(self, stream):
        before, self._thread.current = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.current = before

    def holds(self, tensor):
        return getattr(self._block(tensor), "stream", None) is not None

    def empty(self, shape):
        return self.empty_like(torch.empty(shape, dtype=torch.uint8), self.current_stream())

    def pinned(self, tensor):
        return self.empty_like(tensor, None).copy_(tensor)

    def start_copy(self, pinned):
        assert self._block(pinned).stream is None, "a copy from pageable memory would block"
        out = self.empty_like(pinned, self.current_stream())
        source, target = self.raw(pinned), self.raw(out)
        self.current_stream().enqueue(lambda: target.copy_(source))
        return out

    def record(self, tensor, stream):
        self._block(tensor).readers.add(stream)

    def convert_nv12(self, job, stream):
        stream.enqueue(lambda: _native_nv12.convert(*job, 0, 0))

    # What the tests use.

    def new_stream(self):
        return Stream(self)

    def slow_clone(self, tensor):
        """Queue a copy on the current stream, which reads `tensor` long after the call."""
        out = self.empty_like(tensor, self.current_stream())
        source, target = self.raw(tensor), self.raw(out)
        self.current_stream().enqueue(lambda: target.copy_(source))
        return out

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()

    def empty_like(self, tensor, stream):
        layout, size = torch.empty_like(tensor), max(tensor.numel(), 1) * tensor.itemsize
        with self.lock:
            spare = (block for block in self.blocks.values() if block.serves(size, stream))
            block = next(spare, None) or Block(size, stream)
            block.readers, block.free_after = set(), None
            self.blocks[block.bytes.ctypes.data] = block
        weakref.finalize(lease := np.frombuffer(block.bytes.data, np.uint8), block.release)
        return torch.from_numpy(lease).view(tensor.dtype).as_strided(layout.shape, layout.stride())

    def raw(self, tensor):
        """Like a kernel's pointer, the result does not keep the memory from being reused."""
        flat = torch.from_numpy(self._block(tensor).bytes).view(tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _block(self, tensor):
        return self.blocks.get(tensor.untyped_storage().data_ptr())
