"""Packets from one container to another, and through bitstream filters, without decoding."""

import heapq
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from fractions import Fraction
from typing import Any, Unpack

from spdl_nodes.engine.errors import describe, one_of
from spdl_nodes.io import FormatError
from spdl_nodes.media._demux import Packets
from spdl_nodes.media._output import Output, muxer_of
from spdl_nodes.media._pyav import as_options, explained, opened, pyav, unreadable
from spdl_nodes.media._source import Source, open_source
from spdl_nodes.media._times import Seconds, window
from spdl_nodes.storage import StorageOptions

_KINDS = ("video", "audio", "subtitle")
_KEY, _DISCARD = 1, 4


def remux(
    dst: Any,
    *sources: Any,
    start: Seconds | None = None,
    stop: Seconds | None = None,
    streams: Sequence[str | int] = ("video", "audio"),
    bitstream_filters: Mapping[str, str] | None = None,
    format: str | None = None,
    options: Mapping[str, Any] | None = None,
    metadata: Mapping[str, str] | None = None,
    **storage: Unpack[StorageOptions],
) -> None:
    """Copy the streams of one or more files into `dst`, side by side. Needs the `av` extra.

        remux("clip.mp4", "film.mkv", start=60, stop=70, options={"movflags": "faststart"})

    Args:
        start, stop: The copy begins at the keyframe before `start`, which becomes time 0. MP4 and
            MOV hide the frames before it. A few frames past `stop` may be kept.
        streams: Which to take from each file: "video", "audio", "subtitle" or indices.
        bitstream_filters: By kind of stream, like `{"video": "h264_metadata=level=4"}`.
        options: The muxer's.
        metadata: Tags to add to those of the first file.
    """
    muxer, (start, stop) = muxer_of(dst, format), window(start, stop)
    streams, filters = (
        [streams] if isinstance(streams, str | int) else streams,
        bitstream_filters or {},
    )
    for kind in [*filters, *(each for each in streams if not isinstance(each, int))]:
        one_of("a kind of stream", kind, _KINDS)
    if not sources:
        raise TypeError("remux takes where to write, and then the files to read")
    av = pyav("remux")
    with ExitStack() as stack:
        files = [open_source(src, **storage) for src in sources]
        readers = [stack.enter_context(opened(av, file)) for file in files]
        output = stack.enter_context(Output(dst))
        stack.enter_context(
            explained(av, f"cannot write these streams to {output.name} as {muxer}")
        )
        settings = {"container_options": as_options(options), "metadata_errors": "surrogateescape"}
        writer = stack.enter_context(av.open(output.path, "w", muxer, **settings))
        writer.metadata.update({**readers[0].metadata, **as_options(metadata)})
        copies = []
        for file, reader in zip(files, readers, strict=True):
            chosen = [each for each in reader.streams if _is_chosen(av, each, streams)]
            if not chosen:
                raise FormatError(f"{file.name} has none of the streams {list(streams)}")
            routes = {
                each.index: _Route(av, each, writer, filters.get(each.type)) for each in chosen
            }
            copies.append(_copied(av, file, reader, routes, start, stop))
        for packet in heapq.merge(*copies, key=lambda each: (each.dts or 0) * each.time_base):
            writer.mux(packet)


def _is_chosen(av: Any, stream: Any, streams: Sequence[str | int]) -> bool:
    is_cover = stream.disposition & av.stream.Disposition.attached_pic
    return stream.index in streams or (stream.type in streams and not is_cover)


class _Route:
    """From one stream of the input to one of the output."""

    def __init__(self, av: Any, stream: Any, writer: Any, description: str | None) -> None:
        self._time_base = stream.time_base
        self._target = writer.add_stream_from_template(stream, opaque=True)
        self._target.metadata.update(stream.metadata)
        self._filter = description and _bitstream_filter(av, description, stream, self._target)

    def carry(self, packet: Any) -> Iterator[Any]:
        """None yields what the filter still holds."""
        for each in self._filter.filter(packet) if self._filter else filter(None, [packet]):
            each.stream, each.time_base = self._target, self._time_base
            yield each


def _copied(
    av: Any,
    file: Source,
    reader: Any,
    routes: dict[int, _Route],
    start: Fraction | None,
    stop: Fraction | None,
) -> Iterator[Any]:
    streams = [reader.streams[index] for index in routes]
    running, has_any = {each.index for each in streams if each.type != "subtitle"}, False
    with unreadable(av, file):
        if start:
            leader = min(streams, key=lambda each: each.type != "video")
            reader.seek(int(start / leader.time_base), stream=leader)
        for packet in reader.demux(streams):
            if not packet.size:
                continue
            index, base = packet.stream.index, packet.time_base
            time = packet.pts if packet.dts is None else packet.dts
            if time is None and (start or stop is not None):
                raise ValueError(f"{file.name} has no timestamps, so it has no windows")
            if stop is not None and time * base >= stop:
                running.discard(index)
                if running:
                    continue
                break
            if start:
                shift = round(start / base)
                packet.pts, packet.dts = (
                    None if each is None else each - shift for each in (packet.pts, packet.dts)
                )
            has_any = has_any or not start or (packet.pts or 0) + (packet.duration or 1) > 0
            yield from routes[index].carry(packet)
        for route in routes.values():
            yield from route.carry(None)
    if not has_any:
        raise ValueError(f"{file.name} has no packets from {start or 0} s to {stop or 'its end'}")


def _bitstream_filter(av: Any, description: str, given: Any, made: Any) -> Any:
    with explained(av, f"the bitstream filter {description!r} is unknown, or not for this codec"):
        return av.BitStreamFilterContext(description, given, made)


def filter_packets(packets: Packets, description: str) -> Packets:
    """Put `demux`'s packets through FFmpeg's bitstream filters. Needs the `av` extra.

    The result decodes as before: `filter_packets(demux(src).video, "h264_mp4toannexb")`.
    """
    if not isinstance(packets, Packets):
        raise TypeError(f"filter_packets takes demux(src).video or .audio, got {describe(packets)}")
    av = pyav("filter_packets")
    from torchcodec.decoders import Packet

    parameters = packets.codec_parameters
    with av.open(io.BytesIO(), "w", "null") as unused, av.open(io.BytesIO(), "w", "null") as holder:
        given, made = (_stream_like(av, parameters, unused, holder) for _ in range(2))
        holder.start_encoding()  # Only this copies a stream's settings to where a filter looks.
        given.time_base = parameters.time_base
        chain = _bitstream_filter(av, description, given, made)
        parameters = replace(parameters, extradata=made.codec_context.extradata)
    # PyAV cannot be given side data, such as the samples to skip, nor most flags, so they go round.
    beside = {each.pts: each.side_data for each in packets.packets}
    hidden = {each.pts for each in packets.packets if each.flags & _DISCARD}
    index, filtered = packets.packets[0].stream_index if packets.packets else 0, []
    with explained(av, f"{description!r} cannot filter the packets of {packets.name}", FormatError):
        for packet in [*packets.packets, None]:
            for each in chain.filter(packet and _to_pyav(av, packet)):
                filtered.append(
                    Packet.from_bytes(
                        bytes(each),
                        pts=each.pts,
                        dts=each.dts,
                        duration=each.duration or 0,
                        flags=_KEY * each.is_keyframe | _DISCARD * (each.pts in hidden),
                        side_data=beside.get(each.pts),
                        stream_index=index,
                    )
                )
    return replace(packets, codec_parameters=parameters, packets=filtered)


def _stream_like(av: Any, parameters: Any, unused: Any, holder: Any) -> Any:
    """PyAV makes a stream that opens no encoder only from another, so start from any."""
    is_video = hasattr(parameters, "width")
    template = unused.add_stream("rawvideo" if is_video else "pcm_s16le")
    stream = holder.add_stream_from_template(template, opaque=True)
    av.BitStreamFilterContext("null", parameters.codec, stream)
    context = stream.codec_context
    context.extradata = parameters.extradata
    if is_video:
        context.width, context.height = parameters.width or 1, parameters.height or 1
    else:
        context.sample_rate, context.layout = parameters.sample_rate, parameters.channel_layout
    return stream


def _to_pyav(av: Any, packet: Any) -> Any:
    copy = av.Packet(packet.data.numel())  # Its own memory has the padding that FFmpeg reads.
    copy.update(packet.data.numpy())
    copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
    copy.is_keyframe = bool(packet.flags & _KEY)
    return copy
