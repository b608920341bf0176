"""The decoders and transforms of `spdl_nodes.ffcv`, fused and on their own."""

import numpy as np
import pytest
import torch
from beton_samples import by_pillow, encoded, pixels, write
from PIL import Image, ImageEnhance
from torchvision.transforms import Normalize

from spdl_nodes.ffcv import Loader
from spdl_nodes.ffcv import transforms as T
from spdl_nodes.ffcv.fields.rgb_image import (
    CenterCropRGBImageDecoder,
    RandomResizedCropRGBImageDecoder,
    ResizedCropRGBImageDecoder,
    SimpleRGBImageDecoder,
)

COUNT = 300
IMAGE = np.random.default_rng(0).integers(10, 200, (6, 5, 3), np.uint8)
MEAN, STD = np.array([120.5, 110, 100]), np.array([60.0, 55, 50])


class Unfused(SimpleRGBImageDecoder):
    def generate_code(self):
        return super().generate_code()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("ffcv") / "a", [(IMAGE, n % 3) for n in range(COUNT)])


@pytest.fixture(params=["in workers", "in one call", "unfused"])
def run(request, path, monkeypatch):
    if request.param == "in workers":
        monkeypatch.setattr("spdl_nodes.ffcv.pipeline._images.SMALL_PIXELS", 0)
    decoder = Unfused if request.param == "unfused" else SimpleRGBImageDecoder

    def run(*transforms):
        pipelines = {"image": [decoder(), *transforms]}
        return next(iter(Loader(path, COUNT, 1, seed=0, pipelines=pipelines)))[0]

    return run


def outcomes(images):
    return {image.tobytes() for image in images}


def test_flip(run):
    images = run(T.RandomHorizontalFlip(0.25))
    assert outcomes(images) == outcomes([IMAGE, IMAGE[:, ::-1]])
    assert 50 < sum((image != IMAGE).any() for image in images) < 100


def test_translate_reaches_every_shift(run):
    canvas = np.full((10, 9, 3), (1, 2, 3), np.uint8)
    canvas[2:8, 2:7] = IMAGE
    expected = [canvas[y : y + 6, x : x + 5] for y in range(5) for x in range(5)]
    assert outcomes(run(T.RandomTranslate(2, (1, 2, 3)))) == outcomes(expected)


def test_cutout_reaches_every_place_inside(run):
    expected = np.stack([IMAGE] * 12)
    for number, image in enumerate(expected):
        image[number // 3 :, number % 3 :][:3, :3] = (1, 2, 3)
    assert outcomes(run(T.Cutout(3, (1, 2, 3)))) == outcomes(expected)


@pytest.mark.parametrize(
    "transform, enhancer",
    [
        (T.RandomBrightness, ImageEnhance.Brightness),
        (T.RandomContrast, ImageEnhance.Contrast),
        (T.RandomSaturation, ImageEnhance.Color),
    ],
)
def test_colour_changes_by_a_uniform_factor(run, transform, enhancer):
    factors = np.linspace(0.5, 1.5, 201)
    known = np.stack([enhancer(Image.fromarray(IMAGE)).enhance(each) for each in factors])
    images = run(transform(0.25, p=0.8))
    changed = images[(images != IMAGE).any((1, 2, 3))]
    errors = np.abs(changed[:, None].astype(np.int16) - known)
    assert errors.max((2, 3, 4)).min(1).max() <= 1 and 210 < len(changed) < 265
    found = np.quantile(factors[errors.sum((2, 3, 4)).argmin(1)], [0, 0.25, 0.75, 1])
    np.testing.assert_allclose(found, [0.75, 0.875, 1.125, 1.25], atol=0.04)


def test_resized_crop_of_the_whole_image_is_a_resize(run):
    images = run(T.RandomResizedCrop((1, 1), (5 / 6, 5 / 6), 4))
    assert outcomes(images) == {Image.fromarray(IMAGE).resize((4, 4), Image.BILINEAR).tobytes()}


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("place", range(4))
def test_normalize_works_at_any_place(run, place, dtype):
    steps = [T.ToTensor(), T.ToDevice("cpu"), T.ToTorchImage()]
    steps.insert(place, T.NormalizeImage(MEAN, STD, dtype))
    images = run(*steps)
    assert images.is_contiguous(memory_format=torch.channels_last)
    found, expected = images[-1].permute(1, 2, 0).numpy(), (IMAGE - MEAN) / STD
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=4 * np.finfo(dtype).eps)


def test_the_tail_of_a_cifar_pipeline(run):
    tail = T.ToTorchImage(channels_last=False), T.Convert(torch.float32), Normalize(MEAN, STD)
    images = run(T.ToTensor(), *tail)
    assert images.is_contiguous()
    np.testing.assert_allclose(images[0].permute(1, 2, 0), (IMAGE - MEAN) / STD, atol=1e-6)


def test_float16_may_travel_as_int16(run):
    bits = T.Convert(np.float16), T.View(np.int16), T.ToTensor()
    assert run(*bits, T.ToTorchImage())[0].permute(1, 2, 0).tolist() == IMAGE.tolist()
    assert run(*bits, T.View(torch.float16))[0].tolist() == IMAGE.tolist()
    assert run(*bits, T.ToTorchImage(convert_back_int16=False)).dtype == torch.int16


@pytest.mark.parametrize("same_lambda", [True, False])
def test_mixup_of_images_and_of_labels_agree(tmp_path, same_lambda):
    classes = [0, 1, 1, 2, 0, 2]
    path = write(tmp_path / "a", [(np.full((2, 2, 3), 100 * n, np.uint8), n) for n in classes])
    pipelines = {
        "image": [T.ImageMixup(1, same_lambda)],
        "label": [T.LabelMixup(1, same_lambda), T.ToTensor(), T.MixupToOneHot(3)],
    }
    ((images, weights),) = Loader(path, 6, pipelines=pipelines)
    np.testing.assert_allclose(weights.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(images[:, 0, 0, 0], weights.numpy() @ [0, 100, 200], atol=1.001)
    own = weights[range(6), classes][[0, 1, 3, 4, 5]]
    assert len(own.unique()) == (1 if same_lambda else 5) and 0 < own.min() <= own.max() < 1


def test_poison_and_replace_label_go_by_id(path):
    poison = T.Poison(np.full((6, 5, 3), 250), np.full((6, 5), 0.5), [9, 4], clamp=(0, 200))
    pipelines = {"image": [poison], "label": [T.ReplaceLabel([9, 4], 7), T.Squeeze(1)]}
    ((images, labels),) = Loader(path, 3, indices=[4, 5, 9], pipelines=pipelines)
    poisoned = np.minimum(IMAGE // 2 + 125, 200)
    np.testing.assert_array_equal(images, [poisoned, IMAGE, poisoned])
    assert labels.tolist() == [7, 2, 7]


class Corner(ResizedCropRGBImageDecoder):
    @property
    def get_crop_generator(self):
        return lambda height, width, scale, ratio: (1, 2, height // 2, width // 2)


@pytest.mark.parametrize("stored", [np.asarray, encoded])
@pytest.mark.parametrize(
    "decoder, box",
    [
        (CenterCropRGBImageDecoder((8, 12), 0.75), (9, 4, 31, 26)),
        (RandomResizedCropRGBImageDecoder((8, 12), (1, 1), (41 / 30, 41 / 30)), (0, 0, 41, 30)),
        (Corner((8, 12)), (2, 1, 22, 16)),
    ],
)
def test_crop_decoders_resize_their_box(tmp_path, stored, decoder, box):
    value = stored(pixels(0, 30, 41))
    (((image,),),) = Loader(write(tmp_path / "a", [(value,)]), 1, pipelines={"field0": [decoder]})
    whole = Image.fromarray(by_pillow(value) if isinstance(value, bytes) else value)
    np.testing.assert_array_equal(image, whole.crop(box).resize((12, 8), Image.BILINEAR))
