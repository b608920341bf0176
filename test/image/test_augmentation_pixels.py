"""Given the same parameters, each augmentation gives torchvision's pixels on a PIL image."""

import numpy as np
import pytest
import torch
from image_samples import (
    assert_same,
    difference,
    encode,
    fuse,
    needs_pillow_13,
    noise,
    photo,
    pillow,
    run,
)
from PIL import Image
from torchvision.transforms import v2

from spdl_nodes import vision as V

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SAMPLINGS = ["nearest", "bilinear", "bicubic"]


def picture(rng, mode="RGB", least=1):
    width, height = np.exp(rng.uniform(np.log(least), 4.6, 2)).round().astype(int).tolist()
    if rng.random() < 0.5:
        return noise(width, height, mode, seed=rng.integers(99))
    return photo(width, height, grain=rng.integers(3), seed=rng.integers(99)).convert(mode)


def exactly(number):
    return number, number


def color_call(rng):
    factor = float(rng.choice([0, 1, 0.5, 1000, *rng.uniform(0, 2, 6)]))
    calls = [
        ("ColorJitter", {"brightness": exactly(factor)}),
        ("ColorJitter", {"contrast": exactly(factor)}),
        ("ColorJitter", {"saturation": exactly(factor)}),
        ("ColorJitter", {"hue": exactly(rng.uniform(-0.5, 0.5))}),
        ("RandomAdjustSharpness", {"sharpness_factor": factor, "p": 1}),
        ("RandomPosterize", {"bits": int(rng.integers(1, 9)), "p": 1}),
        ("RandomSolarize", {"threshold": float(rng.choice([0, 77.5, 128, 255, 256])), "p": 1}),
        ("RandomAutocontrast", {"p": 1}),
        ("RandomEqualize", {"p": 1}),
        ("RandomInvert", {"p": 1}),
        ("RandomGrayscale", {"p": 1}),
    ]
    return calls[rng.integers(len(calls))]


def warp_call(rng, interpolation):
    angle = float(rng.choice([0, 45, 90, -90, 180, 360, *rng.uniform(-400, 400, 6)]))
    options = {
        "degrees": exactly(angle),
        "interpolation": interpolation,
        "fill": int(rng.choice([0, 255, 99])),
        "center": None if rng.random() < 0.6 else rng.integers(0, 30, 2).tolist(),
    }
    if rng.random() < 0.5:
        return "RandomRotation", options | {"expand": rng.random() < 0.5}
    across, down = (rng.uniform(-40, 40, 2) * (rng.random(2) < 0.5)).tolist()
    scale = float(rng.choice([1, 0.5, 2, *rng.uniform(0.3, 3, 2)]))
    return "RandomAffine", options | {
        "degrees": exactly(angle if rng.random() < 0.7 else 0),
        "scale": exactly(scale),
        "shear": (across, across, down, down),
    }


def assert_calls_match(value, image, calls):
    decoder = fuse(V.Decode(image.mode), *(getattr(V, name)(**given) for name, given in calls))
    expected = v2.Compose([getattr(v2, name)(**given) for name, given in calls])(image)
    actual = decoder.decode(value, 0)
    assert_same(actual, expected, (image.size, calls))
    assert decoder.shape in (None, actual.shape), calls


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_colors_equal_torchvisions(mode):
    rng = np.random.default_rng(0)
    for _ in range(400):
        image = picture(rng, mode)
        assert_calls_match(image, image, [color_call(rng)])


def test_colors_leave_alpha_alone():
    rng = np.random.default_rng(0)
    for _ in range(100):
        image, (name, given) = noise(37, 11, "RGBA"), color_call(rng)
        expected = getattr(v2, name)(**given)(image.convert("RGB"))
        expected.putalpha(image.getchannel("A"))
        assert_same(run(image, V.Decode("RGBA"), getattr(V, name)(**given)), expected, name)


def test_hue_equals_torchvisions_on_a_million_colors():
    colors = np.arange(0, 2**24, 17, dtype="<u4").view(np.uint8).reshape(1, -1, 4)
    image = Image.fromarray(colors[:, :, :3])
    assert_calls_match(image, image, [("ColorJitter", {"hue": exactly(0.13)})])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("interpolation", SAMPLINGS)
def test_warps_equal_torchvisions(interpolation, mode):
    rng = np.random.default_rng(0)
    for _ in range(150):
        image = picture(rng, "RGB" if mode == "RGBA" else mode).convert(mode)
        name, given = warp_call(rng, interpolation)
        # Pillow multiplies by alpha and divides again even to leave an image where it is.
        if mode == "RGBA" and given["degrees"][0] % 360:
            image.putalpha(noise(*image.size, "L"))
        assert_calls_match(image, image, [(name, given)])


def test_a_warp_too_large_for_fixed_point_equals_torchvisions():
    image = noise(40_000, 3, "L")
    assert_calls_match(image, image, [("RandomRotation", {"degrees": exactly(0.004)})])


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_blur_is_within_a_level_of_torchvisions(mode):
    rng, differences = np.random.default_rng(0), []
    for _ in range(40):
        image = picture(rng, mode, least=13)
        arguments = (rng.choice([1, 3, 9, 23], 2).tolist(), float(np.exp(rng.uniform(-2.3, 2))))
        actual = run(image, V.Decode(mode), V.GaussianBlur(*arguments))
        differences.append(difference(actual, v2.GaussianBlur(*arguments)(image)).ravel())
    assert np.concatenate(differences).max() <= 1
    assert np.concatenate(differences).mean() < 0.001


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (7, 3)])
def test_blur_reflects_an_image_smaller_than_its_kernel_again_and_again(size):
    image = np.asarray(noise(*size))
    padded = Image.fromarray(np.pad(image, [(11, 11), (11, 11), (0, 0)], "reflect"))
    expected = np.asarray(v2.GaussianBlur(23, 4.0)(padded))[11:-11, 11:-11]
    assert difference(run(image, V.GaussianBlur(23, 4.0)), expected).max() <= 1


def other_call(rng):
    height, width = rng.integers(4, 50, 2).tolist()
    mode = str(rng.choice(["constant", "edge", "reflect", "symmetric"]))
    calls = [
        ("Resize", {"size": (height, width), "interpolation": str(rng.choice(SAMPLINGS))}),
        ("CenterCrop", {"size": (height, width)}),
        ("Pad", {"padding": rng.integers(0, 4, 4).tolist(), "fill": 7, "padding_mode": mode}),
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
        ("Grayscale", {"num_output_channels": int(rng.choice([1, 3]))}),
    ]
    return calls[rng.integers(len(calls))]


@needs_pillow_13
def test_any_sequence_equals_torchvision():
    """Steps are run backwards, on only the pixels needed, mirrored or in place."""
    rng = np.random.default_rng(0)
    makers = [color_call, other_call, other_call, lambda rng: warp_call(rng, "bilinear")]
    for _ in range(300):
        data = encode(picture(rng, least=40))
        calls = [makers[rng.integers(4)](rng) for _ in range(rng.integers(2, 7))]
        assert_calls_match(data, pillow(data), calls)


@pytest.mark.parametrize(
    "operation",
    [V.GaussianBlur(7), V.RandomErasing(1), V.RandAugment(3), V.ColorJitter(0.5, 0.5, 0.5, 0.2)],
    ids=repr,
)
def test_later_crops_and_flips_only_move_the_result_and_the_input_is_kept(operation):
    image = np.array(noise(45, 30))
    for seed in range(20):
        whole = run(image, operation, seed=seed)
        flips = V.RandomHorizontalFlip(1), V.RandomVerticalFlip(1)
        assert_same(run(image, operation, *flips, seed=seed), whole[::-1, ::-1])
        part = run(image, operation, flips[0], V.CenterCrop((10, 21)), seed=seed)
        assert_same(part, whole[10:20, 12:33][:, ::-1])
    assert_same(image, noise(45, 30))


def test_a_large_jpeg_is_decoded_in_full_when_its_colors_change_before_it_shrinks():
    data = encode(photo(400, 400, grain=1))
    calls = [("RandomPosterize", {"bits": 2, "p": 1}), ("Resize", {"size": 20})]
    assert_calls_match(data, pillow(data), calls)


def test_operations_see_the_upright_image():
    exif = Image.Exif()
    exif[0x0112] = 6
    data, turn = encode(noise(40, 24), exif=exif), {"degrees": exactly(20), "expand": True}
    expected = v2.RandomRotation(**turn)(pillow(data).rotate(-90, expand=True))
    assert_same(run(data, V.Decode(exif=True), V.RandomRotation(**turn)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_floats_equal_torchvisions(dtype):
    image = noise(40, 30)
    levels = v2.functional.pil_to_tensor(image)

    def ours(*operations):
        decoder = fuse(*operations)
        return decoder.as_tensor(decoder.decode(image, 0)[None])[0]

    def assert_equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)

    normalized = v2.Normalize(MEAN, STD)(levels / 255)
    assert_equal(ours(V.Normalize(MEAN, STD), V.ToDtype(dtype)), normalized.to(dtype))
    for scale in (False, True):
        converted = v2.ToDtype(dtype, scale)(levels)
        assert_equal(ours(V.ToDtype(dtype, scale)), converted)
        expected = v2.Normalize(MEAN, STD)(converted)
        assert_equal(ours(V.ToDtype(dtype, scale), V.Normalize(MEAN, STD)), expected)
    grey = v2.functional.pil_to_tensor(image.convert("L")).to(dtype)
    assert_equal(ours(V.Grayscale(), V.ToDtype(dtype)), grey)
    assert_equal(ours(V.ToDtype(torch.uint8)), levels)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: V.ColorJitter(-0.1), ValueError, "brightness must be"),
        (lambda: V.ColorJitter(contrast=(2, 1)), ValueError, "contrast must be"),
        (lambda: V.ColorJitter(hue=0.6), ValueError, "hue must be"),
        (lambda: V.Grayscale(2), ValueError, "1 or 3"),
        (lambda: V.GaussianBlur(4), ValueError, "must be odd"),
        (lambda: V.GaussianBlur(3, 0), ValueError, "sigma must be"),
        (lambda: V.RandomPosterize(9), ValueError, "bits must be from 0 to 8"),
        (lambda: V.RandomAdjustSharpness(-1), ValueError, "sharpness_factor"),
        (lambda: V.RandomInvert(1.5), ValueError, "p must be"),
        (lambda: V.Pad(-1), ValueError, "padding must be from 0"),
        (lambda: V.Pad(1, fill=0.5), ValueError, "in whole levels"),
        (lambda: V.RandomRotation(-5), ValueError, "degrees must be"),
        (lambda: V.RandomRotation(5, "lanczos"), ValueError, "interpolation must be"),
        (lambda: V.RandomRotation(5, center=(1e300, 0)), ValueError, "center must be"),
        (lambda: V.RandomAffine(0, translate=(4, 4)), ValueError, "translate must be"),
        (lambda: V.RandomAffine(0, scale=(0, 1)), ValueError, "scale must be"),
        (lambda: V.RandAugment(magnitude=31), ValueError, "magnitude must be from 0 to 30"),
        (lambda: V.TrivialAugmentWide(1), ValueError, "num_magnitude_bins"),
        (lambda: V.RandomErasing(value="noise"), ValueError, "'random'"),
        (lambda: V.RandomErasing(scale=(0.5, 2)), ValueError, "scale must be"),
        (lambda: V.ToDtype(torch.int64), ValueError, "dtype must be"),
        (lambda: V.RandomApply([v2.RandomInvert()]), TypeError, "V.PerSample"),
        (lambda: V.RandomApply(V.RandomInvert()), TypeError, "a list"),
        (lambda: fuse(V.RandomApply([V.Grayscale()])), ValueError, "RandomGrayscale"),
        (lambda: fuse(V.RandomApply([V.Normalize(0, 1)])), ValueError, "different types"),
        (lambda: fuse(V.RandomApply([V.Decode()])), ValueError, "Decode must be the first"),
        (lambda: fuse(V.RandomErasing(value="random")), ValueError, "after Normalize"),
        (lambda: fuse(V.Grayscale(), V.Normalize(MEAN, STD)), ValueError, "3 values"),
        (lambda: fuse(V.Normalize(0, 1), V.Normalize(0, 1)), ValueError, "normalize once"),
        (lambda: fuse(V.Normalize(0, 1), V.RandAugment()), ValueError, "cannot follow Normalize"),
        (lambda: fuse(V.ToDtype(torch.half), V.ColorJitter()), ValueError, "cannot follow ToDtype"),
        (
            lambda: fuse(V.Normalize(0, 1), V.RandomErasing(), V.RandomVerticalFlip()),
            ValueError,
            "erase last",
        ),
    ],
)
def test_mistakes_are_reported_when_built(build, error, message):
    with pytest.raises(error, match=message):
        build()
