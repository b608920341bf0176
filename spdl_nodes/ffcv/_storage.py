"""One file's blobs, for decoders that take a batch's sample numbers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from spdl_nodes.beton._files import BetonFiles
from spdl_nodes.beton._image_field import RAW
from spdl_nodes.io import FormatError
from spdl_nodes.io._buffers import map_file

#: Up to here, Python's work for a raw image would outweigh the work on its pixels.
SMALL_PIXELS = 48 * 48


class Blobs:
    """What a decoder gets as its `storage_state`."""

    def __init__(self, files: BetonFiles, maps_images: bool) -> None:
        self._files, self._maps_images = files, maps_images
        self.path = files.locations[0].name
        self._blobs = files.contents(0).blobs

    @cached_property
    def data(self) -> NDArray[np.uint8]:
        """The whole file, mapped."""
        data = np.frombuffer(map_file(self.path), np.uint8)
        self.check()
        return data

    def check(self) -> None:
        """Raise if the file has changed, as reading a mapping beyond its end is fatal."""
        self._files.read_spans(0, [])

    def read(self, pointer: Any, storage_state: Any = None) -> NDArray[np.uint8]:
        (size,) = self._sizes(np.array([pointer]).ravel())
        return self.data[int(pointer) : int(pointer) + size]

    def gather(self, pointers: NDArray[Any], size: int) -> NDArray[np.uint8]:
        """Copy blobs of one size in one call, where a loop would hold the GIL for each."""
        self.check()
        rows: NDArray[np.uint8] = sliding_window_view(self.data, size)[pointers]
        return rows

    def images(self, entries: NDArray[Any], samples: Sequence[int]) -> list[Any]:
        """Return a JPEG's bytes or an array of pixels for each sample."""
        chosen = entries[samples]
        mode, width, height, _ = chosen[0].item()
        is_alike = (
            (chosen["mode"] == mode) & (chosen["width"] == width) & (chosen["height"] == height)
        )
        if self._maps_images and mode == RAW and height * width <= SMALL_PIXELS and is_alike.all():
            copies = self.gather(chosen["data_ptr"], height * width * 3)  # Cheaper than views.
            return list(copies.reshape(-1, height, width, 3))
        rows = chosen.tolist()
        is_read = (chosen["mode"] != RAW) | (not self._maps_images)
        pointers = chosen["data_ptr"][is_read]
        spans = list(zip(pointers.tolist(), self._sizes(pointers), strict=True))
        parts = iter(self._files.read_spans(0, spans))
        if self._maps_images:
            return [
                np.ndarray((height, width, 3), np.uint8, self.data, pointer)
                if mode == RAW
                else next(parts)
                for mode, width, height, pointer in rows
            ]
        return [
            np.ndarray((height, width, 3), np.uint8, part) if mode == RAW else part
            for (mode, width, height, _), part in zip(rows, parts, strict=True)
        ]

    @cached_property
    def _by_pointer(self) -> NDArray[np.int64]:
        return np.ascontiguousarray(self._blobs[np.argsort(self._blobs[:, 0], kind="stable"), :2].T)

    def _sizes(self, pointers: NDArray[Any]) -> list[int]:
        if not len(pointers):
            return []
        (known, sizes), wanted = self._by_pointer, pointers.astype(np.int64)
        at = np.searchsorted(known, wanted)
        if at.max() == len(known) or (known[at] != wanted).any():
            raise FormatError(f"{self.path}: its allocation table lacks a pointer of {wanted}")
        found: list[int] = sizes[at].tolist()
        return found
