"""Messages between two processes. Large arrays go through shared memory that is reused."""

import os
import pickle
import socket
import struct
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from spdl_nodes.engine import pickling, shared_memory
from spdl_nodes.engine.shared_memory import Mapping

_HEADER = struct.Struct("<qqq")
_MESSAGE, _SEGMENT, _PRIVATE_SEGMENT = range(3)

_SHARED_FROM = 1 << 16  # Smaller arrays are quicker through the socket.
_MAX_SEGMENTS = 1024  # A process may have only so many mappings; past this, use the socket.
_SPARE_BYTES = 1 << 26


class Channel:
    """One end. The sender owns a segment, and the receiver says when it has let go of it."""

    def __init__(self, connection: socket.socket, in_child: bool) -> None:
        self._socket, self._in_child = connection, in_child
        self._own: dict[int, Mapping] = {}
        self._spare: list[int] = []
        self._dropped: list[int] = []
        self._next_id = 0
        #: The other end's segments, by id.
        self.mapped: dict[int, Mapping] = {}
        self._released: deque[int] = deque()  # Appended to wherever a batch happens to be freed.

    def close(self) -> None:
        self._socket.close()
        self._own.clear()
        self.mapped.clear()

    def send(self, value: Any) -> None:
        placed: list[tuple[int, int]] = []
        try:
            payload = pickling.dumps(value, partial(self._place, placed), for_parent=self._in_child)
        except BaseException:
            self._spare += [segment for segment, _ in placed]
            raise
        released = [self._released.popleft() for _ in range(len(self._released))]
        dropped, self._dropped = self._dropped, []
        book = pickle.dumps((placed, released, dropped))
        self._socket.sendall(_HEADER.pack(_MESSAGE, len(book), len(payload)) + book + payload)

    def send_private(self, descriptor: int, size: int) -> int:
        """Have the other end map `descriptor` copy-on-write, and return its id in `mapped`."""
        return self._offer(_PRIVATE_SEGMENT, descriptor, size)

    def receive(self) -> Any:
        """Return the next message. Raises `ConnectionError` if the other end has gone."""
        while True:
            header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, 1)
            kind, first, second = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
            if kind == _MESSAGE:
                break
            if not descriptors:
                raise ConnectionError("out of file descriptors; raise the limit with ulimit -n")
            try:
                self.mapped[first] = Mapping(descriptors[0], second, kind == _PRIVATE_SEGMENT)
            except OSError as error:
                raise ConnectionError(str(error)) from error
            finally:
                os.close(descriptors[0])
        body = memoryview(self._read(first + second))
        placed, released, dropped = pickle.loads(body[:first])
        self._spare += released
        if released:
            self._trim()
        for segment in dropped:
            del self.mapped[segment]
        buffers = [
            self.mapped[segment].array(size, partial(self._released.append, segment))
            for segment, size in placed
        ]
        if self._in_child:
            return pickling.loads_from_parent(body[first:], buffers)
        return pickle.loads(body[first:], buffers=buffers)

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the other process has gone")
            rest = rest[count:]
        return data

    def _place(self, placed: list[tuple[int, int]], buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        segment = self._segment_for(len(data)) if len(data) >= _SHARED_FROM else None
        if segment is None:
            return True
        placed.append((segment, len(data)))
        np.copyto(self._own[segment].array(len(data)), np.frombuffer(data, np.uint8))
        return False

    def _segment_for(self, size: int) -> int | None:
        for place in reversed(range(len(self._spare))):
            if size <= self._own[self._spare[place]].size <= 2 * size:
                return self._spare.pop(place)
        if len(self._own) >= _MAX_SEGMENTS:
            if not self._spare:
                return None
            self._drop_oldest()
        step = 1 << (size.bit_length() - 4)  # Sizes that vary a little then share segments.
        capacity = -(-size // step) * step
        try:
            descriptor = shared_memory.reserve(capacity)
        except OSError:
            return None
        try:
            mapping = Mapping(descriptor, capacity)
            segment = self._offer(_SEGMENT, descriptor, capacity)
        finally:
            os.close(descriptor)
        self._own[segment] = mapping
        return segment

    def _offer(self, kind: int, descriptor: int, size: int) -> int:
        self._next_id += 1
        socket.send_fds(self._socket, [_HEADER.pack(kind, self._next_id, size)], [descriptor])
        return self._next_id

    def _trim(self) -> None:
        sizes = [self._own[segment].size for segment in self._spare]
        excess = sum(sizes) - max(_SPARE_BYTES, 4 * max(sizes))
        for size in sizes:
            if excess <= 0:
                break
            self._drop_oldest()
            excess -= size

    def _drop_oldest(self) -> None:
        self._dropped.append(segment := self._spare.pop(0))
        del self._own[segment]
