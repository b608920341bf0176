"""A file's packets in chunks, however long it is."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any, NamedTuple, TypeVar, Unpack

from spdl_nodes.engine.errors import describe, whole_number
from spdl_nodes.media._demux import Demuxed, Packets, no_packets, open_wanted, packets_of, whole
from spdl_nodes.media._demuxers import Reader
from spdl_nodes.storage import StorageOptions

_T = TypeVar("_T")


def stream_packets(
    src: Any,
    packets_per_chunk: int,
    *,
    video: bool | int = True,
    audio: bool | int = True,
    **options: Unpack[StorageOptions],
) -> Iterator[Demuxed]:
    """Yield what `demux` would give, `packets_per_chunk` packets at a time, in flat memory.

        remux("copy.mkv", stream_packets("film.mp4", 256))

    The count is of both streams together, so one of them may be empty in a chunk. A chunk depends
    on those before it: pass the iterator, in place of a file or of `Packets`, to `stream_video`,
    `stream_audio`, `filter_packets`, `remux` or `Writer.add_packets`.

    Args:
        src: A path, URL, `sn.File`, buffer, binary file object or `Input`.
        video, audio: True for the best such stream, False for none, or a stream's index.
        options: The storage options, for a URL.
    """
    size = whole_number("packets_per_chunk", packets_per_chunk, 1)
    source, demuxer = open_wanted(src, video, audio, options)
    reader = Reader(source, demuxer)
    blanks = no_packets(source, demuxer, reader)

    def chunks() -> Iterator[Demuxed]:
        packets = reader.read()
        for number in count():
            if not (taken := list(islice(packets, size))) and number:
                return
            found = {
                kind: replace(
                    blank, packets=[p for p in taken if p.stream_index == index], _chunk=number
                )
                for kind, (index, blank) in blanks.items()
            }
            yield Demuxed(found.get("video"), found.get("audio"))

    return chunks()


def is_chunks(given: Any) -> bool:
    """Whether it stands for chunks of packets. An open file is an iterator too."""
    return isinstance(given, Iterator | list | tuple) and not hasattr(given, "read")


def streams_of(chunk: Demuxed | Packets) -> list[Packets]:
    if isinstance(chunk, Packets):
        return [chunk]
    return [each for each in (chunk.video, chunk.audio) if each is not None]


def in_turn(chunks: Any, needed_by: str) -> Iterator[Demuxed | Packets]:
    """Yield at least one chunk, and refuse a gap, which a decoder would conceal."""
    number, first = -1, None
    for number, chunk in enumerate(chunks):
        streams = streams_of(chunk) if isinstance(chunk, Demuxed | Packets) else []
        if not streams or streams[0]._chunk is None:
            raise TypeError(
                f"{needed_by} takes the chunks of stream_packets, got {describe(chunk)} among them"
            )
        identity = [(each.name, each.codec_parameters.codec) for each in streams]
        if identity != (first := first or identity) or any(s._chunk != number for s in streams):
            raise ValueError(
                f"{needed_by} needs every chunk of one file in order, from the first; got chunk "
                f"{streams[0]._chunk} of {streams[0].name} in place of chunk {number} of "
                f"{first[0][0]}"
            )
        yield chunk
    if number < 0:
        raise ValueError(f"{needed_by} got no chunks; an iterator of them can be read only once")


def one_stream(chunks: Any, needed_by: str) -> Iterator[Packets]:
    for chunk in in_turn(chunks, needed_by):
        packets, *others = streams_of(chunk)
        if others:
            raise TypeError(
                f"{needed_by} takes one stream; give stream_packets audio=False or video=False"
            )
        yield packets


def peeked(items: Iterator[_T]) -> tuple[_T, Iterator[_T]]:
    """Return the first item, and all of them."""
    first = next(items)
    return first, chain([first], items)


class Copy(NamedTuple):
    """Streams to be written as they are."""

    first: list[Packets]
    #: All of them, the first too.
    chunks: Iterator[list[Packets]]


def copy_of(given: Any, needed_by: str) -> Copy:
    """Take what `demux` gives, or the chunks of `stream_packets`."""
    if is_chunks(given):
        return Copy(*peeked(map(streams_of, in_turn(given, needed_by))))
    streams = [whole(each, needed_by) for each in streams_of(given)]
    return Copy(streams, iter([streams]))


def joined_packets(
    kind: str, chunks: Any, needed_by: str, stream: int | None
) -> tuple[Packets, Iterator[Any]]:
    """Return the first chunk's "video" or "audio", and that stream's packets in all of them."""
    if stream is not None:
        raise ValueError(f"stream= chooses from a file; give stream_packets {kind}={stream}")
    first, parts = peeked(packets_of(kind, each, needed_by) for each in in_turn(chunks, needed_by))
    return first, (packet for part in parts for packet in part.packets)
