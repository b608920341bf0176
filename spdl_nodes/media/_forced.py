"""The demuxer and the decoder that an `Input` names. They are PyAV's, and act like torchcodec's."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.media._input import NamedDecoder
from spdl_nodes.media._pyav import explained, open_container, pyav
from spdl_nodes.media._pyav_packets import (
    DISCARD,
    colors_of,
    configure,
    from_pyav,
    media_type,
    parameters_of,
    to_pyav,
)
from spdl_nodes.media._source import Source


class ForcedDemuxer:
    def __init__(self, source: Source, streams: Sequence[str | int] = ()) -> None:
        """Follow the streams with these indices, or the best of these kinds."""
        self._av = pyav("media.Input")
        self._container = container = open_container(self._av, source)
        known = {
            each.index: each
            for each in container.streams
            if each.type in ("audio", "video") and each.codec_context
        }
        best = {
            kind: getattr(container.streams.best(kind), "index", None)
            for kind in ("audio", "video")
        }
        self.metadata = SimpleNamespace(
            duration_seconds_from_header=_seconds(container.duration, Fraction(1, 10**6)),
            best_audio_stream_index=best["audio"],
            best_video_stream_index=best["video"],
            streams=list(map(_metadata, known.values())),
        )
        indices = [best[each] if isinstance(each, str) else each for each in streams]
        if not known.keys() >= set(indices):
            raise ValueError(f"it lacks one of the streams {streams}")
        self._followed = [known[index] for index in indices]
        self.streams = [
            SimpleNamespace(
                index=each.index,
                metadata=_metadata(each),
                codec_parameters=parameters_of(each, source.name),
            )
            for each in self._followed
        ]

    def seek(self, seconds: float) -> None:
        leader = self._followed[0]
        try:
            self._container.seek(round(seconds / leader.time_base), stream=leader)
        except (self._av.FFmpegError, OverflowError) as error:
            raise RuntimeError(f"it cannot seek: {error}") from error

    def __iter__(self) -> Iterator[Any]:
        with explained(self._av, "the demuxer failed", RuntimeError):
            for packet in self._container.demux(self._followed):
                if packet.size:
                    yield from_pyav(packet, packet.stream.index, packet.is_discard)


def _seconds(ticks: int | None, time_base: Fraction) -> float | None:
    return None if ticks is None else float(ticks * time_base)


def _metadata(stream: Any) -> SimpleNamespace:
    context, time_base = stream.codec_context, Fraction(stream.time_base)
    metadata = SimpleNamespace(
        stream_index=stream.index,
        media_type=stream.type,
        codec=context.codec.canonical_name,
        time_base=time_base,
        begin_stream_seconds_from_header=_seconds(stream.start_time, time_base),
        duration_seconds_from_header=_seconds(stream.duration, time_base),
    )
    if stream.type == "audio":
        metadata.sample_rate, metadata.num_channels = context.sample_rate, context.channels
        return metadata
    metadata.height, metadata.width = context.height, context.width
    metadata.average_fps_from_header = float(stream.guessed_rate or 0) or None
    metadata.num_frames_from_header = stream.frames or None
    metadata.pixel_format, metadata.rotation = context.pix_fmt, None
    metadata.pixel_aspect_ratio = stream.sample_aspect_ratio
    return metadata


def decoder_context(av: Any, decoding: NamedDecoder, parameters: Any) -> Any:
    context = av.CodecContext.create(decoding.decoder, "r")
    configure(context, parameters)
    context.thread_count, context.thread_type = 1, "AUTO"
    known = {
        "pkt_timebase": parameters.time_base,
        "block_align": getattr(parameters, "block_align", None),
        "codec_tag": parameters.codec_tag,
    }
    context.options = {key: str(value) for key, value in known.items() if value} | decoding.options
    with explained(av, f"the decoder {decoding.decoder} refuses {parameters.codec}", RuntimeError):
        context.open()
    return context


def packet_decoder(parameters: Any, decoding: NamedDecoder | None) -> Any:
    """Return the CPU's decoder of a stream: the one that was named for its kind, or the usual."""
    from torchcodec.decoders import AudioPacketDecoder, VideoPacketDecoder

    if decoding is not None and decoding.kind == media_type(parameters):
        return _ForcedDecoder(decoding, parameters)
    if media_type(parameters) == "audio":
        return AudioPacketDecoder(parameters)
    return VideoPacketDecoder(parameters, "cpu")


class _ForcedDecoder:
    def __init__(self, decoding: NamedDecoder, parameters: Any) -> None:
        self._av, self._decoding = pyav("media.Input"), decoding
        self._context = decoder_context(self._av, decoding, parameters)
        self._time_base = parameters.time_base
        self._hidden: set[int] = set()

    def decode(self, packet: Any) -> list[Any]:
        if packet.flags & DISCARD and packet.pts is not None:
            self._hidden.add(packet.pts)
        return self._frames(to_pyav(self._av, packet))

    def drain(self) -> list[Any]:
        return self._frames(None)

    def reset(self) -> None:
        self._context.flush_buffers()

    def _frames(self, packet: Any) -> list[Any]:
        with explained(self._av, f"the decoder {self._decoding.decoder} failed", RuntimeError):
            frames = [each for each in self._context.decode(packet) if each.pts not in self._hidden]
        return list(map(ForcedFrame if self._decoding.kind == "video" else self._samples, frames))

    def _samples(self, frame: Any) -> Any:
        from torchcodec.decoders import RawAudioSamples

        data, rate = frame.to_ndarray(), frame.sample_rate
        data = data if frame.format.is_planar else data.reshape(frame.samples, -1).T
        start = _seconds(frame.pts or 0, self._time_base) or 0.0
        return RawAudioSamples(torch.from_numpy(data), rate, frame.pts, start, frame.samples / rate)


class ForcedFrame:
    """Like torchcodec's `RawFrame`."""

    def __init__(self, frame: Any) -> None:
        self._frame, self.pts = frame, frame.pts
        self.height, self.width = frame.height, frame.width
        self.pixel_format, self.bit_depth = frame.format.name, frame.format.components[0].bits
        colors = colors_of(frame)
        self.color_space, self.color_range = colors["color_space"], colors["color_range"]

    @property
    def planes(self) -> list[torch.Tensor]:
        dtype = np.dtype(np.uint8 if self.bit_depth <= 8 else np.uint16)
        if any(plane.line_size < 0 for plane in self._frame.planes):
            raise RuntimeError("its rows run from the bottom up")
        rows = (
            np.frombuffer(p, dtype).reshape(p.height, -1)[:, : p.width] for p in self._frame.planes
        )
        return [torch.from_numpy(plane.copy()) for plane in rows]

    def rgb(self) -> NDArray[np.uint8]:
        pixels: NDArray[np.uint8] = self._frame.to_ndarray(format="rgb24")
        return pixels
