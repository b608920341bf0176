"""A video stream as the decoding loop sees it: an index, and packets from any keyframe."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.media._demux import Packets
from spdl_nodes.media._demuxers import Reader, data_of, open_demuxer
from spdl_nodes.media._input import NamedDecoder
from spdl_nodes.media._nal import Data
from spdl_nodes.media._pyav_packets import DISCARD, KEY, NEW_EXTRADATA, display_matrix
from spdl_nodes.media._source import Source

if TYPE_CHECKING:
    from torchcodec.decoders import Packet


class Coded(NamedTuple):
    """A packet. Many are only looked at, so torchcodec's own is made when it is needed."""

    pts: Any
    is_key: bool
    data: Data
    demuxed: Packet | None = None

    @classmethod
    def of(cls, packet: Packet) -> Coded:
        return cls(packet.pts, bool(packet.flags & KEY), data_of(packet), packet)

    @property
    def new_extradata(self) -> bytes | None:
        return None if self.demuxed is None else self.demuxed.side_data.get(NEW_EXTRADATA)

    def packet(self) -> Packet:
        if self.demuxed is not None:
            return self.demuxed
        from torchcodec.decoders import Packet

        return Packet.from_bytes(self.data, pts=self.pts, flags=KEY * self.is_key)


@dataclass(frozen=True)
class Coding:
    """How a stream is decoded and shown."""

    #: The file, for messages.
    name: str
    #: torchcodec's `VideoCodecParameters`, without a rotation.
    codec: Any
    #: 1 to 8, as in EXIF.
    orientation: int
    decoding: NamedDecoder | None = None

    @classmethod
    def of(cls, name: str, codec: Any, decoding: NamedDecoder | None) -> Coding:
        if not (codec.width and codec.height):
            raise FormatError(f"{name} is damaged or cut off: it has no frame that gives its size")
        if (matrix := display_matrix(codec)) is None:
            return cls(name, codec, 1, decoding)
        return cls(name, replace(codec, coded_side_data=None), orientation_of(matrix), decoding)

    @property
    def size(self) -> tuple[int, int]:
        """The upright height and width."""
        height, width = self.codec.height, self.codec.width
        return (width, height) if self.orientation > 4 else (height, width)


def orientation_of(matrix: Sequence[int]) -> int:
    """Return the EXIF orientation that is nearest to a display matrix."""
    xx, yx, _, xy, yy, *_ = matrix
    if abs(yx) + abs(xy) > abs(xx) + abs(yy):
        return ((5, 8), (6, 7))[xy < 0][yx < 0]
    return ((1, 4), (2, 3))[xx < 0][yy < 0]


class Index(NamedTuple):
    """What the container says of a stream's frames, in the order that they are shown."""

    pts: NDArray[np.int64]
    #: The timestamps of the keyframes.
    keys: NDArray[np.int64]
    #: The last frame's, or 0.
    last_duration: int


class Track(ABC):
    coding: Coding
    #: Its size is only the container's claim, which the frames must bear out.
    is_unprobed = False
    #: Its first frame is known to be a keyframe, with nothing before it.
    starts_cleanly = False
    #: The timestamp of a frame that follows those that it holds.
    next_pts: int | None = None

    @abstractmethod
    def index(self) -> Index | None:
        """Return None if packets lack timestamps. Call it once, and before `packets`."""

    @abstractmethod
    def packets(self, key: int | None = None) -> Iterator[Coded]:
        """Return the packets from the keyframe with this timestamp on, or from the start."""


class HeldTrack(Track):
    """Packets in memory."""

    def __init__(self, held: Packets) -> None:
        self.coding = Coding.of(held.name, held.codec_parameters, held._decoding)
        self._packets, self.next_pts = held.packets, held._next_pts

    def index(self) -> Index | None:
        return _index_of(self._packets)

    def packets(self, key: int | None = None) -> Iterator[Coded]:
        return _from_key(self._packets, key)


class ScannedTrack(Track):
    """Any file that FFmpeg reads. Its index costs a pass over the packets."""

    def __init__(self, source: Source, stream: int | None) -> None:
        self._source, self._demuxer = source, open_demuxer(source, "video", stream)
        self._reader = Reader(source, self._demuxer)
        (codec,) = self._reader.codecs.values()
        self.coding = Coding.of(source.name, codec, source.decoding)

    def index(self) -> Index | None:
        time_base, stream = self.coding.codec.time_base, self._demuxer.streams[0]
        header = stream.metadata
        # torchcodec's scan starts at time 0, and reserves room for as many frames as are claimed.
        is_early = (header.begin_stream_seconds_from_header or 0) < 0
        claims_too_many = (header.num_frames_from_header or 0) > self._source.size
        if is_early or claims_too_many or self._source.demuxing is not None:
            return _index_of(self._reader.read())
        with self._source.reading():
            scanned = stream.scan()
        ticks = scanned.pts_seconds.numpy() * time_base.denominator / time_base.numerator
        if np.isnan(ticks).any():
            return None
        pts = np.rint(ticks).astype(np.int64)
        duration = round(Fraction(scanned.duration_seconds[-1:].sum().item()) / time_base)
        return Index(pts, pts[scanned.is_key_frame.numpy()], duration)

    def packets(self, key: int | None = None) -> Iterator[Coded]:
        start = None if key is None else key * self.coding.codec.time_base
        return _from_key(self._reader.read(start), key)


def _index_of(packets: Iterable[Packet]) -> Index | None:
    shown = [(p.pts, p.flags & KEY, p.duration) for p in packets if not p.flags & DISCARD]
    if any(pts is None for pts, _, _ in shown):
        return None
    pts, is_key, durations = np.array(sorted(shown), np.int64).reshape(-1, 3).T.copy()
    return Index(pts, pts[is_key != 0], int(durations[-1]) if shown else 0)


def _from_key(packets: Iterable[Packet], key: int | None) -> Iterator[Coded]:
    rest = iter(packets)
    for packet in rest:
        if packet.flags & KEY and key in (None, packet.pts):
            return map(Coded.of, chain([packet], rest))
    return iter(())
