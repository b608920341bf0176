"""Colours, crops, sizes and rotation, against FFmpeg, torchcodec and torch."""

import struct
from functools import cache

import numpy as np
import pytest
import torch
from numbered_videos import HEIGHT, WIDTH, encode, ffmpeg, folder, frames, video
from torch.nn.functional import interpolate
from torchcodec import ffmpeg_major_version
from torchcodec.decoders import VideoDecoder

from spdl_nodes import media
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.io._picture import Picture

FORMATS = [
    *("yuv420p", "yuv422p", "yuv444p", "yuv440p", "yuva420p", "gray", "gray10le"),
    *("yuv420p10le", "yuv444p12le", "yuv411p", "bgr0"),
]
LUMA_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}


def difference(a, b):
    assert a.shape == b.shape
    return (a.float() - b.float()).abs()


def resized(data, size):
    return interpolate(data.float(), size, mode="bilinear", antialias=True)


@cache
def odd_sized():
    paths = encode({f"{f}.mkv": f"-c:v ffv1 -pix_fmt {f}" for f in FORMATS}, frames(2, 45, 67))
    return dict(zip(FORMATS, paths, strict=True))


@pytest.mark.parametrize("pixel_format", FORMATS)
def test_each_pixel_format_at_an_odd_size(pixel_format):
    path = odd_sized()[pixel_format]
    got = media.load_video(path).data
    assert got.dtype == torch.uint8 and got.is_contiguous(memory_format=torch.channels_last)
    original = torch.from_numpy(frames(2, 45, 67)).permute(0, 3, 1, 2).float()
    if "gray" in pixel_format:
        original = torch.einsum("tchw,c->thw", original, torch.tensor([0.299, 0.587, 0.114]))
        original = original[:, None].expand_as(got)
    is_subsampled = "yuv" in pixel_format and "444" not in pixel_format
    assert difference(got, original).mean() < (6 if is_subsampled else 1)
    assert is_subsampled or difference(got, original).max() <= 2

    cut = got[:, :, 19:44, 5:66]
    assert torch.equal(media.load_video(path, crop=(19, 5, 25, 61)).data, cut)
    for size in [(9, 20), (25, 33), (40, 61), (50, 90)]:
        small = media.load_video(path, size=size, crop=(19, 5, 25, 61)).data
        assert difference(small, resized(cut, size)).max() <= 3.5
        assert difference(small, resized(cut, size)).mean() < 0.8


@pytest.mark.parametrize("bits", [8, 10, 16])
@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", LUMA_WEIGHTS)
def test_conversion_is_the_standards_arithmetic(matrix, full_range, bits):
    rng, dtype = np.random.default_rng(0), np.uint8 if bits == 8 else np.uint16
    planes = [rng.integers(2**bits, size=s, dtype=dtype) for s in ((21, 75), (11, 38), (11, 38))]
    got = ImagePipeline().decode(Picture(tuple(planes), bits, matrix, full_range, 1, (21, 75)))
    level, (red, blue) = 2 ** (bits - 8), LUMA_WEIGHTS[matrix]
    y = planes[0] / (2**bits - 1) if full_range else (planes[0] / level - 16) / 219
    rows = [plane.repeat(2, 0).astype(float) for plane in planes[1:]]
    if bits > 8:
        # Keys' cubic with a = -0.6, at each luma row's distance from each chroma row.
        d = np.abs((np.arange(22)[:, None] - 0.5) / 2 - np.arange(-2, 13))
        far = -0.6 * (d - 1) * (d - 2) ** 2 * (d < 2)
        weights = np.where(d < 1, 1.4 * d**3 - 2.4 * d**2 + 1, far)
        padded = np.pad(np.float64(planes[1:]), ((0, 0), (2, 2), (0, 0)), "edge")
        rows = np.floor(weights @ padded + 0.500001).clip(0, 2**bits - 1)
    u, v = (
        (each.repeat(2, 1)[:21, :75] - 128 * level) / (2**bits - 1 if full_range else 224 * level)
        for each in rows
    )
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    expected = 255 * np.dstack([r, (y - red * r - blue * b) / (1 - red - blue), b]).clip(0, 1)
    assert np.abs(got - expected).max() <= 0.501


def test_the_matrix_and_the_range_come_from_the_stream():
    recipes = {
        f"{space}_{levels}.{container}": f"-c:v libx264 -qp 0 -colorspace {space} "
        f"-color_range {levels} -vf scale=out_color_matrix={space[:6]}:out_range={levels}"
        for space in ("bt470bg", "bt709", "bt2020nc")
        for levels in ("tv", "pc")
        for container in ("mp4", "mkv")
    }
    for path in encode(recipes, frames(2)):
        assert difference(media.load_video(path).data, VideoDecoder(path)[:]).max() <= 3, path


@pytest.mark.skipif(ffmpeg_major_version > 6, reason="only FFmpeg 5's filter has been compared")
def test_sharp_colours_in_ten_bits_are_torchcodecs():
    ffmpeg("-f lavfi -i testsrc=64x48 -frames 1 -c:v ffv1 -pix_fmt yuv420p10le sharp.mkv")
    path = folder() / "sharp.mkv"
    off = difference(media.load_video(path).data, VideoDecoder(path)[:])
    # Bilinear chroma rows would make it 25. In row 2, swscale drops the tap above the picture.
    assert off[:, :, [0, 1, *range(3, 48)]].max() <= 4
    assert off[:, :, 2].max() <= 8


@pytest.mark.parametrize("name", ["b_frames.mp4", "bgr0.mov"])
def test_rotation_and_mirrors_are_ffmpegs(name):
    path = encode({name: "-c:v png -pix_fmt rgb24"}, frames(2))[0] if "bgr" in name else video(name)
    data = bytearray(path.read_bytes())
    at, one = data.rindex(b"tkhd") + 44, 1 << 16
    signs = [(a, b) for a in (one, -one) for b in (one, -one)]
    matrices = [(a, 0, 0, b) for a, b in signs] + [(0, a, b, 0) for a, b in signs]
    for n, (a, b, c, d) in enumerate(matrices):
        struct.pack_into(">5i", data, at, a, b, 0, c, d)
        (folder() / f"turned{n}.mp4").write_bytes(data)
    inputs = " ".join(f"-i turned{n}.mp4" for n in range(8))
    ffmpeg(inputs + "".join(f" -map {n} -frames 1 -pix_fmt rgb24 turned{n}.rgb" for n in range(8)))
    for n in range(8):
        path, size = folder() / f"turned{n}.mp4", (HEIGHT, WIDTH) if n < 4 else (WIDTH, HEIGHT)
        expected = torch.from_numpy(np.fromfile(path.with_suffix(".rgb"), np.uint8))
        got = media.load_video(path, [0]).data
        assert difference(got, expected.view(1, *size, 3).permute(0, 3, 1, 2)).max() <= 3, n
        assert torch.equal(next(media.stream_video(path, 1)).data, got)
        assert (media.probe(path).video.height, media.probe(path).video.width) == size
        small = media.load_video(path, [0], (15, 22), crop=(3, 7, 41, 30)).data
        assert difference(small, resized(got[:, :, 3:44, 7:37], (15, 22))).max() <= 3.5, n


def test_anamorphic_video_keeps_its_stored_pixels():
    (path,) = encode({"wide.mp4": "-c:v libx264 -vf setsar=4/3"}, frames(2))
    assert media.load_video(path).data.shape == (2, 3, HEIGHT, WIDTH)
    assert media.probe(path).video.pixel_aspect_ratio * 3 == 4


def test_a_false_size_in_the_container_is_not_believed():
    data = bytearray(video("b_frames.mp4").read_bytes())
    struct.pack_into(">HH", data, data.rindex(b"avc1") + 28, 85, 48)
    assert torch.equal(
        media.load_video(data, [5]).data, media.load_video(video("late.mp4"), [5]).data
    )
