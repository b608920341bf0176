"""PyAV's muxer, which here refuses a stream that its format cannot carry."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, NamedTuple, Self

from spdl_nodes.media._output import LAX_MUXERS, UNREADABLE, Output, cannot_carry, is_in_doubt
from spdl_nodes.media._pyav import explained
from spdl_nodes.media._reorder import Reorder

#: These store no time of showing.
UNTIMED = ("avi", "asf")
#: FFmpeg cannot tell the times of these codecs' frames there. It works out those of older ones.
ONLY_COUNTED = ("h264", "hevc")
#: Codecs that may be read back under another name.
_SAME_CODEC = {"mp1": "mp3", "mp2": "mp3", "mpeg1video": "mpeg2video", "pcm_dvd": "pcm_s16be"}
#: WAV keeps no bounds between packets, and these have none of their own. Some would still decode.
_NOT_IN_WAV = ("aac", "vorbis")
#: These formats need a stream's header among its packets, where the filter puts it.
_HEADERS_IN_STREAM = ("avi", "mpeg", "mpegts", "vob")
_HEADER_FILTERS = {"h264": "h264_mp4toannexb", "hevc": "hevc_mp4toannexb", "mpeg4": "dump_extra"}


class Described(NamedTuple):
    #: "video", "audio", or another of FFmpeg's types of stream.
    kind: str
    codec: str
    #: Where it comes from, like "stream 1 of 'a.ogg'".
    origin: str
    #: What `header_filter` gives for it.
    header_filter: str | None = None

    def __str__(self) -> str:
        return f"{self.codec} {self.kind} ({self.origin})"


def header_filter(codec: str, extradata: bytes | None) -> str | None:
    """Return the filter that moves a copied stream's header among its packets, if it is apart."""
    is_apart = extradata and (codec == "mpeg4" or extradata[0] == 1)  # Annex B starts with 0.
    return _HEADER_FILTERS.get(codec) if is_apart else None


class Muxer:
    """Its errors are `ValueError`s, but for those of the disk."""

    def __init__(self, av: Any, output: Output, format: str, options: Mapping[str, str]) -> None:
        self._av, self._output, self._format = av, output, format
        with explained(av, f"cannot write {output.name} as {format}"):
            self.container = av.open(
                output.path,
                "w",
                format,
                container_options=dict(options),
                metadata_errors="surrogateescape",
            )
        self._streams: list[Described] = []
        self._written: set[int] = set()
        self._reorders: dict[int, Reorder] = {}

    def add(self, described: Described, make: Callable[[Any], Any]) -> Any:
        """Return the stream that `make` adds to the container."""
        if self._format in ("wav", "w64") and described.codec in _NOT_IN_WAV:
            raise self._refusal([described], UNREADABLE)
        try:
            stream = make(self.container)
        except ValueError as error:
            if "does not support" not in str(error):
                raise
            raise self._refusal([described], "the format does not support it") from error
        self._streams.append(described)
        return stream

    @property
    def keeps_times(self) -> bool:
        is_bare = self.container.format.flags & self._av.format.Flags.no_timestamps.value
        return self._format not in UNTIMED and not is_bare

    def find_times(self, stream: Any, decoder: Any, delay: int) -> None:
        """The stream's packets have a `dts`, and no `pts` that can be trusted."""
        self._reorders[stream.index] = Reorder(self._av, decoder, delay)

    def mux(self, packet: Any) -> None:
        index = packet.stream.index
        if not self._written:
            with self._refusing(self._streams, "the codec, the number of streams or an option"):
                self.container.start_encoding()
        self._written.add(index)
        self._mux(index, packet)

    def close(self) -> None:
        with explained(self._av, f"cannot finish {self._output.name}"), self.container:
            for index in self._reorders:
                self._mux(index, None)
        wanted = [self._streams[index] for index in sorted(self._written)]
        if any(is_in_doubt(self._format, each.codec) for each in wanted):
            self._read_back([each for each in wanted if each.kind in ("video", "audio")])

    def abandon(self) -> None:
        with suppress(self._av.FFmpegError):
            self.container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self.abandon()

    def _mux(self, index: int, packet: Any) -> None:
        reorder = self._reorders.get(index)
        try:
            self.container.mux(list(reorder.push(packet)) if reorder else packet)
        except self._av.FFmpegError:
            # The muxer holds packets back, so the one that fails may be of any stream.
            with self._refusing(self._streams, "the packets or their timestamps"):
                raise

    @contextmanager
    def _refusing(self, streams: list[Described], what: str) -> Iterator[None]:
        try:
            with explained(self._av, f"FFmpeg refuses {what}", _Refused):
                yield
        except _Refused as error:
            raise self._refusal(streams, str(error)) from error.__cause__

    def _read_back(self, wanted: list[Described]) -> None:
        try:
            reader = self._av.open(
                self._output.path, "r", LAX_MUXERS.get(self._format), metadata_errors="ignore"
            )
        except self._av.FFmpegError:
            lost = wanted
        else:
            with reader:
                found = _readable(self._av, reader)
            lost = [each for each in wanted if not _take(found, each)]
        if lost:
            raise self._refusal(lost, UNREADABLE)

    def _refusal(self, streams: list[Described], cause: str) -> ValueError:
        error = cannot_carry(self._output, self._format, " and ".join(map(str, streams)), cause)
        names = [each.header_filter for each in streams if each.header_filter]
        if names and self._format in _HEADERS_IN_STREAM:
            return ValueError(f"{error}. This video may only need the bitstream filter {names[0]}")
        return error


class _Refused(Exception):
    pass


def _readable(av: Any, reader: Any) -> list[str]:
    """Return the codecs of the streams, but for those that give errors and never a frame."""
    streams = [*reader.streams.video, *reader.streams.audio]
    waiting = {each.index for each in streams if each.codec_context}
    failed: set[int] = set()
    with suppress(av.FFmpegError, IndexError):  # The latter is for a stream that appears late.
        for packet in reader.demux(streams) if waiting else ():
            if (index := packet.stream.index) in waiting:
                try:
                    if packet.decode():
                        waiting.remove(index)
                except av.FFmpegError:
                    failed.add(index)
            if not waiting:
                break
    return [
        each.codec_context.codec.canonical_name
        for each in streams
        if each.codec_context and each.index not in waiting & failed
    ]


def _take(found: list[str], wanted: Described) -> bool:
    for codec in found:
        if _SAME_CODEC.get(codec, codec) == _SAME_CODEC.get(wanted.codec, wanted.codec):
            found.remove(codec)
            return True
    return False
