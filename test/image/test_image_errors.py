"""Bad samples fail alone, say why, and cost little."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from image_samples import (
    assert_same,
    encode,
    noise,
    patch_frame,
    photo,
    pillow,
    png,
    run,
    run_batch,
)
from PIL import Image, ImageFile

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.io import decode_image

IMAGE = photo(160, 120, grain=30)
JPEG = encode(IMAGE)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((name, {}) for name in ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "PPM", "TIFF")),
        ("JPEG", {"progressive": True}),
        ("JPEG", {"restart_marker_rows": 1}),
        ("JPEG", {"exif": b"Exif\0\0" + encode(noise(8, 8))}),  # A thumbnail has an end marker.
        ("GIF", {"save_all": True, "append_images": [noise(160, 120)]}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value), "plain"),
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File Read")
def test_a_cut_off_file_fails_whatever_the_crop(format, options, tmp_path):
    data = encode(IMAGE, format, **options)
    path = tmp_path / "cut"
    for length in (0, 2, 3, 5, 30, 200, len(data) // 2, len(data) * 9 // 10, -2, -1):
        path.write_bytes(data[:length])
        for operation in (V.Decode(), V.CenterCrop(4)):
            with pytest.raises(sn.FormatError, match=str(path)):
                run(path, operation)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "AVIF", "BMP", "PPM", "TIFF"])
@pytest.mark.filterwarnings("ignore")  # Pillow warns about some of the damage.
def test_a_damaged_header_decodes_or_raises_format_error(format):
    intact = np.frombuffer(encode(noise(20, 16).quantize(8).convert("RGB"), format), np.uint8)
    rng, outcomes = np.random.default_rng(0), set()
    for i in range(300):
        data = intact.copy()
        data[rng.integers(0, min(300, len(data)), i % 4)] = rng.integers(0, 256, i % 4)
        try:
            outcomes.add(run(data, V.Decode("RGBA", True, max_pixels=10**5), V.CenterCrop(4)).shape)
        except sn.FormatError:
            outcomes.add("refused")
    assert outcomes == {(4, 4, 4), "refused"}


def test_a_cut_off_jpeg_followed_by_another_fails():
    with pytest.raises(sn.FormatError, match="cut off"):
        decode_image(JPEG[: len(JPEG) // 2] + JPEG)


@pytest.mark.parametrize("progressive", [False, True])
def test_leniency_is_opt_in_and_gives_pillows_pixels(progressive, monkeypatch):
    data = encode(IMAGE, progressive=progressive, quality=95)
    data = data[: len(data) * 3 // 4]
    with pytest.raises(sn.FormatError, match="allow_truncated=True"):
        decode_image(data)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_same(run(data, V.Decode(allow_truncated=True)), pillow(data))
    with pytest.raises(sn.FormatError, match="before its pixels"):
        decode_image(data[:100], allow_truncated=True)


def test_each_bad_sample_gets_its_own_error_and_the_rest_decode(tmp_path):
    contents = {
        "good": JPEG,
        "progressive": encode(IMAGE, progressive=True),
        "grey": encode(IMAGE.convert("L")),
        "png": encode(IMAGE, "PNG"),
        "empty": b"",
        "garbage": b"<html>Not found</html>",
        "no tables": JPEG.replace(b"\xff\xdb", b"\xff\xfe"),
        "bad header": patch_frame(JPEG, sampling=(0, 7)),
        "small": encode(noise(8, 8)),
    }
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    files = [sn.File(tmp_path / name) for name in (*contents, "pipe", "folder", "missing")]
    out, errors = run_batch([*files, None, "a\0b", JPEG], V.RandomCrop((120, 160)))

    assert {i: type(error) for i, error in errors.items()} == {
        **dict.fromkeys(range(4, 10), sn.FormatError),
        10: IsADirectoryError,
        11: FileNotFoundError,
        12: TypeError,
        13: ValueError,
    }
    for i in range(4, 12):
        assert files[i].path in str(errors[i])
    assert "pad_if_needed=True" in str(errors[8])
    assert errors[11].filename == files[11].path
    for i, data in [*enumerate(list(contents.values())[:4]), (14, JPEG)]:
        assert_same(out[i], pillow(data))


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (np.zeros((4, 4, 3), np.float32), TypeError, "convert them to uint8"),
        (np.zeros((3, 8, 8), np.uint8), ValueError, r"\(H, W, C\)"),
        (torch.zeros((8, 8, 3), dtype=torch.uint8), ValueError, r"\(C, H, W\)"),
        (np.zeros((0, 4, 3), np.uint8), sn.FormatError, "no pixels"),
        (b"", sn.FormatError, "empty"),
        (7, TypeError, "got int"),
    ],
)
def test_a_value_that_is_no_image_says_so(value, error, message):
    with pytest.raises(error, match=message):
        run(value, V.Decode())


@pytest.mark.parametrize(
    "data",
    [
        patch_frame(encode(IMAGE, progressive=True), size=(65000, 65000)),
        png(100_000, 100_000, 8, 2, []),
        b"GIF89a\xff\xff\xff\xff" + encode(IMAGE, "GIF")[10:],
        b"P6 60000 60000 255 ",
    ],
    ids=["jpeg", "png", "gif", "ppm"],
)
def test_a_header_that_claims_gigabytes_is_refused(data):
    with pytest.raises(sn.FormatError, match="max_pixels"):
        decode_image(data)


@pytest.mark.parametrize("value", [JPEG, encode(IMAGE, "PNG"), IMAGE], ids=["jpeg", "png", "pil"])
def test_the_pixel_limit_is_exact(value):
    assert run(value, V.Decode(max_pixels=160 * 120)).shape == (120, 160, 3)
    with pytest.raises(sn.FormatError, match="160x120, over the limit of 19199 pixels"):
        run(value, V.Decode(max_pixels=160 * 120 - 1))


def test_a_resize_cannot_blow_a_sliver_up():
    with pytest.raises(sn.FormatError, match="resized image is 15360000x256"):
        run(np.zeros((1, 60_000), np.uint8), V.Resize(256))
    with pytest.raises(ValueError, match="max_pixels"):
        run(JPEG, V.Resize((100_000, 100_000)))


def test_an_enormous_file_is_refused_unread(tmp_path):
    path = tmp_path / "sparse.jpg"
    path.write_bytes(JPEG)
    os.truncate(path, 2**30 + 1)
    with pytest.raises(sn.FormatError, match="1073741825 bytes, over the limit"):
        decode_image(path)


def test_a_jpeg_of_endless_scans_is_refused():
    data = encode(IMAGE, progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(sn.FormatError, match="scans"):
        decode_image(data[:-2] + last_scan * 200 + data[-2:])


def test_libjpeg_prints_nothing(capfd):
    decode_image(JPEG[:2000] + JPEG[-2:])
    with pytest.raises(sn.FormatError, match="damaged"):
        decode_image(patch_frame(JPEG, sampling=(0, 7)))
    assert capfd.readouterr() == ("", "")


def test_formats_that_need_pillow_say_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match="pip install pillow"):
        decode_image(b"P5 1 1 255 \0")


def test_one_big_photo_does_not_leave_big_buffers_behind(tmp_path):
    (tmp_path / "big.jpg").write_bytes(patch_frame(JPEG, size=(8000, 6000)))
    code = """
import psutil, sys
from spdl_nodes.io._image import decode_pixels
before = psutil.Process().memory_info().rss
assert decode_pixels(sys.argv[1]).nbytes == 144_000_000
assert psutil.Process().memory_info().rss - before < 30_000_000
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "big.jpg"], check=True)


def test_samples_that_would_be_clipped_are_refused():
    grey = np.arange(64).reshape(8, 8)
    for array in ((grey / 64).astype(np.float32), (grey * 128).astype(np.int32)):
        with pytest.raises(sn.FormatError, match="scale them to uint8"):
            run(encode(Image.fromarray(array), "TIFF"), V.Decode())
    labels = encode(Image.fromarray(grey.astype(np.int32)), "TIFF")
    assert np.array_equal(run(labels, V.Decode("L"))[:, :, 0], grey)
