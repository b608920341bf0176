"""PyAV's muxer, for what torchcodec's cannot write: a chosen audio codec, and copied packets."""

import heapq
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from spdl_nodes.media._chunks import peeked
from spdl_nodes.media._demux import Packets
from spdl_nodes.media._input import as_options
from spdl_nodes.media._muxer import ONLY_COUNTED, Described, Muxer, header_filter
from spdl_nodes.media._output import Output
from spdl_nodes.media._pyav import audio_frame, explained, pyav, video_frame
from spdl_nodes.media._pyav_packets import configure, has_blocks, media_type, stream_like, to_pyav

_SAMPLES_AT_ONCE = 1 << 16
#: Seconds of audio that are copied before a window, for its decoder to settle.
_LEAD_IN = Fraction(1, 10)
_NEEDS_PYAV = "a Writer with an audio codec, packets, options, a time base or YUV frames"
#: PyAV's names of colour matrices, by FFmpeg's numbers.
_MATRICES = {1: "ITU709", 4: "FCC", 7: "SMPTE240M", 9: "BT2020", 10: "BT2020"}
#: Codecs whose packets stand alone.
_NO_LEAD_IN = ("pcm_", "flac", "alac")
_OGG = ("ogg", "oga", "ogv", "opus")

#: By a file's name, the time on its clock that becomes 0 in a copy.
Origins = dict[str, Fraction]


def decoding_time(packet: Any) -> Fraction:
    """Return what orders the packets of several streams."""
    time: Fraction = (packet.dts or 0) * packet.time_base
    return time


def origins_of(streams: Iterable[Packets]) -> Origins:
    """Each file starts with its earliest stream, so that its own streams stay in step."""
    origins: Origins = {}
    for each in streams:
        start = max(each._stream_start or Fraction(), Fraction())
        origins[each.name] = min(start, origins.get(each.name, start))
    return origins


def copied(
    av: Any, muxer: Muxer, chunks: Iterator[list[Packets]], origins: Origins
) -> Iterator[Any]:
    """Add a stream for each `Packets` of the first chunk, and return all packets for them.

    The start of their window becomes time 0, or without one their file's origin.
    """
    first, chunks = peeked(chunks)
    copiers = [
        _add_copy(av, muxer, each, origins[each.name] if each.start is None else each.start)
        for each in first
    ]
    return (
        packet
        for chunk in chunks
        for packet in heapq.merge(*map(operator.call, copiers, chunk), key=decoding_time)
    )


def _add_copy(
    av: Any, muxer: Muxer, packets: Packets, origin: Fraction
) -> Callable[[Packets], Iterator[Any]]:
    parameters = packets.codec_parameters
    if not packets.packets and packets._chunk is None:
        raise ValueError(f"these packets of {packets.name} are empty")
    if has_blocks(parameters.codec) or parameters.codec == "rawvideo":  # The latter needs a tag.
        raise ValueError(
            f"{parameters.codec} cannot be written from packets; pass {packets.name} to remux"
        )
    if parameters.codec == "flac" and (packets.start or packets.stop is not None):
        parameters = replace(parameters, extradata=without_length(parameters.extradata))
    rate = None
    if media_type(parameters) == "video":
        rate = parameters.framerate or parameters.r_frame_rate
    needed = header_filter(parameters.codec, parameters.extradata)
    stream = muxer.add(
        Described(media_type(parameters), parameters.codec, f"from {packets.name}", needed),
        lambda container: container.add_mux_stream(parameters.codec, rate),
    )
    with stream_like(av, parameters) as like:
        av.BitStreamFilterContext("null", like, stream)  # It hands the parameters on.
    stream.time_base = time_base = parameters.time_base
    is_untimed = any(each.pts is None and each.dts is not None for each in packets.packets[:1])
    if (
        is_untimed
        and media_type(parameters) == "video"
        and parameters.video_delay
        and muxer.keeps_times
    ):
        configure(decoder := av.CodecContext.create(parameters.codec, "r"), parameters)
        muxer.find_times(stream, decoder, parameters.video_delay)
        if parameters.codec not in ONLY_COUNTED:  # Their B-frames have times, one frame later.
            origin -= (packets.packets[0].duration or 1) * time_base
    if parameters.codec == "opus" and muxer.container.format.name in _OGG:
        # Ogg counts the priming too, and PyAV cannot tell the muxer how long that is.
        origin -= Fraction(int.from_bytes((parameters.extradata or b"")[10:12], "little"), 48_000)
    shift = round(origin / time_base)

    def copies(chunk: Packets) -> Iterator[Any]:
        for packet in chunk.packets:
            if media_type(parameters) == "audio" and not _is_in_window(packet, packets):
                continue
            copy = to_pyav(av, packet)
            copy.pts, copy.dts = (None if t is None else t - shift for t in (copy.pts, copy.dts))
            copy.stream, copy.time_base = stream, time_base
            yield copy

    return copies


def without_length(info: bytes | None) -> bytes | None:
    """Mark a FLAC header's length and checksum as unknown, or a window would seem cut off."""
    return info[:13] + bytes([info[13] & 0xF0]) + bytes(20) if info and len(info) == 34 else info


def _is_in_window(packet: Any, packets: Packets) -> bool:
    if packet.pts is None:
        return True
    time_base, start, stop = packets.codec_parameters.time_base, packets.start, packets.stop
    lead_in = 0 if packets.codec_parameters.codec.startswith(_NO_LEAD_IN) else _LEAD_IN
    if start and (packet.pts + packet.duration) * time_base <= start - lead_in:
        return False
    return stop is None or bool(packet.pts * time_base < stop)


class PyavEncoder:
    """Like torchcodec's `Encoder`, down to raising `RuntimeError` if it cannot encode."""

    def __init__(self, output: Output, muxer: str, options: Mapping[str, str]) -> None:
        self._av = pyav(_NEEDS_PYAV)
        self._muxer = Muxer(self._av, output, muxer, options)
        self._container = self._muxer.container
        self._streams: list[_Stream] = []
        self._copies: Iterator[Any] = iter(())
        self._next_copy: Any = None

    def add_video(
        self,
        *,
        height: int,
        width: int,
        frame_rate: float,
        device: torch.device,
        codec: str | None = None,
        pixel_format: str | None = None,
        time_base: Fraction | None = None,
        extra_options: Mapping[str, Any],
        **quality: Any,
    ) -> "_Stream":
        if device.type != "cpu":
            raise ValueError(
                f"{_NEEDS_PYAV} encodes on the CPU, got "
                f"device={str(device)!r}; write the video alone, and join the two with remux"
            )
        rate = Fraction(frame_rate).limit_denominator(1 << 16)
        options = {key: value for key, value in quality.items() if value is not None}
        stream = self._add(
            codec or self._container.default_video_codec, rate, {**options, **extra_options}
        )
        stream.width, stream.height = width, height
        stream.time_base = stream.codec_context.time_base = step = time_base or 1 / rate
        usual = [each.name for each in stream.codec_context.codec.video_formats or ()]
        # MJPEG lists yuv420p too, but only takes it in full range.
        is_plain = ("yuv420p" in usual or not usual) and stream.codec_context.name != "mjpeg"
        stream.pix_fmt = pixel_format or ("yuv420p" if is_plain else usual[0])
        return self._added(stream, step)

    def add_audio(
        self,
        *,
        sample_rate: int,
        num_channels: int,
        bit_rate: int | None,
        codec: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> "_Stream":
        stream = self._add(codec or self._container.default_audio_codec, sample_rate, options)
        silence = torch.zeros(num_channels, 1).numpy()
        stream.layout = audio_frame(self._av, silence, sample_rate).layout
        stream.bit_rate = bit_rate or 0
        return self._added(stream, Fraction(1, sample_rate))

    def add_packets(self, chunks: Iterator[list[Packets]], origins: Origins) -> None:
        copies = copied(self._av, self._muxer, chunks, origins)
        self._copies = heapq.merge(self._copies, copies, key=decoding_time)

    def open(self) -> None:
        for each in self._streams:
            context = each.stream.codec_context
            rate = f" at {context.sample_rate} Hz" if context.type == "audio" else ""
            with explained(self._av, f"avcodec_open2 refuses {context.name}{rate}", RuntimeError):
                context.open()
            if context.options:
                raise ValueError(f"{context.name} has no option {min(context.options)!r}")
        self._next_copy = next(self._copies, None)

    def close(self) -> None:
        with self.failing(), self._muxer:
            while self._streams:  # Each refers back to this, and would keep its codec open.
                self._streams.pop(0).flush()
            self._copy_until(None)

    def abandon(self) -> None:
        self._streams.clear()
        self._muxer.abandon()

    def mux(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            self._copy_until(decoding_time(packet))
            self._muxer.mux(packet)

    def failing(self) -> Any:
        return explained(self._av, "FFmpeg refuses these streams", RuntimeError)

    def _copy_until(self, time: Fraction | None) -> None:
        while (copy := self._next_copy) is not None:
            if time is not None and decoding_time(copy) > time:
                return
            self._next_copy = next(self._copies, None)
            self._muxer.mux(copy)

    def _add(self, codec: str, rate: Any, options: Mapping[str, Any] | None) -> Any:
        try:
            known = self._av.Codec(codec, "w")
        except self._av.codec.codec.UnknownCodecError:
            raise RuntimeError(f"PyAV's FFmpeg has no encoder {codec!r}") from None
        return self._muxer.add(
            Described(known.type, known.canonical_name, f"stream {len(self._container.streams)}"),
            lambda container: container.add_stream(codec, rate, as_options(options)),
        )

    def _added(self, stream: Any, step: Fraction) -> "_Stream":
        self._streams.append(_Stream(self, stream, step))
        return self._streams[-1]


class _Stream:
    def __init__(self, encoder: PyavEncoder, stream: Any, step: Fraction) -> None:
        """`step` is the unit of timestamps: by default a frame of video, or a sample."""
        self._av, self._encoder, self.stream = pyav("Writer"), encoder, stream
        self._step, self._count = step, 0

    def add_frames(
        self, frames: torch.Tensor, pts: list[int] | None = None, yuv: bool = False
    ) -> None:
        for index, image in enumerate(frames.numpy()):
            if yuv:
                planes = image[0] if len(image) == 1 else image
                frame = self._av.VideoFrame.from_ndarray(planes, format=self.stream.pix_fmt)
            else:
                frame = self._in_stream_colors(video_frame(self._av, image))
            self._count = self._count if pts is None else pts[index]
            self._encode(frame, 1)

    def _in_stream_colors(self, frame: Any) -> Any:
        """Left to itself, PyAV converts to limited-range BT.601, whatever the header says."""
        context = self.stream.codec_context
        if context.format.is_rgb or context.format.has_palette:
            return frame
        return frame.reformat(
            format=context.format,
            dst_colorspace=_MATRICES.get(int(context.colorspace), "ITU601"),
            dst_color_range=int(context.color_range) or None,
            threads=1,
        )

    def flush(self) -> None:
        self._mux(self.stream.encode(None))

    def add_samples(self, samples: torch.Tensor) -> None:
        for part in samples.split(_SAMPLES_AT_ONCE, 1):
            self._encode(audio_frame(self._av, part.numpy(), self._step.denominator), part.shape[1])

    def _encode(self, frame: Any, steps: int) -> None:
        frame.pts, frame.time_base = self._count, self._step
        self._count += steps
        with self._encoder.failing():
            self._mux(self.stream.encode(frame))

    def _mux(self, packets: list[Any]) -> None:
        if self.stream.type == "video":
            # Only the last frame's counts. Without one, MP4 would hide that frame.
            duration = max(round(1 / (self.stream.codec_context.framerate * self._step)), 1)
            for packet in packets:
                packet.duration = duration
        self._encoder.mux(packets)
