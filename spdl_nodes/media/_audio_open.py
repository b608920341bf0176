"""Chooses how a file's audio is read: by our own WAV and FLAC readers, or by FFmpeg."""

from typing import Literal

from spdl_nodes.media._audio_direct import Mp3, decode_head
from spdl_nodes.media._audio_ffmpeg import Streamed
from spdl_nodes.media._audio_headers import read_header, refuse_missing_end
from spdl_nodes.media._audio_mp3 import decode_mp3
from spdl_nodes.media._audio_native import open_native
from spdl_nodes.media._audio_recording import Recording
from spdl_nodes.media._source import Source

#: Up to this duration, a file that cannot seek is held in memory rather than decoded twice.
_HELD_SECONDS = 120


def open_recording(
    source: Source,
    stream: int | None,
    use: Literal["whole", "window", "stream"],
    *,
    until: float | None = None,
    exact: bool = True,
    allow_truncated: bool = False,
) -> Recording:
    """A window may promise that nothing after the time `until` is going to be read."""
    header = read_header(source, allow_truncated)
    if not stream and (own := open_native(source, header, use == "whole")):
        return own
    refuse_missing_end(source, header)
    if source.is_forced:
        return Streamed(source, header, stream, exact)
    direct: Recording | None = None
    if use == "whole":
        direct = None if stream else decode_mp3(source, header)
        direct = direct or decode_head(source, header, stream, None)
    elif use == "window" and header.kind == "mpeg" and not stream:
        direct = Mp3.open(source, header)
    elif until is not None and until <= _HELD_SECONDS and exact and not header.counts_samples:
        direct = decode_head(source, header, stream, until)
    return direct or Streamed(source, header, stream, exact)


def open_to_crop(source: Source, stream: int | None, seconds: float, exact: bool) -> Recording:
    """Open for `length()` and one read of `seconds`, by whichever way decodes less."""
    recording = open_recording(source, stream, "window", exact=exact)
    if isinstance(recording, Streamed):
        # Finding the end and warming up cost some seconds too.
        worth_holding = 1.3 * (seconds + 3) if recording.seeks else _HELD_SECONDS
        if 0 < recording.seconds <= worth_holding:
            return open_recording(source, stream, "whole")
    return recording
