"""Opens WAV and FLAC with our own readers, which also know best whether one is cut off."""

from spdl_nodes.io import FormatError
from spdl_nodes.io._buffers import map_file
from spdl_nodes.media._audio_headers import Header, read_header, refuse_missing_end
from spdl_nodes.media._audio_recording import Flac, Recording, Wav
from spdl_nodes.media._source import Source

#: A larger file-like or remote file is left to FFmpeg, which reads only the part that it needs.
_READ_WHOLE = 32 << 20


def refuse_incomplete(source: Source) -> None:
    """Raise `FormatError` if a file of any format is shorter than it says."""
    header = read_header(source, allow_truncated=False)
    if not open_native(source, header, whole=False):
        refuse_missing_end(source, header)


def open_native(source: Source, header: Header, whole: bool) -> Recording | None:
    if header.kind not in ("wav", "flac") or source.is_forced:
        return None
    content, mapping = source.content, None
    if isinstance(content, str):
        data = mapping = map_file(content)
    elif isinstance(content, memoryview) or whole or source.size <= _READ_WHOLE:
        data = memoryview(source.read_at(0, source.size))
    else:
        return None
    recording = _wav(source, data, header) if header.kind == "wav" else _flac(source, data, header)
    # A file that cannot be mapped has been read instead.
    if recording is not None and mapping is not None and not isinstance(mapping.obj, bytes):
        recording.mapping = mapping
    return recording


def _wav(source: Source, data: memoryview, header: Header) -> Wav | None:
    try:
        return Wav(source.name, data, header.allows_truncated)
    except FormatError as error:
        if "torchcodec" in str(error):  # It is compressed.
            return None
        raise FormatError(f"{source.name}: {error}") from None


def _flac(source: Source, data: memoryview, header: Header) -> Flac | None:
    try:
        return Flac.open(source.name, data[header.start :])
    except FormatError:
        if header.allows_truncated:
            return None
        raise
