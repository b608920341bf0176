"""The augmentations' parameters have torchvision's distributions."""

import pickle
import zlib
from collections import Counter

import numpy as np
import pytest
import torch
from image_samples import assert_same, coordinates, difference, fuse, noise, photo, run, run_batch
from PIL import Image
from scipy import stats
from torchvision.transforms import v2

from spdl_nodes import vision as V

#: The seeds are fixed. A sound operation would fail one comparison in ten thousand by chance.
LEAST_P = 1e-4


def results(image, *operations, count):
    out, errors = run_batch(
        [np.asarray(image)] * count, V.CenterCrop(image.size[::-1]), *operations
    )
    assert not errors
    return out


def their_results(image, transform, count):
    torch.manual_seed(0)
    return np.stack([np.asarray(transform(image)) for _ in range(count)])


def assert_same_distribution(ours, theirs):
    """Compare each column of (samples, measures)."""
    ours, theirs = (np.reshape(each, (len(each), -1)) for each in (ours, theirs))
    for column, pair in enumerate(zip(ours.T, theirs.T, strict=True)):
        assert stats.ks_2samp(*pair, method="asymp").pvalue > LEAST_P, column


def assert_shares(counts, shares):
    assert counts.keys() == shares.keys()
    total = sum(counts.values())
    expected = [total * shares[key] for key in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > LEAST_P


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomVerticalFlip", ()),
        ("RandomGrayscale", ()),
        ("RandomInvert", ()),
        ("RandomSolarize", (100,)),
        ("RandomPosterize", (3,)),
        ("RandomAutocontrast", ()),
        ("RandomEqualize", ()),
        ("RandomAdjustSharpness", (2,)),
        ("RandomErasing", ()),
    ],
)
def test_probabilities_are_kept_and_default_to_torchvisions(name, arguments):
    image, default = photo(20, 20), getattr(v2, name)(*arguments).p
    for options, p in [({}, default), ({"p": 0.8}, 0.8)]:
        out = results(image, getattr(V, name)(*arguments, **options), count=2000)
        changed = (out != np.asarray(image)).any((1, 2, 3))
        assert_shares(Counter(changed.tolist()), {True: p, False: 1 - p})


def test_random_apply_runs_all_or_none_and_nests():
    image = coordinates(2, 2)
    inner = V.RandomApply([V.RandomInvert(1)], 0.25)
    outer = V.RandomApply([V.RandomHorizontalFlip(1), inner, V.RandomVerticalFlip(1)], 0.6)
    out = results(Image.fromarray(image), outer, V.RandomSolarize(255, 1), count=2000)
    corners = Counter(tuple(pixel) for pixel in out[:, 0, 0].tolist())
    assert_shares(corners, {(0, 0, 0): 0.4, (1, 1, 0): 0.45, (254, 254, 0): 0.15})
    assert fuse(V.CenterCrop(8), V.RandomApply([V.Pad(1)])).shape is None


def test_an_operations_draws_do_not_depend_on_its_neighbours():
    image, jitter = photo(9, 9), V.ColorJitter(0.5)
    alone = results(image, V.RandomInvert(), V.ColorJitter(0), jitter, count=30)
    skipped = V.RandomApply([V.ColorJitter(0.9)], 0)
    crowded = results(image, V.RandomEqualize(0), V.RandomInvert(), skipped, jitter, count=30)
    np.testing.assert_array_equal(crowded, alone)


@pytest.mark.parametrize(
    "arguments",
    [
        {"brightness": 1.5},
        {"contrast": (0.2, 1.1)},
        {"saturation": 0.4},
        {"hue": 0.2},
        {"brightness": 0.4, "contrast": 0.4, "saturation": 0.2, "hue": 0.1},
    ],
    ids=str,
)
def test_color_jitter_has_torchvisions_distribution(arguments):
    image = Image.fromarray(np.array([[[90, 40, 20], [30, 70, 100]]], np.uint8))
    ours = results(image, V.ColorJitter(**arguments), count=4000)
    assert_same_distribution(ours, their_results(image, v2.ColorJitter(**arguments), 1000))


def test_color_jitter_takes_each_order_equally_often():
    image, arguments = noise(8, 8), [(1.7, 1.7), (1.5, 1.5), (0.4, 0.4), (0.2, 0.2)]
    theirs = {each.tobytes() for each in their_results(image, v2.ColorJitter(*arguments), 200)}
    ours = Counter(each.tobytes() for each in results(image, V.ColorJitter(*arguments), count=2400))
    assert len(theirs) == 24
    assert_shares(ours, dict.fromkeys(theirs, 1 / 24))


def test_blur_has_torchvisions_distribution():
    dot = Image.fromarray(np.pad(np.full((1, 1, 3), 255, np.uint8), [(4, 4), (4, 4), (0, 0)]))
    ours, blur = results(dot, V.GaussianBlur(7), count=4000), v2.GaussianBlur(7)
    torch.manual_seed(0)
    sigmas = np.array([blur.make_params([])["sigma"][0] for _ in range(1000)])
    weights = stats.norm.pdf(np.arange(-3, 4), scale=sigmas[:, None])
    weights /= weights.sum(1, keepdims=True)
    assert_same_distribution(ours[:, 4, 2:5, 0], (255 * weights[:, 3:4] * weights[:, 1:4]).round())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomRotation", {"degrees": 40}),
        ("RandomAffine", {"degrees": (-10, 50)}),
        ("RandomAffine", {"degrees": 0, "translate": (0.2, 0.05)}),
        ("RandomAffine", {"degrees": 0, "scale": (0.5, 2)}),
        ("RandomAffine", {"degrees": 0, "shear": 30}),
        ("RandomAffine", {"degrees": 9, "scale": (0.9, 1.2), "shear": (0, 10, -30, 5)}),
    ],
    ids=str,
)
def test_warps_have_torchvisions_distribution(name, arguments):
    image = Image.fromarray(coordinates(60, 48))
    ours = results(image, getattr(V, name)(**arguments), count=3000)
    theirs = their_results(image, getattr(v2, name)(**arguments), 1000)
    probes = (slice(None), [14, 24, 36], [20, 45, 30], slice(2))
    assert_same_distribution(ours[probes], theirs[probes])


def policy_shares(policy, image, bins):
    """The chance of each result of one of torchvision's moves."""
    shares, space = Counter(), policy._AUGMENTATION_SPACE
    for name, (make_magnitudes, signed) in space.items():
        magnitudes = make_magnitudes(policy.num_magnitude_bins, image.height, image.width)
        options = [0.0] if magnitudes is None else magnitudes[bins].tolist()
        options += [-magnitude for magnitude in options if signed]
        for magnitude in options:
            moved = policy._apply_image_or_video_transform(
                image, name, magnitude, policy.interpolation, policy._fill
            )
            shares[moved.tobytes()] += 1 / len(options) / len(space)
    return shares


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"magnitude": 30, "interpolation": "bilinear", "fill": 128},
        {"magnitude": 4, "num_magnitude_bins": 10, "interpolation": "bicubic"},
    ],
    ids=str,
)
def test_rand_augment_gives_torchvisions_results_as_often(options, mode):
    image, theirs = photo(37, 26, grain=30).convert(mode), v2.RandAugment(1, **options)
    operations = V.Decode(mode), V.CenterCrop((26, 37)), V.RandAugment(1, **options)
    out, _ = run_batch([np.asarray(image)] * 2000, *operations)
    shares = policy_shares(theirs, image, [theirs.magnitude])
    assert_shares(Counter(each.tobytes() for each in out), shares)


def test_rand_augment_makes_independent_moves():
    image, theirs, shares = photo(21, 16, grain=30), v2.RandAugment(), Counter()
    for first, share in policy_shares(theirs, image, [9]).items():
        halfway = Image.frombytes("RGB", image.size, first)
        shares.update({key: share * p for key, p in policy_shares(theirs, halfway, [9]).items()})
    out = results(image, V.RandAugment(), count=12_000)
    assert_shares(Counter(each.tobytes() for each in out), shares)


def test_trivial_augment_gives_torchvisions_results_as_often():
    image, options = photo(40, 35, grain=30), {"interpolation": "bilinear", "fill": (1, 2, 3)}
    shares = policy_shares(v2.TrivialAugmentWide(**options), image, slice(None))
    out = results(image, V.TrivialAugmentWide(**options), count=12_000)
    assert_shares(Counter(each.tobytes() for each in out), shares)


def erased_boxes(erased):
    """(top, left, height, width) of each (H, W) map, which must hold one whole rectangle."""
    rows, columns = erased.any(2), erased.any(1)
    assert (erased == rows[:, :, None] & columns[:, None, :]).all()
    return np.stack([rows.argmax(1), columns.argmax(1), rows.sum(1), columns.sum(1)], 1)


@pytest.mark.parametrize("options", [{}, {"scale": (0.5, 1), "ratio": (1, 4)}], ids=str)
def test_erasing_has_torchvisions_distribution(options):
    image, options = Image.new("RGB", (40, 24), "white"), {"p": 1, "value": (1, 2, 3), **options}
    ours = results(image, V.RandomErasing(**options), count=3000)
    theirs = their_results(image, v2.RandomErasing(**options), 800)
    assert_same_distribution(*(erased_boxes((each == (1, 2, 3)).all(3)) for each in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_erasing_floats_takes_the_same_boxes_and_writes_values_or_noise(dtype):
    image, normalize = Image.new("RGB", (40, 24), "white"), V.Normalize(0, 0.01)
    erased = results(image, V.RandomErasing(), count=200) == 0

    def floats(*operations):
        return torch.from_numpy(results(image, *operations, count=200)).view(dtype).float().numpy()

    values = floats(normalize, V.RandomErasing(value=(-1, 0.5, 2)), V.ToDtype(dtype))
    np.testing.assert_array_equal(values, np.where(erased, (-1, 0.5, 2), 100))
    noisy = floats(normalize, V.ToDtype(dtype), V.RandomErasing(value="random"))
    np.testing.assert_array_equal(noisy != 100, erased)
    drawn = noisy[erased].reshape(-1, 3)
    assert stats.kstest(drawn.ravel(), "norm").statistic < 0.01
    neighbours = np.hstack([drawn[1:], drawn[:-1]])
    assert difference(np.corrcoef(neighbours.T), np.eye(6)).max() < 0.04
    assert len({each[where][:6].tobytes() for each, where in zip(noisy, erased, strict=True)}) > 80


RECIPE = [
    V.Pad(2),
    V.RandomCrop(24),
    V.RandomVerticalFlip(),
    V.RandomRotation(20),
    V.RandomAffine(10, (0.1, 0.1), (0.9, 1.1), (-5, 5, -5, 5)),
    V.RandomApply([V.ColorJitter(0.4, 0.4, 0.4, 0.1), V.GaussianBlur(3)], 0.7),
    V.RandomGrayscale(0.3),
    V.RandomSolarize(200),
    V.RandAugment(),
    V.TrivialAugmentWide(),
    V.ToDtype(torch.float16),
    V.RandomErasing(value="random"),
]


def test_the_augmentations_draws_for_a_seed_never_change():
    """Saved runs resume with these. A change here breaks them."""
    assert zlib.crc32(results(noise(24, 24), *RECIPE, count=64).tobytes()) == 3394252984


def test_augmentations_pickle_with_their_decoder():
    assert set(pickle.loads(pickle.dumps(RECIPE))) == set(RECIPE)
    decoder = pickle.loads(pickle.dumps(fuse(*RECIPE)))
    assert_same(decoder.decode(noise(30, 30), 5), run(noise(30, 30), *RECIPE, seed=5))
