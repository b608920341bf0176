from dataclasses import KW_ONLY, dataclass
from typing import Literal

from spdl_nodes.io._image_pipeline import MAX_PIXELS, ImagePipeline
from spdl_nodes.vision._arguments import check_flag
from spdl_nodes.vision._fusion import Fusion, ImageOperation


@dataclass(frozen=True)
class Decode(ImageOperation):
    """Decode the image. It goes first, and may be left out if the defaults suit.

        node.fields(image=[V.Decode("L", exif=True), V.Resize((64, 64))])

    Args:
        mode: `"RGB"`, `"L"` (grey) or `"RGBA"`, as in Pillow's `convert`.
        exif: Turn the image upright by its EXIF orientation before any other operation.
        reduced_scale: Let a smooth JPEG that is about to shrink a lot be decoded at 1/2 or 1/4 of
            its size, which is faster and moves pixels by less than one level on average.
        allow_truncated: Decode as much of a cut-off JPEG as there is.
        max_pixels: Refuse a larger image, or a larger result of any operation, before making it.
    """

    _decodes = True

    mode: Literal["RGB", "L", "RGBA"] = "RGB"
    exif: bool = False
    _: KW_ONLY
    reduced_scale: bool = True
    allow_truncated: bool = False
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        self._store(
            exif=check_flag("exif", self.exif),
            reduced_scale=check_flag("reduced_scale", self.reduced_scale),
            allow_truncated=check_flag("allow_truncated", self.allow_truncated),
            max_pixels=self._pipeline().max_pixels,
        )

    def _pipeline(self) -> ImagePipeline:
        return ImagePipeline.decoding(
            self.mode,
            exif=self.exif,
            reduced_scale=self.reduced_scale,
            allow_truncated=self.allow_truncated,
            max_pixels=self.max_pixels,
        )

    def _extend(self, fusion: Fusion) -> Fusion:
        if not fusion.is_empty:
            raise ValueError("Decode must be the first of a field's operations, and appear once")
        return Fusion(self._pipeline())
