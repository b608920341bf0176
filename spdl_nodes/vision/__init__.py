"""Image operations for `.fields`, with torchvision's names, arguments and meaning.

A field's operations fuse into one native call that decodes only the pixels they need:

    node.fields(image=[V.RandomResizedCrop(224), V.RandomHorizontalFlip()])
"""

from spdl_nodes.vision._color import Normalize
from spdl_nodes.vision._decode import Decode
from spdl_nodes.vision._geometry import (
    CenterCrop,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)

__all__ = [
    "CenterCrop",
    "Decode",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
