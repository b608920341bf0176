"""Lets `.fields` decode a file's images from their numbers alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes import vision as V
from spdl_nodes.beton._image_field import RAW
from spdl_nodes.ffcv._storage import SMALL_PIXELS, Blobs
from spdl_nodes.ffcv.pipeline._draws import sample_seeds
from spdl_nodes.io import FormatError, _native_image
from spdl_nodes.nodes.fields.protocol import Decoder, SampleOperation
from spdl_nodes.vision._fusion import ImageDecoder


class StoredImages(Decoder):
    """Its values are sample numbers, and its batches are `(N, H, W, 3)`."""

    def __init__(
        self,
        storage: Blobs,
        entries: NDArray[Any],
        operations: Sequence[SampleOperation],
        shape: tuple[int, ...] | None,
    ) -> None:
        self._storage, self._entries = storage, entries
        self._decoder = cast(ImageDecoder, V.Decode._fuse(operations))
        self.shape, self.dtype = shape, self._decoder.dtype

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        images = self._storage.images(self._entries, values)
        # The file's checks have covered what the decoder's own would, at a cost for each sample.
        pipeline, seeds = self._decoder.pipeline, np.ascontiguousarray(seeds)
        if not _native_image.decode_into(pipeline, tuple(images), seeds, out):
            return {}
        errors = self._decoder.decode_into(images, seeds, out)
        return {row: self._named(error, values[row]) for row, error in errors.items()}

    def decode(self, value: Any, seed: int) -> NDArray[Any]:
        try:
            return self._decoder.decode(self._storage.images(self._entries, [value])[0], seed)
        except FormatError as error:
            raise self._named(error, value) from None

    def decode_batch(self, ids: NDArray[np.int64], out: NDArray[Any], *_: Any) -> NDArray[Any]:
        """The same as a decoder's code."""
        for error in self.decode_into(ids.tolist(), sample_seeds(len(ids)), out).values():
            raise error
        return out

    @property
    def is_light(self) -> bool:
        """Whether an image takes less time than handing it to a worker would."""
        entries, shape = self._entries, self.shape
        if shape is None or shape[0] * shape[1] > SMALL_PIXELS or (entries["mode"] != RAW).any():
            return False
        return int(entries["height"].max()) * int(entries["width"].max()) <= SMALL_PIXELS

    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(batch)

    def _named(self, error: Exception, sample: int) -> Exception:
        if not isinstance(error, FormatError):
            return error
        return FormatError(f"{self._storage.path}: sample {sample} is damaged. {error}")


@dataclass(frozen=True, eq=False)
class DecodeStored(SampleOperation):
    images: StoredImages

    draws = _decodes = True

    @classmethod
    def _fuse(cls, operations: Sequence[SampleOperation]) -> Decoder:
        (only,) = operations
        assert isinstance(only, DecodeStored)
        return only.images
