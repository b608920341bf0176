"""The decoders, one of which starts each pipeline."""

from spdl_nodes.ffcv.fields.basics import FloatDecoder, IntDecoder
from spdl_nodes.ffcv.fields.bytes import BytesDecoder
from spdl_nodes.ffcv.fields.ndarray import NDArrayDecoder
from spdl_nodes.ffcv.fields.rgb_image import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)

__all__ = [
    "BytesDecoder",
    "CenterCropRGBImageDecoder",
    "FloatDecoder",
    "IntDecoder",
    "NDArrayDecoder",
    "RandomResizedCropRGBImageDecoder",
    "SimpleRGBImageDecoder",
]
