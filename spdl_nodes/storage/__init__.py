"""Local and remote files behind one interface. It knows no node, and does not import torch.

Build a `Storage` from a reader's options, `expand` what the user gave into `Location`s, and `open`
each as a `Stream`. docs/storage.md describes what users see.
"""

from spdl_nodes.storage.errors import DownloadError, ObjectChanged
from spdl_nodes.storage.listing import Paths, expand, walk
from spdl_nodes.storage.location import Location, RemoteFile
from spdl_nodes.storage.options import Storage, StorageOptions
from spdl_nodes.storage.stream import Stream
from spdl_nodes.storage.urls import is_url, redact

__all__ = [
    "DownloadError",
    "Location",
    "ObjectChanged",
    "Paths",
    "RemoteFile",
    "Storage",
    "StorageOptions",
    "Stream",
    "expand",
    "is_url",
    "redact",
    "walk",
]
