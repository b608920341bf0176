"""The fields of `sn.beton`, each with its decoder."""

from spdl_nodes.ffcv.fields import decoders
from spdl_nodes.ffcv.fields.base import Field
from spdl_nodes.ffcv.fields.basics import FloatField, IntField
from spdl_nodes.ffcv.fields.bytes import BytesField
from spdl_nodes.ffcv.fields.json import JSONField
from spdl_nodes.ffcv.fields.ndarray import NDArrayField, TorchTensorField
from spdl_nodes.ffcv.fields.rgb_image import RGBImageField

__all__ = [
    "BytesField",
    "Field",
    "FloatField",
    "IntField",
    "JSONField",
    "NDArrayField",
    "RGBImageField",
    "TorchTensorField",
    "decoders",
]
