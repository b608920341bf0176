"""Bytes to arrays: plain functions, usable without nodes."""

from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._file import File
from spdl_nodes.io._image import decode_image
from spdl_nodes.io._numpy import load_npy, load_npz
from spdl_nodes.io._nv12 import nv12_to_rgb
from spdl_nodes.io._tar import iter_tar
from spdl_nodes.io._tfrecord import iter_tfrecord, parse_example
from spdl_nodes.io._wav import WavHeader, load_wav, parse_wav

__all__ = [
    "File",
    "FormatError",
    "WavHeader",
    "decode_image",
    "iter_tar",
    "iter_tfrecord",
    "load_npy",
    "load_npz",
    "load_wav",
    "nv12_to_rgb",
    "parse_example",
    "parse_wav",
]
