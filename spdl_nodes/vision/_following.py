"""Masks and boxes, which go through the geometry that another field's image goes through."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes.io._errors import FormatError
from spdl_nodes.io._image_inputs import sample_name
from spdl_nodes.io._image_masks import read_mask
from spdl_nodes.nodes.fields.protocol import Decoder, Following
from spdl_nodes.vision._arguments import check_integers, check_numbers
from spdl_nodes.vision._fusion import ImageDecoder

_ID_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in ("uint8", "int16", "int32", "int64")
}
#: Ids move as pixels of up to four bytes.
_MOVING_TYPES = [np.iinfo(name) for name in ("uint8", "int16", "uint16", "int32", "uint32")]

#: From each format to (left, top, right, bottom).
_TO_CORNERS: dict[str, NDArray[Any]] = {
    "XYXY": np.eye(4),
    "XYWH": np.kron([[1, 1], [0, 1]], np.eye(2)),
    "CXCYWH": np.kron([[1, 1], [-0.5, 0.5]], np.eye(2)),
}


def _check_like(like: Any) -> None:
    if not isinstance(like, str):
        raise TypeError(f"like must be the name of an image field, got {like!r}")


@dataclass(frozen=True)
class Mask(Following):
    """Take a mask through another field's crops, resizes, flips and warps, by nearest neighbour.

    A file's ids are kept as stored: palette indices, or grey of up to 16 bits. The batch is
    `(N, H, W)`.

        node.fields(image=[V.RandomResizedCrop(512)], mask=[V.Mask(like="image", fill=255)])

    Args:
        like: The image's field. The mask must have that image's size.
        fill: The id for what padding or a warp uncovers.
        dtype: `torch.int64`, `torch.int32`, `torch.int16` or `torch.uint8`.
    """

    like: str = "image"
    fill: int = 0
    dtype: torch.dtype = torch.int64

    def __post_init__(self) -> None:
        _check_like(self.like)
        if not isinstance(self.dtype, torch.dtype) or self.dtype not in _ID_TYPES:
            raise ValueError(f"dtype must be one of {tuple(_ID_TYPES)}, got {self.dtype!r}")
        limits = torch.iinfo(torch.int32 if self.dtype == torch.int64 else self.dtype)
        (fill,) = check_integers("fill", self.fill, (1,), limits.min, limits.max)
        object.__setattr__(self, "fill", fill)

    def _follow(self, leader: Decoder) -> Decoder:
        return _MaskDecoder(self, leader)


@dataclass(frozen=True)
class Boxes(Following):
    """Take bounding boxes through another field's geometry, and clip them to the image.

    A sample holds `(K, 4)` numbers, in pixels. Further columns, such as a label, stay with their
    box. The batch is a list of float32 tensors.

        node.fields(image=[V.RandomResizedCrop(512)], boxes=[V.Boxes(like="image")])

    Args:
        like: The image's field.
        format: `"XYXY"`, `"XYWH"` or `"CXCYWH"`, or torchvision's `BoundingBoxFormat`. It is the
            result's too.
        min_size: Drop the rows whose box ends up with a shorter side than this. With None, every
            row stays, in step with other fields, and a box that is cut away becomes four zeros.
    """

    like: str = "image"
    format: str | Enum = "XYXY"
    min_size: float | None = None

    def __post_init__(self) -> None:
        _check_like(self.like)
        name = _format_name(self.format)
        if name not in _TO_CORNERS:
            raise ValueError(f"format must be one of {tuple(_TO_CORNERS)}, got {self.format!r}")
        object.__setattr__(self, "format", name)
        if self.min_size is not None:
            (min_size,) = check_numbers("min_size", self.min_size, (1,))
            if min_size <= 0:
                raise ValueError(f"min_size must be above zero or None, got {self.min_size!r}")
            object.__setattr__(self, "min_size", min_size)

    def _follow(self, leader: Decoder) -> Decoder:
        return _BoxDecoder(self, leader)


def _format_name(format: Any) -> str:
    return str(format.value if isinstance(format, Enum) else format).upper()


class _Follower(Decoder):
    """Its values are pairs: its own, and the leader's."""

    def __init__(self, operation: Following, leader: Decoder) -> None:
        if not isinstance(leader, ImageDecoder):
            raise TypeError(
                f"{operation!r} needs the field {operation.like!r} to be decoded by the image "
                "operations of spdl_nodes.vision"
            )
        self._pipeline = leader.pipeline
        self.shape = None

    def decode_into(
        self, values: Sequence[Any], seeds: NDArray[np.uint64], out: NDArray[Any]
    ) -> dict[int, Exception]:
        errors = {}
        for row, (own, image) in enumerate(values):
            try:
                out[row] = self._move(own, image, int(seeds[row]))
            except Exception as error:
                errors[row] = error
        return errors

    def decode(self, value: Any, seed: int) -> NDArray[Any]:
        own, image = value
        return self._move(own, image, int(seed)).astype(self.dtype, copy=False)

    def as_tensor(self, batch: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(batch)

    @abstractmethod
    def _move(self, own: Any, image: Any, seed: int) -> NDArray[Any]:
        """Return the result, in a type whose values fit in `dtype`."""


class _MaskDecoder(_Follower):
    def __init__(self, mask: Mask, leader: Decoder) -> None:
        super().__init__(mask, leader)
        self._mask = mask
        self.shape = leader.shape and leader.shape[:2]
        self.dtype = _ID_TYPES[mask.dtype]

    def _move(self, own: Any, image: Any, seed: int) -> NDArray[Any]:
        size = self._pipeline.measure(image)
        try:
            ids = read_mask(own, self._pipeline.exif, self._pipeline.max_pixels)
            if ids.ndim == 3 and len(ids) == 1:
                ids = ids[0]
            if (
                ids.ndim == 3
                and ids.shape[:2] == size != ids.shape[1:]
                and ids.shape[2] in (1, 3, 4)
            ):
                ids = _grey(ids)
            if ids.shape[-2:] != size:
                raise FormatError(
                    f"its shape is {ids.shape}, but the image's (height, width) is {size}; a mask "
                    "must match its image" + (", upright" if self._pipeline.exif else "")
                )
            if ids.ndim > 2:
                raise FormatError(
                    f"it has {len(ids)} planes; merge them into one (H, W) map of ids in a .map()"
                )
            ids = self._narrowed(ids)
        except FormatError as error:
            message = f"Cannot use {sample_name(own, 'mask')} as a mask: {error}"
            raise FormatError(message) from error.__cause__
        return self._pipeline.follow_mask(ids, self._mask.fill, seed)

    def _narrowed(self, ids: NDArray[Any]) -> NDArray[Any]:
        """Return the ids in the smallest type that holds them and the fill."""
        low, high = min(int(ids.min()), self._mask.fill), max(int(ids.max()), self._mask.fill)
        wanted = np.iinfo(self.dtype)
        if low < wanted.min or high > wanted.max:
            raise FormatError(
                f"its ids, from {ids.min()} to {ids.max()}, do not fit in {self._mask.dtype}; "
                "give Mask a wider dtype"
            )
        for limits in _MOVING_TYPES:
            if limits.min <= low and high <= limits.max:
                return ids.astype(limits.dtype, copy=False)
        raise FormatError(f"its ids, from {low} to {high}, need over 32 bits; renumber them")


def _grey(pixels: NDArray[Any]) -> NDArray[Any]:
    if (pixels[:, :, :3] != pixels[:, :, :1]).any():
        raise FormatError(
            "its pixels are colours, not ids; turn them into ids in a .map(). An RGBImageField "
            "makes colours of a palette, so write a .beton's masks to a BytesField"
        )
    return np.ascontiguousarray(pixels[:, :, 0])


class _BoxDecoder(_Follower):
    stacks = False

    def __init__(self, boxes: Boxes, leader: Decoder) -> None:
        super().__init__(boxes, leader)
        self._boxes = boxes
        self._to_corners = _TO_CORNERS[str(boxes.format)]
        self._from_corners = np.linalg.inv(self._to_corners)
        self.dtype = np.dtype(np.float32)

    def _move(self, own: Any, image: Any, seed: int) -> NDArray[Any]:
        size = self._pipeline.measure(image)
        rows = self._read(own, size)
        corners = np.ascontiguousarray(rows[:, :4] @ self._to_corners)
        if not np.isfinite(corners).all() or (corners[:, 2:] < corners[:, :2]).any():
            raise ValueError(
                f"Boxes in the format {self._boxes.format} must be finite and have no negative "
                f"side, unlike some of {rows[:8, :4].tolist()}; check format="
            )
        if min(size) > 1 and rows[:, :4].max(initial=0) <= 1 and (rows[:, :4] % 1).any():
            warnings.warn(
                "V.Boxes takes pixels, but a sample's boxes all lie within 0 to 1; if they are "
                "shares of the image's size, as YOLO's are, scale them in a .map() first",
                stacklevel=1,
            )
        self._pipeline.follow_boxes(corners, size, seed)
        rows[:, :4] = corners @ self._from_corners
        if self._boxes.min_size is None:
            return rows
        kept: NDArray[Any] = rows[(corners[:, 2:] - corners[:, :2]).min(1) >= self._boxes.min_size]
        return kept

    def _read(self, value: Any, size: tuple[int, int]) -> NDArray[np.float64]:
        if isinstance(value, torch.Tensor):
            # torchvision's BoundingBoxes say what they are.
            form = _format_name(getattr(value, "format", self._boxes.format))
            canvas = tuple(getattr(value, "canvas_size", size))
            if (form, canvas) != (self._boxes.format, size):
                raise ValueError(
                    f"these boxes are {form} on a canvas of {canvas}, but {self._boxes!r} was "
                    f"asked for, on an image of {size}"
                )
            value = value.double().numpy(force=True)
        rows = np.array(value) if isinstance(value, np.ndarray | list | tuple) else None
        if rows is None or rows.dtype.kind not in "iuf":
            raise TypeError(
                f"Boxes takes numbers in a list, an array or a tensor, got {value!r:.100}; "
                "parse them in a .map() first"
            )
        rows = rows.reshape(0, 4) if rows.shape == (0,) else np.atleast_2d(rows)
        if rows.ndim != 2 or rows.shape[1] < 4:
            raise ValueError(f"Boxes must be (K, 4) or have more columns, got {rows.shape}")
        if (np.abs(rows[:, 4:]) > 2**24).any():
            raise ValueError(
                "a column after the box is over 2**24, where float32 rounds whole numbers; "
                "keep it in a field of its own"
            )
        return rows.astype(np.float64)
