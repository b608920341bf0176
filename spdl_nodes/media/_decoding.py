"""Decodes chosen frames, and as few others as it can."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.io import FormatError
from spdl_nodes.media._canvas import Canvas, cpu_decoder
from spdl_nodes.media._nal import HIDING_CODECS, Bitstream, may_show_nothing
from spdl_nodes.media._pyav_packets import DISCARD
from spdl_nodes.media._runs import Runs, Untrue
from spdl_nodes.media._source import naming
from spdl_nodes.media._times import Timeline
from spdl_nodes.media._tracks import Coded, Coding, Index, Track

#: Each packet of these is a frame, so one that gives none is damaged.
_STRICT_CODECS = ("h264", "hevc", "av1", "mjpeg")
#: Packets.
LOOKED_AHEAD = 64

Choose: TypeAlias = Callable[[Timeline], NDArray[np.int64]]
#: It takes a coding, and what tells whether a GPU may decode.
OpenCanvas: TypeAlias = Callable[[Coding, Callable[[], bool]], Canvas]


class Chosen(NamedTuple):
    frames: Any
    timeline: Timeline
    positions: NDArray[np.int64]


def decode_chosen(tracks: Iterable[Track], choose: Choose, open_canvas: OpenCanvas) -> Chosen:
    """Decode what `choose` picks, from the first of the tracks whose index proves true.

    Failing that, the frames of the last are counted as they are decoded.
    """
    lost = None
    for track in tracks:
        try:
            return _by_index(track, choose, open_canvas)
        except Untrue as untrue:
            lost = untrue.lost
        except FormatError:
            if not track.is_unprobed:
                raise
    return _by_counting(track, choose, open_canvas, lost)


def _by_index(track: Track, choose: Choose, open_canvas: OpenCanvas) -> Chosen:
    index = _checked_index(track)
    timeline = _timeline(track, index.pts, index.last_duration)
    positions = choose(timeline)
    slots = _slots(timeline.pts[positions])
    codec, keys = track.coding.codec, index.keys.tolist()
    with closing(open_canvas(track.coding, lambda: suits_gpu(codec, track.packets()))) as canvas:
        canvas.begin(len(positions))
        if track.is_unprobed and canvas.put_runs(Runs(track, keys, slots), slots):
            return Chosen(canvas.finish(), timeline, positions)
        for frame in _decoded(track, keys, set(slots), canvas.decoder):
            if track.is_unprobed and (frame.height, frame.width) != (codec.height, codec.width):
                raise Untrue
            canvas.put(frame, slots.pop(frame.pts))
        return Chosen(canvas.finish(), timeline, positions)


def _by_counting(track: Track, choose: Choose, open_canvas: OpenCanvas, lost: int | None) -> Chosen:
    coding = track.coding
    stamps, duration = [], 0
    for shown in in_order(coding, track.packets(), cpu_decoder(coding)):
        stamps.append(shown.pts)
        duration = shown.duration
    if not stamps:
        raise FormatError(f"{coding.name} is damaged or cut off: its video has no whole frame")
    if lost is not None and lost not in stamps and coding.codec.codec in _STRICT_CODECS:
        seconds = float(lost * coding.codec.time_base)
        raise FormatError(f"{coding.name} is damaged: its frame at {seconds:g} s does not decode")
    timeline = _timeline(track, np.array(stamps, np.int64), duration)
    positions = choose(timeline)
    slots = _slots(timeline.pts[positions])
    with closing(open_canvas(coding, lambda: False)) as canvas:
        canvas.begin(len(positions))
        for shown in in_order(coding, track.packets(), canvas.decoder):
            if shown.pts in slots:
                canvas.put(shown.frame, slots.pop(shown.pts))
            if not slots:
                return Chosen(canvas.finish(), timeline, positions)
    raise FormatError(f"{coding.name} changed while it was being read")


def suits_gpu(codec: Any, packets: Iterable[Coded]) -> bool:
    """NVDEC hands timestamps out sorted, so it would hide that they are false."""
    stamps = [packet.pts for packet in islice(packets, LOOKED_AHEAD)]
    if None in stamps or Bitstream(codec.codec, codec.extradata).has_fields:
        return False
    return not codec.video_delay or stamps != sorted(stamps)


def _slots(wanted: NDArray[np.int64]) -> dict[int, list[int]]:
    slots: dict[int, list[int]] = {}
    for slot, pts in enumerate(wanted.tolist()):
        slots.setdefault(pts, []).append(slot)
    return slots


def _timeline(track: Track, pts: NDArray[np.int64], duration: int) -> Timeline:
    if track.next_pts is not None and pts[0] < track.next_pts:
        pts = pts[pts < track.next_pts]
        duration = track.next_pts - int(pts[-1])
    return Timeline(track.coding.name, pts, duration, track.coding.codec.time_base)


def _checked_index(track: Track) -> Index:
    """Return the index, less any first frames that depend on packets which the file lacks."""
    index, coding = track.index(), track.coding
    if index is None or not len(index.pts) or (index.pts[1:] == index.pts[:-1]).any():
        raise Untrue
    if track.starts_cleanly:
        return index
    packets = track.packets()
    if (first := next(packets, None)) is None or first.pts is None:
        raise Untrue
    packets = chain([first], packets)
    if coding.codec.codec in HIDING_CODECS:
        if any(
            each.pts is None or may_show_nothing(coding.codec.codec, each.data) for each in packets
        ):
            raise Untrue
        packets = track.packets()
    if first.pts <= index.pts[0]:
        return index
    start = next(in_order(coding, packets, cpu_decoder(coding)), None)
    if start is None or start.pts not in index.pts:
        raise Untrue
    return index._replace(pts=index.pts[index.pts >= start.pts])


def _decoded(track: Track, keys: list[int], wanted: set[int], decoder: Any) -> Iterator[Any]:
    """Yield the wanted frames, each once."""
    # A frame just after the keyframe of an open group may need the keyframe before.
    for keys_back in (0, 1):
        with naming(track.coding.name):
            for run in Runs(track, keys, wanted, keys_back):
                latest = -math.inf
                for frame in _frames_of(run, decoder):
                    if frame.pts is None or frame.pts <= latest:
                        raise Untrue
                    latest = frame.pts
                    if frame.pts in wanted:
                        wanted.remove(frame.pts)
                        yield frame
    if wanted:
        raise Untrue(min(wanted))


def _frames_of(run: Iterator[Coded], decoder: Any) -> Iterator[Any]:
    decoder.reset()
    # In batches, as each call to the decoder drives Python out of the processor's caches.
    while batch := [packet.packet() for packet in islice(run, LOOKED_AHEAD)]:
        for packet in batch:
            yield from decoder.decode(packet)
    yield from decoder.drain()


class Shown(NamedTuple):
    frame: Any
    pts: int
    #: By the packets, which in a stream of uneven rate only guess it.
    duration: int


def in_order(coding: Coding, packets: Iterator[Coded], decoder: Any) -> Iterator[Shown]:
    """Decode every frame. One without a rising timestamp follows on from the frame before."""
    codec, latest = coding.codec, None
    rate = codec.r_frame_rate or codec.framerate or 25
    duration = max(1, round(1 / (rate * codec.time_base)))
    stamps = _StampsInOrder(codec)
    with naming(coding.name):
        for packet in chain(map(Coded.packet, dropwhile(lambda p: not p.is_key, packets)), [None]):
            if packet is not None and not packet.flags & DISCARD:
                duration = packet.duration or duration
                stamps.add(packet.dts if packet.pts is None else packet.pts)
            for frame in decoder.drain() if packet is None else decoder.decode(packet):
                pts = stamps.take(frame.pts)
                if pts is None or (latest is not None and pts <= latest):
                    pts = 0 if latest is None else latest + duration
                latest = pts
                yield Shown(frame, pts, duration)


class _StampsInOrder:
    """Where frames are reordered but their timestamps only rise, the nth frame has the nth."""

    def __init__(self, codec: Any) -> None:
        self._waiting: deque[int] = deque()
        self._latest = -math.inf
        self._applies = (
            codec.codec in ("h264", "hevc")
            and bool(codec.video_delay)
            and not Bitstream(codec.codec, codec.extradata).has_fields
        )

    def add(self, stamp: int | None) -> None:
        if self._applies and stamp is not None and stamp > self._latest:
            self._waiting.append(stamp)
            self._latest = stamp
        else:
            self._applies = False

    def take(self, own: int | None) -> int | None:
        return self._waiting.popleft() if self._applies and self._waiting else own
