"""The pieces of shared memory that one end of a channel writes to, and reuses."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine import shared_memory
from spdl_nodes.engine.shared_memory import Mapping

_MAX_SEGMENTS = 1024  # A process may have only so many mappings; past this, use the socket.
_SPARE_BYTES = 1 << 26


class Segments:
    """A segment is spare, lent to an array in this process, or with the other end.

    Ids start at 1, and 0 stands for none.
    """

    def __init__(self, offer: Callable[[int, int, int], None]) -> None:
        """`offer(id, descriptor, size)` has the other end map a new segment."""
        self._offer = offer
        self._mappings: dict[int, Mapping] = {}
        self._spare: list[int] = []
        self._dropped: list[int] = []
        self._last_id = 0
        self._lent: dict[int, int] = {}  # By address.
        self._claimed: set[int] = set()  # Lent, and part of the message that is being pickled.
        self._returned: deque[int] = deque()  # Filled wherever a lent array is freed.

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def clear(self) -> None:
        self._mappings.clear()

    def lend(self, size: int) -> NDArray[np.uint8] | None:
        if not (segment := self._take(size)):
            return None
        mapping = self._mappings[segment]
        self._lent[mapping.address] = segment
        return mapping.array(size, partial(self._returned.append, segment))

    def copy(self, data: memoryview | bytes) -> int:
        """Return a segment that holds `data`, if one is to be had."""
        if segment := self._take(len(data)):
            np.copyto(self._mappings[segment].array(len(data)), np.frombuffer(data, np.uint8))
        return segment

    def claim(self, data: memoryview) -> int:
        """Return the lent segment that `data` begins, if any. `still_lent` must follow."""
        segment = self._lent.get(np.frombuffer(data, np.uint8).ctypes.data, 0) if self._lent else 0
        if not segment or segment in self._claimed:
            return 0
        self._claimed.add(segment)
        return segment

    def still_lent(self, segment: int, size: int) -> NDArray[np.uint8] | None:
        """Return a claimed segment's bytes if it cannot go, because its array lives on."""
        self._collect()
        self._claimed.discard(segment)
        mapping = self._mappings[segment]
        return mapping.array(size) if mapping.address in self._lent else None

    def take_back(self, segments: list[int]) -> None:
        """Undo `copy` and `claim`, for a message that is not sent after all."""
        self._spare += [each for each in segments if self.still_lent(each, 1) is None]

    def release(self, released: list[tuple[int, bool]]) -> None:
        """Note that the other end has let go of segments, and whether each may be reused."""
        for segment, reusable in released:
            if reusable:
                self._spare.append(segment)
            else:
                self._drop(segment)
        sizes = [self._mappings[segment].size for segment in self._spare]
        excess = sum(sizes) - max(_SPARE_BYTES, 4 * max(sizes, default=0))
        for size in sizes:
            if excess <= 0:
                break
            self._drop(self._spare.pop(0))
            excess -= size

    def take_dropped(self) -> list[int]:
        dropped, self._dropped = self._dropped, []
        return dropped

    def _collect(self) -> None:
        while self._returned:
            segment = self._returned.popleft()
            del self._lent[self._mappings[segment].address]
            if segment not in self._claimed:
                self._spare.append(segment)

    def _take(self, size: int) -> int:
        self._collect()
        step = 1 << max(size.bit_length() - 4, 12)  # Sizes that vary a little share segments.
        capacity = -(-size // step) * step
        for place in reversed(range(len(self._spare))):
            if size <= self._mappings[self._spare[place]].size <= max(2 * size, capacity):
                return self._spare.pop(place)
        if len(self._mappings) >= _MAX_SEGMENTS:
            if not self._spare:
                return 0
            self._drop(self._spare.pop(0))
        try:
            descriptor = shared_memory.reserve(capacity)
        except OSError:
            return 0
        try:
            mapping = Mapping(descriptor, capacity)
            self._offer(segment := self.new_id(), descriptor, capacity)
        except OSError:  # Such as too many descriptors on their way.
            return 0
        finally:
            os.close(descriptor)
        self._mappings[segment] = mapping
        return segment

    def _drop(self, segment: int) -> None:
        self._dropped.append(segment)
        del self._mappings[segment]
