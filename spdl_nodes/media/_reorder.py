"""Timestamps for video with B-frames from AVI, which stores only the order of decoding."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

#: A packet that has given no frame by so many packets later gives none.
_PATIENCE = 48
#: A stream's start may understate how far its frames move.
_LEAST_DELAY = 2


class Reorder:
    """Decodes packets to learn their order. The `n`th frame is shown at the `n`th packet's time."""

    def __init__(self, av: Any, decoder: Any, delay: int) -> None:
        decoder.options = {"skip_loop_filter": "all", "skip_idct": "all"}
        self._av, self._decoder = av, decoder
        self._delay = max(delay, _LEAST_DELAY)
        self._count = 0
        self._held: deque[Any] = deque()
        self._earlier_times: deque[int] = deque()
        #: By a packet's number, the packet and its time, until that time is given out.
        self._times: dict[int, tuple[Any, int]] = {}
        self._shown: deque[Any] = deque()
        self._with_frames: set[int] = set()

    def push(self, packet: Any) -> Iterator[Any]:
        """Yield the packets that now have their times, in the order that they came. None ends."""
        if packet is not None:
            self._hold(packet)
        with suppress(self._av.FFmpegError):
            for frame in self._decoder.decode(packet):
                if frame.pts in self._times and frame.pts not in self._with_frames:
                    self._with_frames.add(frame.pts)
                    self._shown.append(self._times[frame.pts][0])
        if packet is not None:
            packet.pts = None
        while len(self._times) > (0 if packet is None else _PATIENCE):
            own, time = self._times.pop(number := next(iter(self._times)))
            (self._shown.popleft() if number in self._with_frames else own).pts = time
            self._with_frames.discard(number)
        while self._held and self._held[0].pts is not None:
            yield self._held.popleft()

    def _hold(self, packet: Any) -> None:
        """Decoding moves `delay` packets earlier, so that no frame is shown before it."""
        time = packet.dts
        if not self._count:
            step = packet.duration or 1
            self._earlier_times.extend(range(time - self._delay * step, time, step))
        self._earlier_times.append(time)
        packet.pts, packet.dts = self._count, self._earlier_times.popleft()
        self._times[self._count] = packet, time
        self._held.append(packet)
        self._count += 1
