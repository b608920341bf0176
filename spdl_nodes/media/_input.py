"""A file with the demuxer or the decoder that is to read it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from spdl_nodes.engine.errors import describe
from spdl_nodes.io._extras import require

_PCM = re.compile(r"[suf]\d+([lb]e)?|alaw|mulaw")
#: The demuxers of the files whose first bytes we read ourselves.
_KNOWN = ("mp4", "mov", "matroska", "webm", "avi", "mpegts", "wav", "aiff", "ogg", "mp3", "flac")


class NamedDemuxer(NamedTuple):
    format: str | None
    options: dict[str, str]

    @property
    def is_pcm(self) -> bool:
        return _PCM.fullmatch(self.format or "") is not None

    @property
    def has_known_header(self) -> bool:
        """If not, bytes that look like a magic number do so by chance."""
        return self.format is None or self.format in _KNOWN


class NamedDecoder(NamedTuple):
    decoder: str
    #: "audio" or "video".
    kind: str
    options: dict[str, str]


class Input:
    """A file with the FFmpeg demuxer or decoder that is to read it. Needs the `av` extra.

        raw = media.Input("call.pcm", "s16le", {"sample_rate": 8000, "ch_layout": "mono"})
        audio = media.load_audio(raw)

    Whatever takes a media file takes one of these. It opens nothing itself, and pickles if `src`
    does.

    Args:
        src: A path, URL, `sn.File`, buffer or binary file object.
        format: A name from `ffmpeg -demuxers`, for a file that cannot be recognised.
        options: The demuxer's. Bare PCM needs `sample_rate` and `ch_layout`, and "rawvideo" needs
            `video_size`, `pixel_format` and `framerate`.
        decoder: A name from `ffmpeg -decoders`. It decodes the streams of its own kind, audio or
            video, on the CPU.
        decoder_options: That decoder's, like `{"threads": 4}`.
    """

    def __init__(
        self,
        src: Any,
        format: str | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        decoder: str | None = None,
        decoder_options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(src, Input):
            raise TypeError(f"src must be a file, got {src!r}; give one Input all the arguments")
        if decoder is None and decoder_options:
            raise ValueError("decoder_options are a decoder's own, so name it with decoder=")
        av = require("av", "av", "media.Input")
        self._src = src
        self._demuxing = None if format is None and not options else _demuxing(av, format, options)
        self._decoding = None if decoder is None else _decoding(av, decoder, decoder_options)

    def __repr__(self) -> str:
        names = [repr(each[0]) for each in (self._demuxing, self._decoding) if each and each[0]]
        return f"Input({', '.join([f'<{type(self._src).__name__}>', *names])})"


def as_options(options: Mapping[str, Any] | None) -> dict[str, str]:
    if not isinstance(options, Mapping | None):
        raise TypeError(f"FFmpeg's options must be a dict, got {describe(options)}")
    return {str(key): str(value) for key, value in (options or {}).items()}


def _demuxing(av: Any, format: str | None, options: Mapping[str, Any] | None) -> NamedDemuxer:
    if format is not None and not _reads_files(av, format):
        raise ValueError(
            f"format must be a demuxer that reads a file, like 's16le', got {describe(format)}"
        )
    demuxing = NamedDemuxer(format, as_options(options))
    needed = ["sample_rate", "ch_layout"] if demuxing.is_pcm else []
    if format == "rawvideo":
        needed = ["video_size", "pixel_format", "framerate"]
    # FFmpeg would ignore a misspelt option, and guess.
    if not demuxing.options.keys() >= set(needed):
        raise ValueError(
            f"{format} has no header, so options must give {needed}, got {list(demuxing.options)}"
        )
    return demuxing


def _reads_files(av: Any, format: str) -> bool:
    """Devices and the like would ignore the file."""
    try:
        demuxer = av.ContainerFormat(format, "r")
    except (ValueError, TypeError):
        return False
    return demuxer.is_input and not demuxer.no_file


def _decoding(av: Any, decoder: str, options: Mapping[str, Any] | None) -> NamedDecoder:
    try:
        context = av.CodecContext.create(decoder, "r")
    except (ValueError, TypeError):
        context = None
    if context is None or context.type not in ("audio", "video"):
        raise ValueError(
            f"decoder must be an audio or video decoder in PyAV's FFmpeg, got {describe(decoder)}"
        )
    supported, given = context.supported_options, as_options(options)
    if unknown := given.keys() - {each.name for each in (*supported.generic, *supported.private)}:
        raise ValueError(f"{decoder} has no option {min(unknown)!r}")
    return NamedDecoder(decoder, context.type, given)
