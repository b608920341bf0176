"""Lets `.fields` decode a file's images from their numbers alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes import vision as V
from spdl_nodes.ffcv._storage import Storage
from spdl_nodes.io import FormatError
from spdl_nodes.nodes.field_protocol import Decoder, SampleOperation


class StoredImages(Decoder):
    """Its values are sample numbers, and its batches are `(N, H, W, 3)`."""

    def __init__(
        self,
        storage: Storage,
        entries: NDArray[Any],
        operations: Sequence[SampleOperation],
        shape: tuple[int, ...] | None,
    ) -> None:
        self._storage, self._entries = storage, entries
        self._decoder = V.Decode.fuse(operations)
        self.shape, self.dtype = shape, self._decoder.dtype

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        images = self._storage.images(self._entries, values)
        errors = self._decoder.decode_into(images, seeds, out)
        return {row: self._named(error, values[row]) for row, error in errors.items()}

    def decode(self, value: Any, seed: int) -> NDArray[Any]:
        try:
            return self._decoder.decode(self._storage.images(self._entries, [value])[0], seed)
        except FormatError as error:
            raise self._named(error, value) from None

    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(batch)

    def _named(self, error: Exception, sample: int) -> Exception:
        if not isinstance(error, FormatError):
            return error
        return FormatError(f"{self._storage.path}: sample {sample} is damaged. {error}")


@dataclass(frozen=True, eq=False)
class DecodeStored(SampleOperation):
    images: StoredImages

    draws = decodes = True

    @classmethod
    def fuse(cls, operations: Sequence[SampleOperation]) -> Decoder:
        (only,) = operations
        assert isinstance(only, DecodeStored)
        return only.images
