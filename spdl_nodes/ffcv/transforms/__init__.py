"""FFCV's transforms. Those on images that follow the decoder fuse into its native call."""

from spdl_nodes.ffcv.transforms.color_jitter import (
    RandomBrightness,
    RandomContrast,
    RandomSaturation,
)
from spdl_nodes.ffcv.transforms.common import Squeeze
from spdl_nodes.ffcv.transforms.cutout import Cutout
from spdl_nodes.ffcv.transforms.flip import RandomHorizontalFlip
from spdl_nodes.ffcv.transforms.mixup import ImageMixup, LabelMixup, MixupToOneHot
from spdl_nodes.ffcv.transforms.module import ModuleWrapper
from spdl_nodes.ffcv.transforms.normalize import NormalizeImage
from spdl_nodes.ffcv.transforms.ops import Convert, ToDevice, ToTensor, ToTorchImage, View
from spdl_nodes.ffcv.transforms.poisoning import Poison
from spdl_nodes.ffcv.transforms.random_resized_crop import RandomResizedCrop
from spdl_nodes.ffcv.transforms.replace_label import ReplaceLabel
from spdl_nodes.ffcv.transforms.translate import RandomTranslate

__all__ = [
    "Convert",
    "Cutout",
    "ImageMixup",
    "LabelMixup",
    "MixupToOneHot",
    "ModuleWrapper",
    "NormalizeImage",
    "Poison",
    "RandomBrightness",
    "RandomContrast",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomSaturation",
    "RandomTranslate",
    "ReplaceLabel",
    "Squeeze",
    "ToDevice",
    "ToTensor",
    "ToTorchImage",
    "View",
]
