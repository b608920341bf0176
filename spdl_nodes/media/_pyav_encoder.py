"""PyAV's muxer, for what torchcodec's cannot write: a chosen audio codec, and copied packets."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

import torch

from spdl_nodes.media._demux import Packets
from spdl_nodes.media._input import as_options
from spdl_nodes.media._pyav import audio_frame, explained, pyav, video_frame
from spdl_nodes.media._pyav_packets import has_blocks, media_type, stream_like, to_pyav

_SAMPLES_AT_ONCE = 1 << 16
#: Seconds of audio that are copied before a window, for its decoder to settle.
_LEAD_IN = Fraction(1, 10)
_OGG = ("ogg", "oga", "ogv", "opus")


def decoding_time(packet: Any) -> Fraction:
    """Return what orders the packets of several streams."""
    time: Fraction = (packet.dts or 0) * packet.time_base
    return time


def add_copy(av: Any, container: Any, packets: Packets, origin: Fraction) -> Iterator[Any]:
    """Add a stream for `packets`, and return them for it. The time `origin` becomes 0."""
    parameters = packets.codec_parameters
    if not packets.packets:
        raise ValueError(f"these packets of {packets.name} are empty")
    if has_blocks(parameters.codec) or parameters.codec == "rawvideo":  # The latter needs a tag.
        raise ValueError(
            f"{parameters.codec} cannot be written from packets; pass {packets.name} to remux"
        )
    rate = None
    if media_type(parameters) == "video":
        rate = parameters.framerate or parameters.r_frame_rate
    stream = container.add_mux_stream(parameters.codec, rate)
    with stream_like(av, parameters) as like:
        av.BitStreamFilterContext("null", like, stream)  # It hands the parameters on.
    stream.time_base = time_base = parameters.time_base
    if parameters.codec == "opus" and container.format.name in _OGG:
        # Ogg counts the priming too, and PyAV cannot tell the muxer how long that is.
        origin -= Fraction(int.from_bytes((parameters.extradata or b"")[10:12], "little"), 48_000)
    shift = round(origin / time_base)

    def copies() -> Iterator[Any]:
        for packet in packets.packets:
            if media_type(parameters) == "audio" and not _is_in_window(packet, packets):
                continue
            copy = to_pyav(av, packet)
            copy.pts, copy.dts = (None if t is None else t - shift for t in (copy.pts, copy.dts))
            copy.stream, copy.time_base = stream, time_base
            yield copy

    return copies()


def _is_in_window(packet: Any, packets: Packets) -> bool:
    if packet.pts is None:
        return True
    time_base, start, stop = packets.codec_parameters.time_base, packets.start, packets.stop
    if start and (packet.pts + packet.duration) * time_base <= start - _LEAD_IN:
        return False
    return stop is None or bool(packet.pts * time_base < stop)


class PyavEncoder:
    """Like torchcodec's `Encoder`, down to raising `RuntimeError`."""

    def __init__(self, path: str, muxer: str, options: Mapping[str, str]) -> None:
        self._av = pyav("a Writer with an audio codec, packets or options")
        self._container = self._av.open(path, "w", muxer, container_options=dict(options))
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
        extra_options: Mapping[str, Any],
        **quality: Any,
    ) -> "_Stream":
        if device.type != "cpu":
            raise ValueError(
                "a Writer with an audio codec, packets or options encodes on the CPU, got "
                f"device={str(device)!r}; write the video alone, and join the two with remux"
            )
        rate = Fraction(frame_rate).limit_denominator(1 << 16)
        options = {key: value for key, value in quality.items() if value is not None}
        stream = self._add(
            codec or self._container.default_video_codec, rate, {**options, **extra_options}
        )
        stream.width, stream.height, stream.time_base = width, height, 1 / rate
        usual = [each.name for each in stream.codec_context.codec.video_formats or ()]
        stream.pix_fmt = pixel_format or (
            "yuv420p" if "yuv420p" in usual or not usual else usual[0]
        )
        return self._added(stream, 1 / rate)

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

    def add_packets(self, packets: Packets, origin: Fraction) -> None:
        copies = add_copy(self._av, self._container, packets, origin)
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
        with self.failing(), self._container:
            for each in self._streams:
                self.mux(each.stream.encode(None))
            self._copy_until(None)

    def mux(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            self._copy_until(decoding_time(packet))
            self._container.mux(packet)

    def failing(self) -> Any:
        return explained(self._av, "FFmpeg refuses these streams", RuntimeError)

    def _copy_until(self, time: Fraction | None) -> None:
        while (copy := self._next_copy) is not None:
            if time is not None and decoding_time(copy) > time:
                return
            self._next_copy = next(self._copies, None)
            self._container.mux(copy)

    def _add(self, codec: str, rate: Any, options: Mapping[str, Any] | None) -> Any:
        try:
            return self._container.add_stream(codec, rate, as_options(options))
        except self._av.codec.codec.UnknownCodecError:
            raise RuntimeError(f"PyAV's FFmpeg has no encoder {codec!r}") from None

    def _added(self, stream: Any, step: Fraction) -> "_Stream":
        self._streams.append(_Stream(self, stream, step))
        return self._streams[-1]


class _Stream:
    def __init__(self, encoder: PyavEncoder, stream: Any, step: Fraction) -> None:
        """`step` is the duration of a frame of video, or of a sample."""
        self._av, self._encoder, self.stream = pyav("Writer"), encoder, stream
        self._step, self._count = step, 0

    def add_frames(self, frames: torch.Tensor) -> None:
        for image in frames.numpy():
            self._encode(video_frame(self._av, image), 1)

    def add_samples(self, samples: torch.Tensor) -> None:
        for part in samples.split(_SAMPLES_AT_ONCE, 1):
            self._encode(audio_frame(self._av, part.numpy(), self._step.denominator), part.shape[1])

    def _encode(self, frame: Any, steps: int) -> None:
        frame.pts, frame.time_base = self._count, self._step
        self._count += steps
        with self._encoder.failing():
            self._encoder.mux(self.stream.encode(frame))
