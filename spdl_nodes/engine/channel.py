"""Messages between two processes. Large arrays go through shared memory that is reused."""

import math
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine import pickling
from spdl_nodes.engine.segments import Segments
from spdl_nodes.engine.shared_memory import Mapping

Dumps = Callable[[Any, pickling.OnBuffer | None], bytes]
#: Where an array's bytes are: in a segment, as its id and their count, or right here.
Place = tuple[int, int] | bytearray

_HEADER = struct.Struct("<qqq")
_MESSAGE, _SEGMENT, _PRIVATE_SEGMENT = range(3)
_SHARED_FROM = 1 << 16  # Smaller arrays are quicker through the socket.

#: What `receive_part` returns if the message itself has yet to come.
MORE = object()

_forks = 0


class Channel:
    """One end. The sender owns a segment, and the receiver says when it has let go of it."""

    def __init__(
        self,
        connection: socket.socket,
        dumps: Dumps = pickling.dumps,
        loads: Callable[..., Any] = pickle.loads,
        backlog: int = 1,
    ) -> None:
        """`backlog` messages can wait for the other end before sending one blocks."""
        self._socket, self._dumps, self._loads = connection, dumps, loads
        room = connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF)
        self._longest_payload = room // (2 * backlog)
        self._own = Segments(partial(_offer, connection, _SEGMENT))
        #: The other end's segments, by id.
        self.mapped: dict[int, Mapping] = {}
        self._released: deque[tuple[int, bool]] = deque()  # Filled wherever a batch is freed.
        self._unsent = bytearray()

    def close(self) -> None:
        self._socket.close()
        self._own.clear()
        self.mapped.clear()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return an uninitialised array that `hand_over` need not copy."""
        size = math.prod(shape) * dtype.itemsize
        memory = self._own.lend(size) if size >= _SHARED_FROM else None
        return np.empty(shape, dtype) if memory is None else memory.view(dtype).reshape(shape)

    def send(self, value: Any) -> None:
        self.hand_over([value])

    def hand_over(self, box: list[Any]) -> None:
        """Take a value out of `box` and send it. What is still referred to here is copied."""
        places: list[Place] = []
        try:
            payload = self._dumps(box.pop(), partial(self._place, places))
        except BaseException:
            self._own.take_back([place[0] for place in places if isinstance(place, tuple)])
            raise
        places = [self._given_up(place) for place in places]
        if len(payload) > self._longest_payload and (segment := self._own.copy(payload)):
            places.append((segment, len(payload)))
            payload = b""
        self._socket.sendall(self._frame(places, payload))

    def post(self, value: Any) -> None:
        """Queue a message for `flush`. It uses no shared memory, and never blocks."""
        self._unsent += self._frame([], self._dumps(value, None))

    def flush(self) -> bool:
        """Send as much as the socket takes now, and return whether that was all."""
        with suppress(BlockingIOError):
            if self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_DONTWAIT)]
        return not self._unsent

    def send_private(self, descriptor: int, size: int) -> int:
        """Have the other end map `descriptor` copy-on-write, and return its id in `mapped`."""
        _offer(self._socket, _PRIVATE_SEGMENT, segment := self._own.new_id(), descriptor, size)
        return segment

    def receive(self) -> Any:
        """Return the next message. Raises `ConnectionError` if the other end has gone."""
        while (value := self.receive_part()) is MORE:
            pass
        return value

    def receive_part(self) -> Any:
        """Like `receive`, but return `MORE` rather than wait after a segment has arrived."""
        header, descriptors, _, _ = socket.recv_fds(self._socket, _HEADER.size, 1)
        kind, first, second = _HEADER.unpack(header + self._read(_HEADER.size - len(header)))
        if kind != _MESSAGE:
            self._map(first, descriptors, second, private=kind == _PRIVATE_SEGMENT)
            return MORE
        body = memoryview(self._read(first + second))
        places, released, dropped = pickle.loads(body[:first])
        if released:
            self._own.release(released)
        for segment in dropped:
            del self.mapped[segment]
        buffers = [self._buffer_at(place) for place in places]
        payload = body[first:] if second else buffers.pop()
        return self._loads(payload, buffers=buffers)

    def _frame(self, places: list[Place], payload: bytes) -> bytes:
        released = [self._released.popleft() for _ in range(len(self._released))]
        book = pickle.dumps((places, released, self._own.take_dropped()))
        return _HEADER.pack(_MESSAGE, len(book), len(payload)) + book + payload

    def _map(self, segment: int, descriptors: list[int], size: int, private: bool) -> None:
        if not descriptors:
            raise ConnectionError("out of file descriptors; raise the limit with ulimit -n")
        try:
            self.mapped[segment] = Mapping(descriptors[0], size, private)
        except OSError as error:
            raise ConnectionError(str(error)) from error
        finally:
            os.close(descriptors[0])

    def _buffer_at(self, place: Place) -> Any:
        if not isinstance(place, tuple):
            return place
        segment, size = place
        return self.mapped[segment].array(size, partial(_release, self._released, segment, _forks))

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if not count:
                raise ConnectionError("the other process has gone")
            rest = rest[count:]
        return data

    def _place(self, places: list[Place], buffer: pickle.PickleBuffer) -> bool:
        data = buffer.raw()
        if len(data) < _SHARED_FROM:
            return True
        if segment := self._own.claim(data) or self._own.copy(data):
            places.append((segment, len(data)))
        return not segment

    def _given_up(self, place: Place) -> Place:
        """Return `place`, or that of a copy if an array in this process can still write to it."""
        if not isinstance(place, tuple) or (memory := self._own.still_lent(*place)) is None:
            return place
        segment = self._own.copy(memory.data)
        return (segment, place[1]) if segment else bytearray(memory.data)


def _offer(connection: socket.socket, kind: int, segment: int, descriptor: int, size: int) -> None:
    socket.send_fds(connection, [_HEADER.pack(kind, segment, size)], [descriptor])


def _release(released: deque[tuple[int, bool]], segment: int, forks: int) -> None:
    # A process that was forked meanwhile may still use the batch, so it must not be written over.
    released.append((segment, forks == _forks))


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork)
