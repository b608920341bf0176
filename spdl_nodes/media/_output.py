"""Where encoded media goes. It arrives whole or not at all."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from types import TracebackType
from typing import IO, Any, Self

from spdl_nodes.engine.errors import describe
from spdl_nodes.storage.saving import create_beside, local_destination

#: The extensions that are not the name of FFmpeg's muxer.
_MUXERS = {
    **dict.fromkeys(("mkv", "mka"), "matroska"),
    **dict.fromkeys(("m4a", "m4b"), "ipod"),
    **dict.fromkeys(("ts", "m2ts", "mts"), "mpegts"),
    **dict.fromkeys(("h265", "265"), "hevc"),
    **dict.fromkeys(("wma", "wmv"), "asf"),
    **{"aac": "adts", "aif": "aiff", "m4v": "mp4", "mpg": "mpeg", "264": "h264"},
    **{"y4m": "yuv4mpegpipe"},
}
#: These write more files of their own, or send to the network.
_NOT_ONE_FILE = ("hls", "m3u8", "dash", "mpd", "segment", "image2", "tee", "rtp", "rtsp", "fifo")
#: The muxers that write some codecs which no reader finds again, and their demuxers.
LAX_MUXERS = {
    **{name: name for name in ("mpegts", "flv", "avi", "asf", "nut", "wav", "w64", "caf", "aiff")},
    **dict.fromkeys(("mpeg", "vob", "dvd", "vcd", "svcd"), "mpeg"),
}
UNREADABLE = "it could not be read back"


def format_of(dst: Any, format: str | None) -> str:
    """Return `format`, or the extension of a path or of an open file's name."""
    is_path = isinstance(dst, str | os.PathLike)
    if not is_path and not hasattr(dst, "write"):
        raise TypeError(
            f"the first argument is where to write: a path or a binary file, got {describe(dst)}"
        )
    if format is None:
        name = os.fsdecode(dst) if is_path else getattr(dst, "name", None)
        format = os.path.splitext(name)[1] if isinstance(name, str) else ""
    if not isinstance(format, str) or not (format := format.lower().removeprefix(".")):
        raise ValueError(f"{describe(dst)} has no extension to tell its format; pass format=")
    return format


def muxer_of(dst: Any, format: str | None) -> str:
    if (format := format_of(dst, format)) in _NOT_ONE_FILE:
        raise ValueError(f"the format {format!r} does not make one file; choose another, like mp4")
    return _MUXERS.get(format, format)


class Output:
    """A temporary file, which `commit` renames to a path or copies into a file object."""

    def __init__(self, dst: Any) -> None:
        self._file: IO[bytes]
        if isinstance(dst, str | os.PathLike):
            self._dst: Any = local_destination(dst)
            self.name, self._file = repr(os.fsdecode(dst)), create_beside(self._dst)
        else:
            dst.write(b"")  # One that is closed, or open for text, fails before the work.
            self._dst, self.name = dst, f"the {type(dst).__name__}"
            self._file = tempfile.NamedTemporaryFile(suffix=".partial", delete=False)  # noqa: SIM115
        self.path: str = self._file.name
        #: A write's own failure. An encoder keeps only its text, or nothing.
        self.error: OSError | None = None
        self.discard = weakref.finalize(self, _remove, self._file, os.getpid())

    def write(self, data: Any) -> int:
        return self._watched(self._file.write, data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._watched(self._file.seek, offset, whence)

    def flush(self) -> None:
        self._file.flush()

    def _watched(self, method: Any, *arguments: Any) -> int:
        try:
            return int(method(*arguments))
        except OSError as error:
            self.error = error
            raise

    def commit(self) -> None:
        try:
            if self.error is not None:
                raise self.error
            self._file.close()
            if isinstance(self._dst, str):
                os.replace(self.path, self._dst)
            else:
                with open(self.path, "rb") as file:
                    shutil.copyfileobj(file, self._dst)
        finally:
            self.discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.commit()
        else:
            self.discard()


def is_in_doubt(muxer: str, codec: str) -> bool:
    """Whether only reading the file back can tell that it holds such a stream."""
    return muxer in LAX_MUXERS or (muxer, codec) == ("mov", "rawvideo")


def cannot_carry(output: Output, muxer: str, streams: str, cause: str) -> ValueError:
    usual = "mov or nut" if muxer == "matroska" else "mkv, which takes most codecs"
    return ValueError(
        f"cannot write {streams} to {output.name} as {muxer}: {cause}; choose another format, like "
        f"{usual}, or encode with another codec"
    )


def _remove(file: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # Not a forked worker's copy.
        with suppress(OSError):
            file.close()
        with suppress(FileNotFoundError):
            os.unlink(file.name)
