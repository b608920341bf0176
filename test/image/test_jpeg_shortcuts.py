"""Decoding less of a JPEG changes no pixel, or at a reduced scale, very little."""

import io

import numpy as np
import pytest
from image_samples import (
    assert_same,
    checkerboard,
    difference,
    encode,
    noise,
    patch_frame,
    photo,
    pillow,
    run,
    text,
)
from PIL import Image, ImageOps

import spdl_nodes as sn
from spdl_nodes import vision as V

NOISE = noise(125, 91)

SAMPLINGS = {
    "4:4:4": lambda **options: encode(NOISE, subsampling=0, **options),
    "4:2:2": lambda **options: encode(NOISE, subsampling=1, **options),
    "4:2:0": lambda **options: encode(NOISE, subsampling=2, **options),
    "4:4:0": lambda **options: patch_frame(SAMPLINGS["4:2:2"](**options), sampling=(1, 2)),
    "4:1:1": lambda **options: patch_frame(SAMPLINGS["4:2:0"](**options), sampling=(4, 1)),
    "grey": lambda **options: encode(NOISE.convert("L"), **options),
    "grey 2x2": lambda **options: patch_frame(SAMPLINGS["grey"](**options), sampling=(2, 2)),
    "cmyk": lambda **options: encode(noise(125, 91, "CMYK"), **options),
}


def assert_crops_equal_the_whole(data, whole, count, *decode):
    rng = np.random.default_rng(len(data))
    for seed in range(count):
        size = [int(np.exp(rng.uniform(0, np.log(side + 1)))) for side in whole.shape[:2]]
        crop = V.RandomCrop(size)
        assert_same(run(data, *decode, crop, seed=seed), run(whole, crop, seed=seed), (size, seed))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quality": 100},
        {"quality": 90, "optimize": True},
        {"progressive": True},
        {"restart_marker_blocks": 5},
        {"restart_marker_rows": 1, "progressive": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_crop_equals_that_part_of_pillows_decode(sampling, options):
    data = SAMPLINGS[sampling](**options)
    whole = np.asarray(pillow(data))
    assert_same(run(data), whole)
    assert_crops_equal_the_whole(data, whole, 80)


@pytest.mark.parametrize("quality", [5, 50, 85, 98])
@pytest.mark.parametrize("optimize", [False, True])
def test_sparse_and_dense_blocks_equal_pillows(quality, optimize):
    for image in (photo(500, 375, grain=20), text(500, 375), checkerboard(500, 375, 1)):
        data = encode(image, quality=quality, optimize=optimize)
        assert_same(run(data), pillow(data))
        assert_crops_equal_the_whole(data, np.asarray(pillow(data)), 5)


@pytest.mark.parametrize("options", [{}, {"restart_marker_blocks": 3}], ids=str)
def test_damage_within_the_scan_gives_what_libjpeg_makes_of_it(options):
    intact = encode(photo(200, 150, grain=25), quality=90, **options)
    rng = np.random.default_rng(0)
    for _ in range(100):
        at = int(rng.integers(intact.index(b"\xff\xda") + 20, len(intact) - 50))
        patch = [b"", b"\xff\x00" * 3, b"\xff\xd3", b"\x55\x01"][rng.integers(4)]
        data = intact[:at].rstrip(b"\xff") + patch + intact[at + int(rng.integers(40)) :]
        whole = np.asarray(pillow(data))
        assert_same(run(data), whole, at)
        assert_crops_equal_the_whole(data, whole, 2)


@pytest.mark.parametrize("sampling", ["4:4:4", "4:2:0"])
def test_a_crop_of_an_unfinished_progressive_file_equals_that_part_of_the_whole(sampling):
    data, lenient = SAMPLINGS[sampling](progressive=True), V.Decode(allow_truncated=True)
    for length in (500, 1200, len(data) // 2):
        assert_crops_equal_the_whole(data[:length], run(data[:length], lenient), 50, lenient)


def test_random_mutations_decode_or_raise_format_error():
    rng = np.random.default_rng(0)
    outcomes = set()
    for options in ({}, {"progressive": True}, {"restart_marker_blocks": 3}):
        intact = np.frombuffer(encode(photo(200, 150), quality=95, **options), np.uint8)
        for seed in range(150):
            data = intact.copy()
            data[rng.integers(0, 700, 3)] = rng.integers(0, 256, 3)
            try:
                shape = run(
                    data, V.Decode(max_pixels=10**6), V.RandomResizedCrop(9), seed=seed
                ).shape
                outcomes.add(shape)
            except sn.FormatError:
                outcomes.add("refused")
    assert outcomes == {(9, 9, 3), "refused"}


def ripples(period, amplitude):
    line = 128 + amplitude * np.sin(np.arange(803) * 2 * np.pi / period)
    return Image.fromarray(np.tile(line.astype(np.uint8), (605, 1)))


def captioned():
    page = Image.new("RGB", (803, 605), "white")
    page.paste(text(803, 80), (0, 520))
    return page


PICTURES = {
    # These three have nearly the most detail that may be reduced.
    "fine ripples": lambda: ripples(16, 35),
    "wide ripples": lambda: ripples(40, 50),
    "caption": captioned,
    "photo": lambda: photo(803, 605, grain=2),
    "grainy photo": lambda: photo(803, 605, grain=16),
    "noise": lambda: noise(803, 605),
    "text": lambda: text(803, 605),
    "red text": lambda: text(803, 605, "red"),
    "fine checkerboard": lambda: checkerboard(803, 605, 1),
    "checkerboard 8": lambda: checkerboard(803, 605, 8),
    "checkerboard 13": lambda: checkerboard(803, 605, 13),
    "checkerboard 125": lambda: checkerboard(803, 605, 125),
    "colours 16": lambda: checkerboard(803, 605, 16, ((255, 0, 0), (0, 255, 255))),
    "colours 64": lambda: checkerboard(803, 605, 64, ((255, 0, 0), (0, 255, 255))),
}


@pytest.mark.parametrize("quality", [30, 90])
@pytest.mark.parametrize("name", PICTURES)
def test_reduced_scale_keeps_the_mean_error_under_one_level(name, quality):
    data = encode(PICTURES[name](), quality=quality)
    whole = np.asarray(pillow(data))
    for size in (100, 50, 37, 20):
        for interpolation in ("bilinear", "bicubic", "lanczos", "hamming"):
            resize = V.Resize(size, interpolation)
            assert difference(run(data, resize), run(whole, resize)).mean() < 1, resize


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 1}], ids=str)
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_reduced_scale_keeps_crops_and_flips_in_place(orientation, options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(photo(803, 605, grain=0), exif=exif, **options)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    errors = []
    for seed in range(12):
        operations = [V.RandomCrop(590), V.RandomHorizontalFlip(), V.RandomResizedCrop(25)]
        exact = run(upright, *operations, seed=seed)
        errors.append(difference(run(data, V.Decode(exif=True), *operations, seed=seed), exact))
        assert_same(
            run(data, V.Decode(exif=True, reduced_scale=False), *operations, seed=seed), exact
        )
    # A shift by one pixel of the original would exceed this. No error would mean no reduction.
    assert 0 < np.mean(errors) < 0.3


@pytest.mark.parametrize(
    "resize",
    [V.Resize(102), V.Resize((20, 400)), V.Resize(20, "nearest"), V.Resize(20, antialias=False)],
    ids=str,
)
def test_only_a_strong_smooth_shrink_reduces(resize):
    data = encode(photo(803, 605, grain=0))
    assert_same(run(data, resize), run(pillow(data), resize))


def test_files_whose_huffman_tables_differ_only_in_their_symbols_alternate():
    data = encode(photo(400, 300, grain=20), quality=40)
    symbols = data.index(bytes.fromhex("ffc400b510")) + 5 + 16  # Of the luminance AC table.
    # Two runs of zeros swap their codes. No block is so full that this overruns it.
    first, second = data.index(0x11, symbols), data.index(0x21, symbols)
    swapped = bytearray(data)
    swapped[first], swapped[second] = 0x21, 0x11
    files = [data, bytes(swapped)]
    assert not np.array_equal(*map(pillow, files))
    for each in files * 2:
        assert_same(run(each), pillow(each))
