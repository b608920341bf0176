"""The kinds of field in FFCV's `.beton` files, for `sn.write_beton` and `sn.read_beton`.

For example:

    sn.write_beton("a.beton", samples, {"image": sn.beton.RGBImageField("jpg", 500)})
"""

from spdl_nodes.beton._array_fields import NDArrayField, TorchTensorField
from spdl_nodes.beton._fields import BytesField, Field, FloatField, IntField, JSONField
from spdl_nodes.beton._image_field import RGBImageField

__all__ = [
    "BytesField",
    "Field",
    "FloatField",
    "IntField",
    "JSONField",
    "NDArrayField",
    "RGBImageField",
    "TorchTensorField",
]
