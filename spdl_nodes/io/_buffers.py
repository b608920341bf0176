"""Turns what a parser may be given into a flat view of bytes."""

import io
import os
import stat
import sys
from typing import IO, Any

import numpy as np

from spdl_nodes.io import _native_formats as native
from spdl_nodes.io._file import File


def as_bytes(buffer: Any) -> memoryview:
    """Return a flat view of a buffer, an array or a tensor, or the contents of a `File`.

    Only memory that is strided or on a GPU is copied.
    """
    try:
        view = memoryview(buffer)
    except TypeError:
        view = _view_of_other(buffer)
    if view.format == "B" and view.strides == (1,):
        return view
    if "O" in view.format and np.asarray(view).dtype.hasobject:
        raise TypeError("expected a file's bytes, not an array of Python objects; pass one element")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def _view_of_other(value: Any) -> memoryview:
    if isinstance(value, File):
        return memoryview(value.read())
    # Without torch there can be no tensor, so it need not be imported.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return memoryview(value.numpy(force=True))
    fix = "; for a path, pass sn.File(path)" if isinstance(value, str | os.PathLike) else ""
    raise TypeError(
        "expected a file's bytes, as bytes, a memoryview, an mmap, an array or a tensor, "
        f"got {type(value).__name__}{fix}"
    ) from None


def map_file(path: str | os.PathLike[str]) -> memoryview:
    """Map a local file read-only. Unlike an `mmap.mmap`, the result holds no file descriptor.

    The mapping lasts until its last view is gone. What cannot be mapped, such as a pipe, is read.
    """
    with open(path, "rb", buffering=0) as file:
        return map_open_file(file)


def map_open_file(file: IO[bytes]) -> memoryview:
    """`map_file` for a file that stands at its start."""
    status = os.fstat(file.fileno())
    mappable = stat.S_ISREG(status.st_mode) and status.st_size
    mapping = native.map_file(file.fileno(), status.st_size) if mappable else None
    return memoryview(file.read() if mapping is None else mapping)


def buffer_or_descriptor(source: Any) -> memoryview | int:
    """Return what the native indexers take, given a buffer, an open file or its descriptor."""
    if isinstance(source, io.IOBase):
        return source.fileno()
    return source if isinstance(source, int) else as_bytes(source)
