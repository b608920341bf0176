"""torchvision's transforms move its masks and boxes unasked, so its users hear that we don't."""

import warnings

import numpy as np
import pytest
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

import spdl_nodes as sn
from spdl_nodes import vision as V

IMAGE = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
MASK = tv_tensors.Mask(torch.arange(12 * 16).reshape(12, 16))
BOXES = tv_tensors.BoundingBoxes([[1, 2, 5, 6]], format="XYXY", canvas_size=(12, 16))
FLIP = V.RandomHorizontalFlip(1)


def warned(others, **fields):
    graph = sn.source([{"image": IMAGE, **others}] * 4).batch(2).fields(**fields)
    with warnings.catch_warnings(record=True) as caught, graph:
        warnings.simplefilter("always")
        assert len([*graph, *graph]) == 4
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize(
    "step",
    [
        FLIP,
        V.RandomResizedCrop(8),
        V.Pad(1),
        V.RandAugment(),
        V.RandomApply([V.ColorJitter(0.1), FLIP]),
        V.Views([V.Grayscale()], [FLIP]),
        V.PerSample(v2.RandomVerticalFlip()),
        v2.CenterCrop(8),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_mask_that_is_left_behind_is_warned_of_once(step):
    (message,) = warned({"mask": MASK}, image=[V.Decode(), step])
    assert "field 'mask' holds torchvision's Mask" in message
    assert "Pass mask=[V.Mask(like='image')]; or pass mask=[]" in message


@pytest.mark.parametrize("backend", ["thread", "process"])
def test_boxes_are_found_in_a_detection_target_too(backend):
    others = {"boxes": BOXES, "target": {"boxes": BOXES, "id": 3}}
    own, nested = warned(others, image=[FLIP], workers=1, backend=backend)
    assert "Pass boxes=[V.Boxes(like='image')]" in own
    assert "field 'target'" in nested and "a field of its own" in nested


@pytest.mark.parametrize(
    ("mask", "fields"),
    [
        (MASK, {"image": [FLIP], "mask": [V.Mask()]}),
        (MASK, {"image": [FLIP], "mask": []}),
        (MASK, {"image": [FLIP], "mask": None}),
        (MASK, {"image": [V.RandomApply([V.ColorJitter(0.1)]), V.Normalize(0, 1)]}),
        (torch.zeros(12, 16), {"image": [FLIP]}),
    ],
    ids=["follows", "named", "dropped", "nothing moves", "a plain tensor"],
)
def test_what_is_meant_gives_no_warning(mask, fields):
    assert warned({"mask": mask}, **fields) == []


def test_a_function_may_use_an_object_that_has_every_attribute():
    class Proxy:
        def __getattr__(self, name):
            return Proxy()

        def __call__(self, value):
            return value

    service = Proxy()
    step = V.PerSample(lambda image: service.check(image))
    assert warned({"mask": MASK}, image=[V.Decode(), step]) == []
    assert warned({"mask": MASK}, image=[V.Decode(), step], mask=[V.Mask()]) == []
