"""Chooses the packets that a decoder needs for some frames, and leaves out the rest."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain

from spdl_nodes.media._nal import Bitstream, Role
from spdl_nodes.media._tracks import Coded, Track

_REORDERING_CODECS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "vc1", "wmv3")


class Untrue(Exception):
    """The container's index does not say which frames the decoder gives."""

    def __init__(self, lost: int | None = None) -> None:
        #: The timestamp of a frame that did not come out.
        self.lost = lost


class Runs:
    """Runs of packets, each from a keyframe to the last wanted frame after it.

    Each must be used up before the next is asked for.
    """

    def __init__(
        self, track: Track, keys: list[int], wanted: Iterable[int], keys_back: int = 0
    ) -> None:
        """With `keys_back`, each run starts that many keyframes early."""
        self._track, self._keys, self._keys_back = track, keys, keys_back
        self._codec = track.coding.codec
        self._bitstream = Bitstream(self._codec.codec, self._codec.extradata)
        self._unread = set(wanted)
        #: It ends with the earliest that is unread.
        self._queue = sorted(self._unread, reverse=True)

    def __iter__(self) -> Iterator[Iterator[Coded]]:
        while self._unread:
            yield self._needed(self._start())

    def _key_of_next(self) -> int | None:
        place = bisect_right(self._keys, self._queue[-1]) - 1 - self._keys_back
        return self._keys[place] if place >= 0 else None

    def _start(self) -> Iterator[Coded]:
        if (key := self._key_of_next()) is not None:
            packets = self._track.packets(key)
            first = next(packets, None)
            if first is not None and self._is_start(first):
                return chain([first], packets)
            self._keys = []
        return self._track.packets()

    def _is_start(self, packet: Coded) -> bool:
        return not self._is_spare(packet) and self._bitstream.role(packet.data) is Role.START

    def _is_spare(self, packet: Coded) -> bool:
        if extradata := packet.new_extradata:
            self._bitstream.configure(extradata)
        is_spare = self._bitstream.is_spare(packet.data)
        if packet.pts is None or self._bitstream.has_fields:
            raise Untrue
        return is_spare and not extradata

    def _needed(self, packets: Iterator[Coded]) -> Iterator[Coded]:
        unread = self._unread
        latest = latest_key = -math.inf
        # Some muxers stamp reordered frames in the order of decoding. Until the timestamps show
        # that they are not like that, the decoder's own order must get the chance to tell.
        stamps_are_true = self._codec.codec not in _REORDERING_CODECS
        for packet in packets:
            pts, is_spare = packet.pts, self._is_spare(packet)
            stamps_are_true = stamps_are_true or pts < latest
            latest = pts
            if pts in unread or not is_spare or not stamps_are_true:
                yield packet
            if packet.is_key:
                latest_key = pts
            if pts in unread:
                unread.remove(pts)
                while self._queue and self._queue[-1] not in unread:
                    self._queue.pop()
                key = self._key_of_next() if unread else math.inf
                if key is not None and key > latest_key:
                    break
        else:
            raise Untrue
        after = None if stamps_are_true else next(packets, None)
        if after is not None and not after.is_key:
            self._is_spare(after)
            if after.pts > latest:
                yield after
