"""Packets from one container to another, and through bitstream filters, without decoding."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, Unpack, overload

from spdl_nodes.engine.errors import describe, one_of
from spdl_nodes.io import FormatError
from spdl_nodes.media._chunks import Copy, copy_of, is_chunks, one_stream, peeked
from spdl_nodes.media._demux import Demuxed, Packets, whole
from spdl_nodes.media._input import as_options
from spdl_nodes.media._muxer import ONLY_COUNTED, UNTIMED, Described, Muxer, header_filter
from spdl_nodes.media._output import Output, muxer_of
from spdl_nodes.media._pyav import explained, open_whole, pyav, unreadable
from spdl_nodes.media._pyav_encoder import copied, decoding_time, origins_of, without_length
from spdl_nodes.media._pyav_packets import DISCARD, from_pyav, stream_like, to_pyav
from spdl_nodes.media._source import Source, open_source
from spdl_nodes.media._times import Seconds, window
from spdl_nodes.storage import StorageOptions

_KINDS = ("video", "audio", "subtitle")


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
        dst: A path or a binary file object.
        sources: Files, the `Packets` or `Demuxed` that `demux` gives, or the chunks of
            `stream_packets`. Packets are written whole, with the start of their window as time 0;
            the next four arguments are for files.
        start, stop: The copy begins at the keyframe before `start`, which becomes time 0. MP4 and
            MOV hide the frames before it. A few frames past `stop` may be kept. Without `start`,
            each file's own start becomes time 0.
        streams: Which to take from each file: "video", "audio", "subtitle" or indices.
        bitstream_filters: By kind of stream, like `{"video": "h264_metadata=level=4"}`.
        format: An extension or FFmpeg's name of a muxer. The extension of `dst` by default.
        options: The muxer's.
        metadata: Tags to add to those of the first file.
        storage: The storage options, for URLs.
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
        given = [_opened(src, storage) for src in sources]
        files = [each for each in given if isinstance(each, Source)]
        if len(files) < len(given) and (start, stop) != (None, None):
            raise ValueError("start and stop cannot cut Packets; give the window to demux")
        if filters and not files:
            raise ValueError("bitstream_filters act on files; put Packets through filter_packets")
        readers = {file: stack.enter_context(open_whole(av, file)) for file in files}
        output = stack.enter_context(Output(dst))
        stack.enter_context(
            explained(av, f"cannot write these streams to {output.name} as {muxer}")
        )
        writer = stack.enter_context(Muxer(av, output, muxer, as_options(options)))
        writer.container.metadata.update(
            {**(readers[files[0]].metadata if files else {}), **as_options(metadata)}
        )
        origins = origins_of(p for each in given if isinstance(each, Copy) for p in each.first)
        origins.update({file.name: _start_of(av, readers[file]) for file in files})
        copies = []
        for file in given:
            if isinstance(file, Copy):
                copies.append(copied(av, writer, file.chunks, origins))
                continue
            reader = readers[file]
            chosen = [each for each in reader.streams if _is_chosen(av, each, streams)]
            if not chosen:
                raise FormatError(f"{file.name} has none of the streams {list(streams)}")
            routes = {
                each.index: _Route(av, file, each, writer, filters.get(each.type))
                for each in chosen
            }
            for route in routes.values() if start or stop is not None else ():
                route.forget_length()
            copies.append(_copied(av, file, reader, routes, start, stop))
        for packet in heapq.merge(*copies, key=decoding_time):
            writer.mux(packet)


def _opened(src: Any, storage: StorageOptions) -> Source | Copy:
    is_packets = isinstance(src, Demuxed | Packets) or is_chunks(src)
    return copy_of(src, "remux") if is_packets else open_source(src, **storage)


def _start_of(av: Any, reader: Any) -> Fraction:
    """Return where the file's clock starts. What it holds before 0 is not meant to be played."""
    starts = [
        each.start_time * each.time_base
        for each in reader.streams
        if _is_chosen(av, each, ("video", "audio")) and each.start_time is not None
    ]
    return max(min(starts, default=Fraction()), Fraction())


def _is_chosen(av: Any, stream: Any, streams: Sequence[str | int]) -> bool:
    is_cover = stream.disposition & av.stream.Disposition.attached_pic
    return stream.index in streams or (stream.type in streams and not is_cover)


class _Route:
    """From one stream of the input to one of the output."""

    def __init__(
        self, av: Any, file: Source, stream: Any, writer: Muxer, description: str | None
    ) -> None:
        self._time_base, context = stream.time_base, stream.codec_context
        codec = context.codec.canonical_name if context else "unknown"
        needed = None if description else header_filter(codec, context and context.extradata)
        self._target = writer.add(
            Described(stream.type, codec, f"stream {stream.index} of {file.name}", needed),
            lambda container: container.add_stream_from_template(stream, opaque=True),
        )
        self._target.metadata.update(stream.metadata)
        if codec == "rawvideo":  # Only its tag tells the pixel format.
            with suppress(UnicodeError):
                self._target.codec_context.codec_tag = context.codec_tag
        self._filter = description and _bitstream_filter(av, description, stream, self._target)
        is_untimed = codec in ONLY_COUNTED and stream.container.format.name in UNTIMED
        if is_untimed and context.reorder_depth and writer.keeps_times:
            decoder = av.CodecContext.create(codec, "r")
            decoder.extradata = self._target.codec_context.extradata
            writer.find_times(self._target, decoder, context.reorder_depth)

    def forget_length(self) -> None:
        if (context := self._target.codec_context) and context.name == "flac":
            context.extradata = without_length(context.extradata)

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
    begins = _start_of(av, reader)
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
            if origin := start or begins:
                shift = round(origin / base)
                packet.pts, packet.dts = (
                    None if each is None else each - shift for each in (packet.pts, packet.dts)
                )
            has_any = has_any or not start or (packet.pts or 0) + (packet.duration or 1) > 0
            yield from routes[index].carry(packet)
        for route in routes.values():
            yield from route.carry(None)
    if not has_any:
        clock = f"; its clock starts at {float(begins):g} s" if begins else ""
        raise ValueError(
            f"{file.name} has no packets from {start or 0} s to {stop or 'its end'}{clock}"
        )


def _bitstream_filter(av: Any, description: str, given: Any, made: Any) -> Any:
    with explained(av, f"the bitstream filter {description!r} is unknown, or not for this codec"):
        return av.BitStreamFilterContext(description, given, made)


@overload
def filter_packets(packets: Packets, description: str) -> Packets: ...
@overload
def filter_packets(packets: Iterable[Packets | Demuxed], description: str) -> Iterator[Packets]: ...
def filter_packets(
    packets: Packets | Iterable[Packets | Demuxed], description: str
) -> Packets | Iterator[Packets]:
    """Put `demux`'s packets through FFmpeg's bitstream filters. Needs the `av` extra.

        annex_b = filter_packets(demux("film.mp4").video, "h264_mp4toannexb")

    Separate several filters with commas. The result can be decoded or written like any `Packets`.
    One stream's chunks from `stream_packets` give chunks again, from one run of the filters.
    """
    if is_chunks(packets):
        first, chunks = peeked(one_stream(packets, "filter_packets"))
        return _PacketFilter(first, description).stream(chunks)
    if not isinstance(packets, Packets):
        raise TypeError(f"filter_packets takes demux(src).video or .audio, got {describe(packets)}")
    return _PacketFilter(whole(packets, "filter_packets"), description).run(packets, is_last=True)


class _PacketFilter:
    def __init__(self, first: Packets, description: str) -> None:
        self._av = av = pyav("filter_packets")
        self._failure = f"{description!r} cannot filter the packets of {first.name}"
        parameters = first.codec_parameters
        with stream_like(av, parameters) as given, stream_like(av, parameters) as made:
            self._chain = _bitstream_filter(av, description, given, made)
            self._parameters = replace(parameters, extradata=made.codec_context.extradata)
        self._hidden: set[int | None] = set()
        self._index = 0

    def run(self, chunk: Packets, is_last: bool) -> Packets:
        self._hidden.update(each.pts for each in chunk.packets if each.flags & DISCARD)
        self._index = chunk.packets[0].stream_index if chunk.packets else self._index
        with explained(self._av, self._failure, FormatError):
            filtered = [
                from_pyav(each, self._index, is_hidden=each.pts in self._hidden)
                for packet in [*chunk.packets, *[None] * is_last]
                for each in self._chain.filter(packet and to_pyav(self._av, packet))
            ]
        return replace(chunk, codec_parameters=self._parameters, packets=filtered)

    def stream(self, chunks: Iterator[Packets]) -> Iterator[Packets]:
        for chunk in chunks:
            yield self.run(chunk, is_last=False)
        rest = replace(chunk, packets=[], _chunk=(chunk._chunk or 0) + 1)
        if held := self.run(rest, is_last=True):
            yield held
