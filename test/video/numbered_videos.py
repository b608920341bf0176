"""Small videos, made by FFmpeg, whose frames show their own numbers."""

import atexit
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

HEIGHT, WIDTH, COUNT = 48, 64, 40
X264 = "-c:v libx264 -preset fast -crf 16 -x264-params keyint=12:scenecut=0:b-adapt=0"
X265 = (
    "-c:v libx265 -preset ultrafast -crf 16 -x265-params "
    "log-level=error:pools=none:frame-threads=1:keyint=12:min-keyint=12:bframes=3:b-adapt=0"
)
VPX = "-g 12 -crf 10 -b:v 1M -deadline good -cpu-used 4"
#: Frame n starts at UNEVEN(n) milliseconds.
UNEVEN = "-vf settb=1/1000,setpts=N*40+floor(N/7)*300+mod(N\\,3)*9 -vsync passthrough"
UNEVEN += " -enc_time_base 1/1000"
RECIPES = {
    "b_frames.mp4": X264,
    "no_b_frames.mp4": f"{X264}:bframes=0",
    "open_gop.mp4": f"{X264}:open-gop=1:bframes=4",
    "open_gop.ts": f"{X264}:open-gop=1:bframes=4",
    "refresh.mp4": f"{X264}:intra-refresh=1:bframes=0:ref=1",
    "uneven.mp4": f"{X264} {UNEVEN}",
    "ten_bits.mp4": f"{X264} -pix_fmt yuv420p10le",
    "interlaced.mp4": f"{X264}:interlaced=1",
    "open_gop_hevc.mp4": X265,
    "layers_hevc.ts": f"{X265}:temporal-layers=1",
    "vp9.webm": f"-c:v libvpx-vp9 {VPX}",
    "hidden_vp8.webm": f"-c:v libvpx {VPX} -auto-alt-ref 1 -lag-in-frames 8",
    "b_frames.avi": "-c:v mpeg4 -q:v 2 -g 12 -bf 2",
    "mpeg2.mpg": "-c:v mpeg2video -q:v 2 -g 12 -bf 2",
    "mjpeg.avi": "-c:v mjpeg -q:v 2 -pix_fmt yuvj422p",
}
#: The same packets in another container.
REMUXED = {
    "open_gop.mkv": ("open_gop.mp4", ""),
    "uneven.mkv": ("uneven.mp4", ""),
    "late.mp4": ("b_frames.mp4", "-output_ts_offset 5"),
    "late.mkv": ("b_frames.mp4", "-output_ts_offset 5"),
    "no_edit_list.mp4": ("b_frames.mp4", "-use_editlist 0 -movflags faststart"),
    "fragments.mp4": ("b_frames.mp4", "-movflags frag_keyframe+empty_moov"),
    "raw.h264": ("b_frames.mp4", ""),
    # FFmpeg stamps these in the order of decoding.
    "false_stamps.mp4": ("b_frames.mp4", "-bsf:v setts=pts=N*512:dts=N*512"),
}
NAMES = [*RECIPES, *REMUXED]


@cache
def folder():
    made = Path(tempfile.mkdtemp(prefix="numbered_videos"))
    atexit.register(shutil.rmtree, made, ignore_errors=True)
    return made


def ffmpeg(arguments, stdin=None):
    """Run it in `folder()`, and return its output."""
    command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *arguments.split()]
    done = subprocess.run(command, input=stdin, cwd=folder(), capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def frames(count=COUNT, height=HEIGHT, width=WIDTH):
    """The top third holds the number's eight bits, and the rest moving colours."""
    n, y, x = np.ogrid[:count, :height, :width]
    waves = [np.sin((x + 2 * n) / 9 + y / 7), np.cos((y - n) / 6 + x / 17), np.sin((x - n - y) / 8)]
    pixels = 128 + 70 * np.stack(waves, -1)
    pixels[:, : height // 3] = 30 + 190 * (n >> (8 * x // width) & 1)[..., None]
    return pixels.astype(np.uint8)


def numbers(data):
    """Read the numbers of `(..., 3, H, W)` frames of any size."""
    height, width = data.shape[-2:]
    cells = data[..., 1, height // 6, [(2 * bit + 1) * width // 16 for bit in range(8)]]
    return ((cells > 128) * 2 ** torch.arange(8)).sum(-1).tolist()


def encode(recipes, pixels=None):
    """Write several files with one process, and return their paths."""
    pixels = frames() if pixels is None else pixels
    height, width = pixels.shape[1:3]
    outputs = " ".join(f"-pix_fmt yuv420p -threads 1 {how} {name}" for name, how in recipes.items())
    ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r 25 -i - {outputs}", pixels.tobytes())
    return [folder() / name for name in recipes]


@cache
def _make_all():
    encode(RECIPES)
    inputs = " ".join(f"-i {source}" for source, _ in REMUXED.values())
    outputs = (
        f"-map {n} -c copy {how} {name}" for n, (name, (_, how)) in enumerate(REMUXED.items())
    )
    ffmpeg(f"{inputs} {' '.join(outputs)}")


def video(name):
    _make_all()
    return folder() / name
