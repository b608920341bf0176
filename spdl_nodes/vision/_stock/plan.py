"""One image on its way through the fused operations: opened, planned, then rendered natively."""

import io
import os
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, features

from spdl_nodes.io import _native_image
from spdl_nodes.io._image_pipeline import MAX_PIXELS
from spdl_nodes.io._native_image import MAX_SIDE
from spdl_nodes.vision._arguments import Adjustment


class Arithmetic(IntEnum):
    """Whose bytes a resize gives. The native module knows these by number."""

    PILLOW = 0
    OLDER_PILLOW = 1
    TORCH = 2


class Border(NamedTuple):
    #: A position in `PADDING_MODES`.
    mode: int = 0
    fill: tuple[int, ...] = (0, 0, 0)


_BLACK = Border()
#: Not worth opening twice. Pillow goes by content, so a JPEG with such a name still loads.
_NOT_JPEG = (".png", ".webp", ".bmp", ".ppm", ".pgm", ".tif", ".tiff")


@cache
def pillow_arithmetic() -> Arithmetic:
    """From release 13 on, Pillow resizes a tall image's height first, which rounds differently."""
    tall, resample = noise(40, 6), Image.Resampling.BILINEAR
    width_first = tall.resize((5, 40), resample).resize((5, 9), resample)
    is_older = tall.resize((5, 9), resample) == width_first
    return Arithmetic.OLDER_PILLOW if is_older else Arithmetic.PILLOW


@cache
def _pillow_has_our_libjpeg() -> bool:
    """The IJG's libjpeg, which some builds of Pillow use, gives other colours."""
    return bool(features.check_feature("libjpeg_turbo"))


def noise(height: int, width: int) -> Image.Image:
    return Image.frombytes(
        "RGB", (width, height), np.random.default_rng(0).bytes(height * width * 3)
    )


def _max_pixels() -> int:
    """Above this, Pillow warns or refuses, so it must be the one to do the work."""
    limit = Image.MAX_IMAGE_PIXELS
    return MAX_PIXELS if limit is None else int(min(limit, MAX_PIXELS))


class Plan:
    """An image, and the steps that are still to be carried out on it."""

    def __init__(self, path: Any, loader: Any) -> None:
        """Raise what `loader(path)` would, so that a bad file fails before anything is drawn."""
        self._path, self._loader = path, loader
        self._steps: list[tuple[Any, ...]] = []
        #: (top, left, height, width, values), to be written over the finished tensor.
        self.erasures: list[tuple[Any, ...]] = []
        self._max_pixels = _max_pixels()
        self._keeps_info = True
        self._jpeg: object = None
        self._image: Any = None
        self._header = b""
        self._info: dict[Any, Any] | None = None
        if not self._open_natively():
            self._image = loader(path)
            self._info = self._image.info
            self.width, self.height = self._image.size

    def _open_natively(self) -> bool:
        path = os.fspath(self._path) if isinstance(self._path, os.PathLike) else self._path
        if not isinstance(path, str) or path.endswith(_NOT_JPEG) or not _pillow_has_our_libjpeg():
            return False
        opened = _native_image.open_jpeg(path, self._max_pixels)
        if opened is None:
            return False
        jpeg, self.height, self.width, self._header, has_metadata = opened
        if has_metadata:  # Pillow refuses some files over their metadata alone.
            try:
                self._info = self._read_info()
            except Exception:
                return False
        self._jpeg = jpeg
        return True

    def _read_info(self) -> dict[Any, Any]:
        return Image.open(io.BytesIO(self._header)).info

    @property
    def is_decoded(self) -> bool:
        return self._image is not None

    def can_hold(self, height: int, width: int) -> bool:
        return (
            0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE and height * width <= self._max_pixels
        )

    def crop(self, top: int, left: int, height: int, width: int, border: Border = _BLACK) -> None:
        self._steps.append(("crop", top, left, height, width, *border))
        self.height, self.width = height, width

    def pad(self, left: int, top: int, right: int, bottom: int, border: Border = _BLACK) -> None:
        self.crop(-top, -left, top + self.height + bottom, left + self.width + right, border)
        self.drop_info()

    def drop_info(self) -> None:
        """Note that torchvision would have gone on with a new image."""
        self._keeps_info = False

    def resize(self, height: int, width: int, interpolation: int, arithmetic: Arithmetic) -> None:
        self._steps.append(("resize", height, width, interpolation, arithmetic))
        self.height, self.width = height, width

    def flip(self, direction: str) -> None:
        self._steps.append((f"flip_{direction}",))

    def warp(self, matrix: list[float], sampling: tuple[Any, ...]) -> None:
        self._steps.append(("warp", tuple(matrix), sampling))

    def rotate(self, angle: float, center: Any, sampling: tuple[Any, ...]) -> None:
        self._steps.append(("rotate", angle, center, sampling))

    def adjust(self, kind: Adjustment, amount: float) -> None:
        self._steps.append(("adjust", kind, amount))
        if kind in (Adjustment.BRIGHTNESS, Adjustment.CONTRAST, Adjustment.HUE):
            self.drop_info()

    def blur(self, kernel_size: tuple[int, int], sigma: float) -> None:
        self._steps.append(("blur", kernel_size, sigma))
        self.drop_info()

    def render(self, out: NDArray[Any], table: NDArray[Any] | None, planar: bool) -> None:
        """Write `table[channel, level]` for each pixel, as `(3, H, W)` or as `(H, W, 3)`."""
        steps = tuple(self._steps)
        if self._jpeg is not None:
            if _native_image.render_steps(self._jpeg, steps, table, planar, out):
                return
            self._image = self._loader(self._path)
        _native_image.render_steps(np.asarray(self._image), steps, table, planar, out)

    def to_pil(self) -> Image.Image:
        if self._image is not None and not self._steps:
            image: Image.Image = self._image
            return image
        pixels = np.empty((self.height, self.width, 3), np.uint8)
        self.render(pixels, None, planar=False)
        image = Image.frombytes("RGB", (self.width, self.height), pixels.data)
        if self._keeps_info:  # `ImageOps.exif_transpose`, for one, reads it.
            image.info = self._read_info() if self._info is None else self._info
        return image
