"""Every format, mode and kind of value gives Pillow's pixels."""

import io
import mmap
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from image_samples import assert_same, encode, noise, patch_frame, photo, pillow, png, run
from PIL import Image, ImageOps

import spdl_nodes as sn
from spdl_nodes import vision as V
from spdl_nodes.io import _extras, decode_image
from spdl_nodes.io._image import decode_pixels, is_image, native_info

RGB = photo(83, 61, grain=40)
RGBA = noise(83, 61, "RGBA")
PALETTE = RGB.quantize(37)
CMYK = encode(noise(83, 61, "CMYK"))
ADOBE = CMYK.index(b"Adobe")
FRAMES = {"save_all": True, "append_images": [noise(83, 61), noise(83, 61, seed=1)]}


def gif_with_inset_frame(**options):
    data = bytearray(encode(PALETTE, "GIF", **options))
    struct.pack_into("<HH", data, 6, 100, 70)
    struct.pack_into("<HH", data, data.index(b",\0\0\0\0S\0") + 1, 9, 4)
    return bytes(data)


FILES = {
    "jpeg": encode(RGB),
    "jpeg grey": encode(RGB.convert("L")),
    "jpeg rgb": encode(RGB, keep_rgb=True),
    "jpeg progressive": encode(RGB, progressive=True),
    "jpeg arithmetic": patch_frame(encode(RGB), kind=0xC9),
    "jpeg cmyk": CMYK,
    "jpeg cmyk without marker": CMYK.replace(b"Adobe", b"Other"),
    "jpeg ycck": CMYK[: ADOBE + 11] + b"\2" + CMYK[ADOBE + 12 :],
    "jpeg one pixel": encode(noise(1, 1)),
    "jpeg with trailing bytes": encode(RGB) + b"\xff\xd8\xff\xe1\xff\xffjunk",
    "png": encode(RGB, "PNG"),
    "png alpha": encode(RGBA, "PNG"),
    "png grey alpha": encode(noise(83, 61, "LA"), "PNG"),
    "png one bit": encode(RGB.convert("1"), "PNG"),
    "png palette": encode(PALETTE, "PNG", transparency=3),
    "png animated": encode(RGB, "PNG", **FRAMES),
    "webp": encode(RGB, "WEBP"),
    "webp alpha": encode(RGBA, "WEBP", lossless=True, exact=True),
    "webp animated": encode(RGB, "WEBP", lossless=True, **FRAMES),
    "gif": encode(PALETTE, "GIF"),
    "gif transparent": encode(PALETTE, "GIF", transparency=3),
    "gif animated": encode(RGB, "GIF", **FRAMES),
    "gif inset": gif_with_inset_frame(),
    "gif inset transparent": gif_with_inset_frame(transparency=3),
    "avif": encode(RGB, "AVIF", speed=10),
    "avif alpha": encode(RGBA, "AVIF", speed=10),
    "bmp": encode(RGB, "BMP"),
    "ppm": encode(RGB, "PPM"),
    "pgm": encode(RGB.convert("L"), "PPM"),
    "tiff": encode(RGBA, "TIFF"),
    "tiff cmyk": encode(noise(83, 61, "CMYK"), "TIFF"),
}


def hwc(tensor):
    assert tensor.dtype == torch.uint8
    return tensor.permute(1, 2, 0).numpy()


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("name", FILES)
def test_pixels_equal_pillows(name, mode):
    assert_same(hwc(decode_image(FILES[name], mode)), pillow(FILES[name], mode))


@pytest.mark.parametrize("name", FILES)
def test_an_opened_pil_image_equals_its_file(name):
    assert_same(decode_pixels(Image.open(io.BytesIO(FILES[name]))), pillow(FILES[name]))


@pytest.mark.parametrize("failure", [OSError, ModuleNotFoundError])
def test_pillow_stands_in_for_a_torchcodec_that_does_not_load(failure, monkeypatch, request):
    def import_module(name):
        attempts.append(name)
        raise failure(name)

    modes, attempts = ("RGB", "L", "RGBA"), []
    usual = {(name, mode): decode_image(FILES[name], mode) for name in FILES for mode in modes}
    monkeypatch.setattr(_extras, "import_module", import_module)
    _extras.pillow_stands_in.cache_clear()
    request.addfinalizer(_extras.pillow_stands_in.cache_clear)
    for (name, mode), pixels in usual.items():
        assert torch.equal(decode_image(FILES[name], mode), pixels), (name, mode)
    for name in ("png", "webp", "gif animated", "avif"):
        with pytest.raises(sn.FormatError, match="cut off"):
            decode_image(FILES[name][:-1])
    test_16_bit_samples_are_scaled_not_clipped()
    test_exif_orientation_applies_only_on_request("PNG", 6)
    test_xmp_orientation_stands_in_for_exif("WEBP")
    for image, format in ((RGB, "PNG"), (RGB.convert("L"), "PNG"), (RGB, "JPEG")):
        pixels = torch.tensor(np.atleast_3d(image)).permute(2, 0, 1)
        sn.media.save_image(file := io.BytesIO(), pixels, format=format)
        assert_same(pillow(file.getvalue()), pillow(encode(image, format, quality=75)))
    assert attempts == ["torchcodec"]


def test_a_tiff_that_pillow_misreads_is_refused():
    import tifffile

    def saved(pixels):
        tifffile.imwrite(file := io.BytesIO(), pixels, photometric="rgb", planarconfig="separate")
        return file.getvalue()

    planes = np.random.default_rng(0).integers(1 << 16, size=(3, 5, 7), dtype="u2")
    with pytest.raises(sn.FormatError, match=r"separate planes.*tifffile"):
        decode_image(saved(planes))
    assert np.array_equal(decode_image(saved(planes.astype("u1"))), planes.astype("u1"))


def test_16_bit_samples_are_scaled_not_clipped():
    deep = np.random.default_rng(0).integers(0, 1 << 16, (5, 7, 3)).astype(">u2")
    grey = np.ascontiguousarray(deep[:, :, 0])
    assert_same(decode_pixels(png(7, 5, 16, 2, [row.tobytes() for row in deep])), deep >> 8)
    for value in [
        png(7, 5, 16, 0, [row.tobytes() for row in grey]),
        b"P5 7 5 65535 " + grey.tobytes(),
        encode(Image.fromarray(grey.astype(np.uint16)), "TIFF"),
        Image.fromarray(grey.astype(np.uint16)),
        grey,
    ]:
        assert_same(run(value, V.Decode("L")), grey >> 8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_orientation_applies_only_on_request(format, orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x0112] = orientation
    data = encode(RGB, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert_same(hwc(decode_image(data)), pillow(data))
    assert_same(hwc(decode_image(data, exif=True)), upright)
    # Operations see the upright image.
    operations = [V.RandomCrop((30, 41)), V.RandomHorizontalFlip()]
    for seed in range(4):
        for value in (data, Image.open(io.BytesIO(data))):
            actual = run(value, V.Decode(exif=True), *operations, seed=seed)
            assert_same(actual, run(np.asarray(upright), *operations, seed=seed))


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_xmp_orientation_stands_in_for_exif(format):
    data = encode(RGB, format, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    assert_same(hwc(decode_image(data, exif=True)), np.rot90(pillow(data), -1))


@pytest.mark.parametrize("name", ["jpeg", "png"])
def test_any_buffer_or_path_is_accepted_whatever_its_extension(name, tmp_path):
    data = FILES[name]
    path = tmp_path / "é\udcff.gif"
    path.write_bytes(data)
    array = np.frombuffer(data, np.uint8)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        buffers = [bytearray(data), memoryview(data), mapped, array, array.repeat(2)[::2]]
        for value in [*buffers, torch.tensor(array), path, str(path), sn.File(path)]:
            assert_same(hwc(decode_image(value)), pillow(data), type(value))


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_arrays_and_tensors_are_pixels(mode):
    image = noise(9, 7, mode)
    array = np.array(image)
    tensor = torch.from_numpy(array)
    tensor = tensor if mode == "L" else tensor.permute(2, 0, 1).contiguous()
    for value in (array, np.asfortranarray(array), tensor):
        for target in ("L", "RGB", "RGBA"):
            assert_same(run(value, V.Decode(target)), image.convert(target))


def test_the_result_is_the_callers_own():
    array = np.array(RGB)
    decode_pixels(array)[:] = 0
    assert_same(array, RGB)


def test_is_image_goes_by_extension_or_content(tmp_path):
    (tmp_path / "photo").write_bytes(FILES["webp"])
    (tmp_path / "notes").write_text("BMX and P1 are not images")
    assert is_image(RGB)
    assert is_image(sn.File(tmp_path / "photo"))
    assert is_image(sn.File(tmp_path / "unread.JPG"))
    for name in ("notes", "missing", ""):
        assert not is_image(sn.File(tmp_path / name))
    assert not is_image("photo.jpg")


def test_native_info_states_the_limit():
    assert native_info().keys() == {"libjpeg", "simd", "max_pixels"}
    assert native_info()["max_pixels"] == V.Decode().max_pixels


def test_importing_io_loads_neither_torch_nor_pillow():
    code = "import sys, spdl_nodes.io; assert not {'torch', 'PIL'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
