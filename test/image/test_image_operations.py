"""The operations give torchvision's pixels on a PIL image, alone and in any combination."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from image_samples import (
    assert_same,
    checkerboard,
    coordinates,
    difference,
    encode,
    fuse,
    needs_pillow_13,
    noise,
    pillow,
    run,
    run_batch,
)
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from spdl_nodes import vision as V

INTERPOLATIONS = ["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@needs_pillow_13
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_resize_equals_pillows_bit_for_bit(interpolation, mode):
    rng = np.random.default_rng(0)
    for _ in range(80):
        width, height, new_width, new_height = np.exp(rng.uniform(0, 5.7, 4)).astype(int).tolist()
        image = noise(width, height, mode)
        actual = run(image, V.Decode(mode), V.Resize((new_height, new_width), interpolation))
        expected = image.resize((new_width, new_height), Image.Resampling[interpolation.upper()])
        assert_same(actual, expected, (width, height, new_width, new_height))


def test_a_fine_checkerboard_shrinks_to_grey():
    board = checkerboard(512, 512, 1)
    actual = run(board, V.Resize(64))
    assert_same(actual, board.resize((64, 64), Image.BILINEAR))
    assert np.abs(actual - 127.5).max() < 2


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(20, 31), (150, 97)])
def test_without_antialiasing_resize_follows_torch(interpolation, size):
    array = np.asarray(noise(83, 61)) // 2 + 64  # Mid-tones, as floats are not clipped halfway.
    expected = v2.Resize(size, interpolation, antialias=False)(torch.tensor(array.T).float().mT)
    actual = run(array, V.Resize(size, interpolation, antialias=False))
    assert difference(actual, expected.round().permute(1, 2, 0)).max() <= 1


def random_call(rng):
    """The name and arguments of an operation that leaves nothing to chance."""
    height, width = rng.integers(8, 70, 2).tolist()
    interpolation = str(rng.choice(INTERPOLATIONS[:3]))
    calls = [
        ("Resize", ((height, width), interpolation)),
        ("Resize", (height, interpolation)),
        ("Resize", (height, interpolation, height + width // 8)),
        ("Resize", (None, interpolation, 40 + width)),
        ("CenterCrop", ((height, width),)),
        ("RandomHorizontalFlip", (1.0,)),
        ("RandomHorizontalFlip", (0.0,)),
        # No box of this area fits, so it is the central one with an allowed ratio.
        ("RandomResizedCrop", ((height, width), (2, 3), (0.9, 1.2), interpolation)),
    ]
    return calls[rng.integers(len(calls))]


@needs_pillow_13
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_any_sequence_equals_torchvision(mode):
    rng = np.random.default_rng(0)
    for _ in range(300):
        image = noise(*rng.integers(10, 120, 2).tolist(), "RGBA")
        data = encode(image, "PNG") if mode == "RGBA" else encode(image.convert("RGB"))
        calls = [random_call(rng) for _ in range(rng.integers(1, 6))]
        decoder = fuse(V.Decode(mode, reduced_scale=False), *(getattr(V, n)(*a) for n, a in calls))
        expected = v2.Compose([getattr(v2, n)(*a) for n, a in calls])(pillow(data, mode))
        actual = decoder.decode(data, 0)
        assert_same(actual, expected, calls)
        assert decoder.shape in (None, actual.shape), calls


@pytest.mark.parametrize("padding", [3, (2, 5), (1, 0, 4, 6)])
@pytest.mark.parametrize("padding_mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding_equals_torchvisions(padding_mode, padding):
    image, options = noise(13, 9), {"fill": (10, 20, 30), "padding_mode": padding_mode}
    padded = v2.Pad(padding, **options)(image)
    whole = V.RandomCrop(padded.size[::-1], padding, **options)
    assert_same(run(image, whole), padded)
    assert_same(run(image, whole, V.RandomHorizontalFlip(1)), np.fliplr(padded))
    for seed in range(40):
        part = run(image, V.RandomCrop((2, 3), padding, **options), seed=seed)
        assert_same(part, run(padded, V.RandomCrop((2, 3)), seed=seed))


def test_pad_if_needed_gives_the_same_set_of_results_as_torchvision():
    image, arguments = noise(3, 7), ((6, 7), 1, True, 9)
    torch.manual_seed(0)
    expected = {v2.RandomCrop(*arguments)(image).tobytes() for _ in range(300)}
    assert len(expected) == 12
    assert {
        row.tobytes() for row in run_batch([image] * 300, V.RandomCrop(*arguments))[0]
    } == expected


def crop_boxes(crop, width, height, seeds):
    """(left, top, width, height) for each seed. The crop must enlarge, by nearest neighbour."""
    out, errors = run_batch([coordinates(width, height)] * len(seeds), crop, seeds=seeds)
    assert not errors
    first, last = out[:, 0, 0, :2].astype(int), out[:, -1, -1, :2].astype(int)
    return np.hstack([first, last - first + 1])


@pytest.mark.parametrize(("width", "height"), [(40, 30), (12, 40)])
def test_random_resized_crop_has_torchvisions_distribution(width, height):
    ours = crop_boxes(V.RandomResizedCrop(40, interpolation="nearest"), width, height, range(4000))
    torch.manual_seed(0)
    transform, image = v2.RandomResizedCrop(40), torch.zeros(3, height, width)
    draws = [transform.make_params([image]) for _ in range(4000)]
    theirs = np.array([[draw[key] for key in ("left", "top", "width", "height")] for draw in draws])
    # The Kolmogorov-Smirnov distance of each coordinate; chance passes 0.044 once in a thousand.
    cumulative = [(boxes[:, :, None] <= np.arange(41)).mean(0) for boxes in (ours, theirs)]
    assert np.abs(cumulative[0] - cumulative[1]).max() < 0.044


def test_flips_have_their_probability_and_are_independent():
    images = [coordinates(3, 1)] * 4000
    out, _ = run_batch(images, V.RandomCrop((1, 2)), V.RandomHorizontalFlip(0.3))
    _, counts = np.unique(out[:, 0, :, 0], axis=0, return_counts=True)
    assert counts / 4000 == pytest.approx([0.35, 0.15, 0.35, 0.15], abs=0.025)
    out, _ = run_batch(images, V.CenterCrop((1, 3)), *[V.RandomHorizontalFlip()] * 2)
    assert (out[:, 0, 0, 0] == 0).mean() == pytest.approx(0.5, abs=0.025)


def test_the_draws_for_a_seed_never_change():
    """Saved runs resume with these. A change here breaks them."""
    seeds = [0, 1, 2**64 - 1]
    boxes = crop_boxes(V.RandomResizedCrop(250, interpolation="nearest"), 250, 200, seeds)
    assert boxes.tolist() == [[16, 4, 117, 90], [20, 17, 162, 161], [86, 6, 141, 177]]
    assert crop_boxes(V.RandomCrop(10), 250, 200, seeds)[:, :2].tolist() == [
        [189, 0],
        [12, 123],
        [125, 7],
    ]
    out, _ = run_batch([coordinates(2, 1)] * 16, V.CenterCrop((1, 2)), V.RandomHorizontalFlip())
    assert "".join(map(str, out[:, 0, 0, 0])) == "1011100001101111"


def test_other_operations_leave_an_operations_draws_alone():
    image, crop = coordinates(50, 40), V.RandomCrop(10)
    for seed in range(10):
        crowded = run(image, V.Decode(), V.RandomHorizontalFlip(0), crop, seed=seed)
        assert_same(crowded, run(image, crop, seed=seed))


@pytest.mark.parametrize(("mode", "mean", "std"), [("RGB", MEAN, STD), ("L", [0.1], [0.3])])
def test_normalize_equals_to_tensor_then_normalize(mode, mean, std):
    image = noise(40, 40, mode)
    scaled = v2.functional.pil_to_tensor(image).float().div(255)
    expected = v2.Normalize(mean, std)(scaled).permute(1, 2, 0)
    out, _ = run_batch([image], V.Decode(mode), V.CenterCrop(40), V.Normalize(mean, std))
    assert out.dtype == np.float32
    assert_same(out[0], expected)
    flipped = run(image, V.Decode(mode), V.Normalize(mean, std), V.RandomHorizontalFlip(1))
    assert_same(flipped, expected.flip(1))


@pytest.mark.parametrize(
    "bicubic", ["bicubic", InterpolationMode.BICUBIC, Image.Resampling.BICUBIC, 3]
)
def test_equal_arguments_give_one_repr(bicubic):
    assert repr(V.RandomResizedCrop([np.int64(8)], [0.5, 1], (1, 2), bicubic)) == (
        "RandomResizedCrop(size=(8, 8), scale=(0.5, 1.0), ratio=(1.0, 2.0), "
        "interpolation='bicubic', antialias=True)"
    )


def test_operations_are_frozen_and_pickle_with_their_decoder():
    operations = [
        V.Decode(exif=True),
        V.Resize(30),
        V.RandomCrop(28, 2),
        V.RandomResizedCrop(20),
        V.CenterCrop(16),
        V.RandomHorizontalFlip(),
        V.Normalize(torch.tensor(MEAN), np.array(STD)),
    ]
    assert set(pickle.loads(pickle.dumps(operations))) == set(operations)
    decoder = pickle.loads(pickle.dumps(fuse(*operations)))
    assert_same(decoder.decode(noise(50, 40), 5), run(noise(50, 40), *operations, seed=5))
    with pytest.raises(dataclasses.FrozenInstanceError):
        operations[1].size = 0


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: V.Decode("CMYK"), ValueError, "mode must be"),
        (lambda: V.Decode(exif="no"), TypeError, "exif must be True or False"),
        (lambda: V.Decode(max_pixels=0), ValueError, "max_pixels"),
        (lambda: V.Resize(0), ValueError, "size must be from 1"),
        (lambda: V.Resize(0.5), TypeError, "size takes integers"),
        (lambda: V.Resize(None), ValueError, "needs max_size"),
        (lambda: V.Resize(224, 224), ValueError, "interpolation must be"),
        (lambda: V.Resize(8, max_size=8), ValueError, "max_size=8"),
        (lambda: V.Resize(8, "lanczos", antialias=False), ValueError, "antialias=False"),
        (lambda: V.CenterCrop((1, 2, 3)), ValueError, "1 or 2 integers"),
        (lambda: V.RandomCrop(8, -1), ValueError, "padding must be from 0"),
        (lambda: V.RandomCrop(8, fill=256), ValueError, "fill must be from 0 to 255"),
        (lambda: V.RandomCrop(8, padding_mode="wrap"), ValueError, "padding_mode"),
        (lambda: V.RandomResizedCrop(8, scale=(1, 0.5)), ValueError, "scale must be"),
        (lambda: V.RandomResizedCrop(8, ratio=(0, 1)), ValueError, "ratio must be"),
        (lambda: V.RandomHorizontalFlip(float("nan")), ValueError, "p must be"),
        (lambda: V.RandomHorizontalFlip(2), ValueError, "p must be"),
        (lambda: V.Normalize(0, 0), ValueError, "std must not"),
        (lambda: fuse(V.Resize(8), V.Decode()), ValueError, "Decode must be the first"),
        (lambda: fuse(V.Decode("L"), V.Normalize(MEAN, STD)), ValueError, "3 values"),
        (lambda: fuse(V.Normalize(0, 1), V.Resize(8)), ValueError, "cannot follow Normalize"),
        (lambda: fuse(V.Normalize(0, 1), V.RandomCrop(8, 1)), ValueError, "cannot follow"),
        (lambda: fuse(V.Decode(), abs), TypeError, "not an image operation"),
    ],
)
def test_mistakes_are_reported_when_built(build, error, message):
    with pytest.raises(error, match=message):
        build()
