"""Encoding from YUV planes and with the caller's timestamps, as ffmpeg reads it back."""

import io
from fractions import Fraction

import numpy as np
import pytest
import torch
from numbered_videos import HEIGHT, WIDTH, ffmpeg, folder, frames, numbers

from spdl_nodes import media

SIZE = (HEIGHT, WIDTH)
PIXELS = torch.from_numpy(frames(9)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("name", ["own.mp4", "own.mkv"])
def test_frames_keep_the_callers_timestamps(name):
    pts = torch.tensor([500, 540, 541, 900, 933, 2000, 2040, 2111, 7000])
    with media.Writer(path := folder() / name) as writer:
        track = writer.add_video(SIZE, 25, time_base=Fraction(1, 1000), preset="veryfast")
        track.write(PIXELS[0], 500), track.write(PIXELS[1:], pts[1:])
    listing = ffmpeg(f"-copyts -i {name} -vsync passthrough -enc_time_base 1/1000 -f framecrc -")
    rows = [line.split(b",") for line in listing.splitlines() if not line.startswith(b"#")]
    assert [int(row[2]) for row in rows] == pts.tolist()
    video = media.load_video(path)
    assert numbers(video.data) == list(range(9))
    assert video.pts_seconds.tolist() == pytest.approx((pts / 1000).tolist())


@pytest.mark.parametrize("format", ["yuv420p", "nv12", "yuv444p"])
def test_planes_reach_the_encoder_untouched(format):
    planes = media.FilterGraph(f"format={format}")(PIXELS)
    with media.Writer(folder() / "planes.mkv") as writer:
        options = {"qp": 0, "colorspace": "bt709"}
        track = writer.add_video(SIZE, 25, yuv=True, pixel_format=format, options=options)
        track.write(planes[0]), track.write(planes[1:])
    assert ffmpeg(f"-i planes.mkv -f rawvideo -pix_fmt {format} -") == planes.numpy().tobytes()
    assert media.demux(folder() / "planes.mkv").video.codec_parameters.color_space == "bt709"


@pytest.mark.parametrize(
    ("message", "options", "pts"),
    [
        ("need each other", {}, [0, 1]),
        ("need each other", {"time_base": 0.001}, None),
        ("must rise.* 5 after 5", {"time_base": 0.001}, [5, 5]),
        ("from 0 or later", {"time_base": 0.001}, [-1, 5]),
        ("2 whole numbers", {"time_base": 0.001}, np.array([0.0, 0.04])),
        ("2 whole numbers", {"time_base": 0.001}, [0]),
        ("time_base must be", {"time_base": 1 / 30}, [0, 1]),
        (r"takes frames of \(1, 72, 64\)", {"yuv": True}, None),
        ("pixel_format", {"yuv": True, "pixel_format": "rgb24"}, None),
    ],
)
def test_mistakes_are_explained(message, options, pts):
    with (
        pytest.raises((TypeError, ValueError), match=message),
        media.Writer(io.BytesIO(), format="mp4") as writer,
    ):
        writer.add_video(SIZE, 25, **options).write(PIXELS[:2], pts)


@pytest.mark.parametrize(
    "options",
    [
        {"options": {"colorspace": "bt709"}},
        {"options": {"colorspace": "bt2020nc", "color_range": "pc"}},
        {"options": {"color_range": "pc"}},
        {"codec": "mjpeg"},
    ],
    ids=str,
)
def test_rgb_is_converted_as_the_header_says(options):
    color = torch.tensor([200, 40, 60], dtype=torch.uint8)
    with media.Writer(folder() / "color.mkv", options={"flush_packets": 0}) as writer:
        writer.add_video((16, 16), 25, **options).write(color[:, None, None].expand(3, 16, 16))
    shown = ffmpeg("-i color.mkv -f rawvideo -pix_fmt rgb24 -")
    assert list(shown[:3]) == pytest.approx(color.tolist(), abs=3)


def test_a_format_that_would_drop_the_timestamps_is_refused():
    with pytest.raises(ValueError, match="with time_base"):
        media.Writer(io.BytesIO(), format="h264").add_video(SIZE, 25, time_base=0.001)
