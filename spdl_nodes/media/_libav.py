"""Finds the libavcodec that native code decodes with."""

import ctypes
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from spdl_nodes.io import _native_image


@cache
def newest_library() -> int | None:
    """Return a `dlopen` handle, or None if no release is one whose structures we know.

    H.264 and HEVC fix every bit of a sound file's frames, but later releases are quicker.
    """
    return max(filter(_native_image.libav_version, libraries()), key=_major, default=None)


@cache
def torchcodec_library() -> int | None:
    """Return the handle of the one that torchcodec decodes with."""
    import torchcodec

    return _opened(getattr(torchcodec, "core_library_path", None))


def libraries() -> list[int]:
    """Return torchcodec's, and then the one in PyAV's wheel. PyAV itself is not imported."""
    handles = [torchcodec_library()]
    with suppress(ImportError, ValueError):  # Something else stands in `sys.modules` for it.
        if (spec := find_spec("av")) and spec.origin:
            handles += map(
                _opened, Path(spec.origin).parent.parent.glob("av.libs/libavcodec-*.so.*")
            )
    return list(filter(None, handles))


def _opened(path: str | Path | None) -> int | None:
    with suppress(OSError):
        return ctypes.CDLL(str(path))._handle if path else None
    return None


def _major(library: int) -> int:
    return _native_image.libav_version(library) >> 16
