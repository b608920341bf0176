"""The field of RGB images. It imports torch only to write."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.beton._fields import BuiltInField, Prepared, ReadBlob
from spdl_nodes.beton._lossless import lost_as_rgb
from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.engine.seeds import make_key
from spdl_nodes.io import FormatError
from spdl_nodes.io._marked import EncodedImage, RawImage

JPEG, RAW = 0, 1
_MAX_SIDE = 65_535


class RGBImageField(BuiltInField):
    """An image, stored as a JPEG or as raw pixels. It takes whatever `.fields` takes for one.

    A JPEG that is to be stored as one, and needs no resize, keeps its bytes.

    Args:
        write_mode: `"raw"`; `"jpg"`; `"auto"`, where JPEGs stay JPEGs and the rest is raw;
            `"smart"`, by `smart_threshold`; or `"proportion"`, by `compress_probability`.
        max_resolution: Shrink an image whose longer side is over this.
        smart_threshold: An image that has more bytes than this when raw becomes a JPEG.
        jpeg_quality: For the images that have to be encoded, from 1 to 100.
        compress_probability: The share of the images that become JPEGs.
    """

    _type_id = 2
    #: What it must not lose, since the user has not asked for RGB.
    _keeps: tuple[str, ...] = ()

    def __init__(
        self,
        write_mode: str = "auto",
        max_resolution: int | None = None,
        smart_threshold: float | None = None,
        jpeg_quality: float = 90,
        compress_probability: float | None = 0.5,
    ) -> None:
        one_of("write_mode", write_mode, ("auto", "raw", "jpg", "smart", "proportion"))
        if max_resolution is not None:
            max_resolution = whole_number("max_resolution", max_resolution, least=1)
        if not 1 <= jpeg_quality <= 100:
            raise ValueError(f"jpeg_quality must be from 1 to 100, got {jpeg_quality}")
        share = compress_probability if write_mode == "proportion" else 0
        if share is None or not 0 <= share <= 1:
            raise ValueError(f"compress_probability must be from 0 to 1, got {share}")
        self.write_mode, self.max_resolution = write_mode, max_resolution
        self.smart_threshold, self.jpeg_quality = smart_threshold, int(jpeg_quality)
        self.proportion = share

    @property
    def metadata_type(self) -> np.dtype[Any]:
        return np.dtype([("mode", "<u1"), ("width", "<u2"), ("height", "<u2"), ("data_ptr", "<u8")])

    @classmethod
    def from_binary(cls, binary: NDArray[np.uint8]) -> "RGBImageField":
        field = cls.__new__(cls)  # A subclass's own arguments are not in the file.
        RGBImageField.__init__(field)
        return field

    def _prepare(self, value: Any, number: int) -> Prepared:
        from spdl_nodes.beton._images import IncomingImage

        picture = IncomingImage(value)
        if self._keeps and (lost := lost_as_rgb(picture.source)) in self._keeps:
            raise ValueError(
                f"the image has {lost}, which the RGBImageField chosen for the first sample would "
                "lose; in fields=, pass a BytesField to keep them, or an RGBImageField to convert"
            )
        height, width = size = self._fitted(picture.size)
        if max(size) > _MAX_SIDE:
            raise ValueError(
                f"the image is {width}x{height}, and the format holds {_MAX_SIDE} pixels a side; "
                "give the RGBImageField a max_resolution"
            )
        if self._compresses(picture.is_jpeg, height * width * 3, number):
            return (JPEG, width, height), picture.as_jpeg(size, self.jpeg_quality)
        return (RAW, width, height), picture.pixels(size).tobytes()

    def _fitted(self, size: tuple[int, int]) -> tuple[int, int]:
        limit, longer = self.max_resolution, max(size)
        if limit is None or longer <= limit:
            return size
        return max(1, size[0] * limit // longer), max(1, size[1] * limit // longer)

    def _compresses(self, is_jpeg: bool, raw_bytes: int, number: int) -> bool:
        if self.write_mode == "smart":
            return self.smart_threshold is not None and raw_bytes > self.smart_threshold
        if self.write_mode == "proportion":
            return make_key("proportion", number) < self.proportion * 2**64
        return self.write_mode == "jpg" or (self.write_mode == "auto" and is_jpeg)

    def _entry(self, rest: Any, pointer: int) -> Any:
        return *rest, pointer

    def _pointers(self, entries: NDArray[Any]) -> NDArray[np.uint64] | None:
        return entries["data_ptr"]

    def _sizes(self, entries: NDArray[Any]) -> NDArray[np.int64]:
        raw_bytes = entries["width"].astype(np.int64) * entries["height"] * 3
        sizes = np.where(entries["mode"] == RAW, raw_bytes, -1)
        return np.where((entries["mode"] > RAW) | (raw_bytes == 0), -2, sizes)

    def decode(self, entry: Any, read: ReadBlob) -> Any:
        mode, width, height, pointer = entry.item()
        data = read(pointer)
        if mode == JPEG:
            return EncodedImage(data)
        if len(data) != height * width * 3:
            raise FormatError(f"it has {len(data)} bytes for {width}x{height} pixels")
        # Mapped pixels come as a view, and are only lent. Anything else is the user's to change.
        buffer = data if isinstance(data, memoryview) else bytearray(data)
        return RawImage((height, width, 3), np.uint8, buffer)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.write_mode!r}, max_resolution={self.max_resolution})"
