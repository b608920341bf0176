"""Bytes to arrays: plain functions, usable without nodes."""

from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._file import File
from spdl_nodes.io._image import decode_image

__all__ = ["File", "FormatError", "decode_image"]
