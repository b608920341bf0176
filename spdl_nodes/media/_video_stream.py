"""A video in chunks, however long it is."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from itertools import chain, islice
from typing import Any, Unpack

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.io._gpu import Device
from spdl_nodes.media._audio_native import refuse_incomplete
from spdl_nodes.media._canvas import Canvas
from spdl_nodes.media._chunks import is_chunks, joined_packets
from spdl_nodes.media._decoding import LOOKED_AHEAD, Shown, in_order, suits_gpu
from spdl_nodes.media._demuxers import Reader, open_demuxer
from spdl_nodes.media._rendering import Rendering, gpu_or_none
from spdl_nodes.media._source import open_source
from spdl_nodes.media._times import Sampler, Seconds, Span, rate, window
from spdl_nodes.media._tracks import Coded, Coding
from spdl_nodes.media._video import Video, geometry, times
from spdl_nodes.storage import StorageOptions


def stream_video(
    src: Any,
    frames_per_chunk: int,
    size: Sequence[int] | None = None,
    *,
    start: Seconds | None = None,
    stop: Seconds | None = None,
    fps: float | Fraction | None = None,
    crop: Sequence[int] | None = None,
    device: Device = "cpu",
    stream: int | None = None,
    **options: Unpack[StorageOptions],
) -> Iterator[Video]:
    """Yield what `load_video` would give, `frames_per_chunk` frames at a time.

    Only the last chunk may be shorter. Memory does not grow with the length of the file. `src`
    may also be the chunks of `stream_packets`, which are decoded from their start.
    """
    count = whole_number("frames_per_chunk", frames_per_chunk, least=1)
    span = Span(*window(start, stop), rate(fps))
    rendering = Rendering(geometry(size, crop), gpu_or_none(device))
    if is_chunks(src):
        first, packets = joined_packets("video", src, "stream_video", stream)
        coding = Coding.of(first.name, first.codec_parameters, first._decoding)
        return _chunks(coding, packets, span, rendering, count)
    source = open_source(src, **options)
    refuse_incomplete(source)
    reader = Reader(source, open_demuxer(source, "video", stream))
    (codec,) = reader.codecs.values()
    coding = Coding.of(source.name, codec, source.decoding)
    return _chunks(coding, reader.read(span.start), span, rendering, count)


def _chunks(
    coding: Coding, demuxed: Iterator[Any], span: Span, rendering: Rendering, count: int
) -> Iterator[Video]:
    packets = map(Coded.of, demuxed)
    codec, head = coding.codec, list(islice(packets, LOOKED_AHEAD))
    starts: list[int] = []
    ends: list[int] = []

    def finish() -> Video:
        frames = rendering.as_tensor(canvas.finish())[: len(starts)]
        return Video(frames, **times(starts, ends, codec.time_base))

    with closing(rendering.open(coding, lambda: suits_gpu(codec, head))) as canvas:
        frames = in_order(coding, chain(head, packets), canvas.decoder)
        is_empty = True
        for frame, pts, end, copies in _sampled(frames, span, codec.time_base, canvas):
            is_empty = False
            while copies:
                if not starts:
                    canvas.begin(count)
                slots = range(len(starts), min(len(starts) + copies, count))
                canvas.put(frame, slots)
                starts += [pts] * len(slots)
                ends += [end] * len(slots)
                copies -= len(slots)
                if len(starts) == count:
                    yield finish()
                    starts, ends = [], []
        if is_empty:
            raise span.empty(coding.name)
        if starts:
            yield finish()


def _sampled(
    frames: Iterator[Shown], span: Span, time_base: Fraction, canvas: Canvas
) -> Iterator[tuple[Any, int, int, int]]:
    """Yield each frame that the span takes, its start and end, and how often it is taken.

    Only the next frame tells where one ends, so each waits for that.
    """
    if (held := next(frames, None)) is None:
        return
    sampler = Sampler(span, time_base, held.pts)
    kept = canvas.keep(held.frame)
    for following in chain(frames, [None]):
        end = held.pts + held.duration if following is None else following.pts
        frame, kept = kept, following and canvas.keep(following.frame)
        if copies := sampler.copies(held.pts, end):
            yield frame, held.pts, end, copies
        if following is None or end >= sampler.high:
            return
        held = following
