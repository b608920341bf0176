"""The kernel, through its twin on the CPU and on a real GPU."""

import itertools
import subprocess

import pytest
import torch
from torch.nn.functional import interpolate

import spdl_nodes as sn
from spdl_nodes.io import _native_nv12, nv12_to_rgb
from spdl_nodes.io._image_pipeline import ImagePipeline
from spdl_nodes.io._nv12 import Surface, make_job
from spdl_nodes.io._picture import Picture

WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}
COLORS = pytest.mark.parametrize(
    ("matrix", "full"), list(itertools.product(WEIGHTS, [False, True]))
)
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def noise(count, height, width, top=256):
    generator = torch.Generator().manual_seed(height * width)
    frames = torch.randint(top, (count, height * 3 // 2, width), generator=generator)
    return frames.to(torch.uint8) if top == 256 else frames


def planes(frames):
    height = frames.shape[1] // 3 * 2
    chroma = frames[:, height:].double().unflatten(2, (-1, 2)).permute(0, 3, 1, 2)
    chroma = chroma.repeat_interleave(2, 2).repeat_interleave(2, 3)
    return torch.cat([frames[:, None, :height].double(), chroma], 1)


def standard(yuv, matrix="bt709", full=False, bits=8):
    """Undo the standards' quantisation and their forward matrix, in float64."""
    red, blue = WEIGHTS[matrix]
    luma = torch.tensor([red, 1 - red - blue, blue], dtype=torch.float64)
    unit = torch.eye(3, dtype=torch.float64)
    forward = torch.stack(
        [luma, (unit[2] - luma) / (2 - 2 * blue), (unit[0] - luma) / (2 - 2 * red)]
    )
    step = 2 ** (bits - 8)
    zero = torch.tensor([0 if full else 16, 128, 128]) * step
    span = torch.tensor([2**bits - 1] * 3) if full else torch.tensor([219, 224, 224]) * step
    signal = (yuv - zero.view(3, 1, 1)) / span.view(3, 1, 1)
    return (255 * torch.einsum("cs,nshw->nchw", forward.inverse(), signal)).clamp(0, 255)


def assert_rounds(result, exact):
    assert result.shape == exact.shape and result.dtype == torch.uint8
    assert (result.cpu() - exact).abs().max() <= 0.51


@DEVICES
@COLORS
def test_it_is_the_standards_arithmetic_rounded(device, matrix, full):
    # A block is 128 by 8 pixels.
    for height, width in (2, 2), (6, 126), (8, 128), (10, 130), (34, 262):
        frames = noise(3, height, width)
        result = nv12_to_rgb(frames.to(device), matrix, full)
        assert_rounds(result, standard(planes(frames), matrix, full))
        assert result.device.type == device and result.permute(0, 2, 3, 1).is_contiguous()


@COLORS
def test_color_bars_are_within_two_levels_of_ffmpeg(matrix, full):
    colors = f"color_matrix={matrix}:{{0}}_range={'pc' if full else 'tv'}"
    raw = ["-frames:v", "1", "-f", "rawvideo", "-pix_fmt"]

    def ffmpeg(*arguments, **options):
        command = ["ffmpeg", "-v", "error", *arguments, "-"]
        return subprocess.run(command, capture_output=True, check=True, **options).stdout

    scale = f"format=rgb24,scale=out_{colors.format('out')}"
    bars = ffmpeg("-f", "lavfi", "-i", "smptebars=s=154x50", "-vf", scale, *raw, "nv12")
    scale = f"scale=in_{colors.format('in')}:flags=neighbor+accurate_rnd+full_chroma_int"
    given = ["-f", "rawvideo", "-pix_fmt", "nv12", "-s", "154x50", "-i", "-"]
    rgb = ffmpeg(*given, "-vf", scale, *raw, "rgb24", input=bars)
    expected = torch.tensor(list(rgb)).view(1, 50, 154, 3).permute(0, 3, 1, 2)
    frames = torch.tensor(list(bars), dtype=torch.uint8).view(1, 75, 154)
    assert (nv12_to_rgb(frames, matrix, full) - expected).abs().max() <= 2
    assert (nv12_to_rgb(frames, matrix, not full) - expected).abs().max() > 10


@DEVICES
@pytest.mark.parametrize("crop", [None, (1, 3, 37, 131), (39, 139, 1, 1), (2, 0, 9, 8)])
@pytest.mark.parametrize("size", [None, (7, 33), (50, 9), (83, 150), (1, 1)])
def test_crop_and_resize_are_torchs_with_antialiasing(device, crop, size):
    frames = noise(2, 40, 140)
    top, left, height, width = crop or (0, 0, 40, 140)
    yuv = planes(frames)[:, :, top : top + height, left : left + width]
    if size:
        yuv = interpolate(yuv, size, mode="bilinear", antialias=True)
    assert_rounds(nv12_to_rgb(frames.to(device), crop=crop, size=size), standard(yuv))


@DEVICES
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [(10, 134), (9, 35)])
def test_it_reads_padded_rows_and_writes_only_the_output(device, channels_last, size):
    frames = noise(4, 10, 160).to(device)[::2, :, 3:137]
    expected = nv12_to_rgb(frames.contiguous().cpu(), size=size)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    for left, bgr in itertools.product(range(4), [False, True]):
        whole = torch.full((4, 3, 12, 140), 7, dtype=torch.uint8).contiguous(memory_format=layout)
        part = slice(1, 3), slice(None), slice(1, 1 + size[0]), slice(left, left + size[1])
        written = whole.to(device, copy=True)
        out = written[part]
        assert nv12_to_rgb(frames, size=size, bgr=bgr, out=out) is out
        whole[part] = expected.flip(1) if bgr else expected
        assert torch.equal(written.cpu(), whole)


@DEVICES
def test_odd_inputs(device):
    assert nv12_to_rgb(noise(0, 4, 4).to(device)).shape == (0, 3, 4, 4)
    for frames in noise(2, 4, 12)[:, :, ::2], noise(1, 2, 2).expand(70_000, 3, 2):
        assert_rounds(nv12_to_rgb(frames.to(device)), standard(planes(frames)))


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("size", [(16, 13), (5, 6)])
def test_ten_bits_turned_cropped_and_flipped(turns, flip, size):
    levels = noise(1, 16, 22, top=1024)
    words = (levels << 6).to(torch.uint16)
    surface = Surface(words.data_ptr(), words[0, 16].data_ptr(), 0, 44, 10, 16, 22)
    out = torch.empty(1, 3, *size, dtype=torch.uint8)
    _native_nv12.convert(*make_job(surface, out, "bt2020", flip, (0, 3, 16, 13), turns, flip), 0, 0)
    yuv = planes(levels)
    # Keys' cubic with a = -0.6, at each luma row's distance from each chroma row.
    d = ((torch.arange(16).double()[:, None] - 0.5) / 2 - torch.arange(-2, 10)).abs()
    weights = torch.where(
        d < 1, 1.4 * d**3 - 2.4 * d**2 + 1, -0.6 * (d - 1) * (d - 2) ** 2 * (d < 2)
    )
    padded = yuv[:, 1:, 2 * torch.arange(-2, 10).clamp(0, 7)]
    yuv[:, 1:] = (weights @ padded + 0.500001).floor().clamp(0, 1023)
    yuv = yuv.rot90(turns, (2, 3))[:, :, :16, 3:16]
    exact = interpolate(standard(yuv, "bt2020", flip, 10), size, mode="bilinear", antialias=True)
    assert_rounds(out, exact.flip(3) if flip else exact)


@pytest.mark.parametrize("bits", [8, 10, 12])
@pytest.mark.parametrize("height", [2, 4, 18])
def test_sharp_colours_are_those_of_the_cpu_path(bits, height):
    levels = noise(1, height, 22, top=2**bits)[0]
    stored = levels if bits == 8 else (levels << 16 - bits).to(torch.uint16)
    pitch = 22 * stored.itemsize
    surface = Surface(stored.data_ptr(), stored[height].data_ptr(), 0, pitch, bits, height, 22)
    out = torch.empty(1, 3, height, 22, dtype=torch.uint8)
    _native_nv12.convert(*make_job(surface, out, "bt709", False), 0, 0)
    parts = levels[:height], levels[height:, ::2], levels[height:, 1::2]
    apart = tuple(part.to(stored.dtype).contiguous().numpy() for part in parts)
    expected = ImagePipeline().decode(Picture(apart, bits, "bt709", False, 1, (height, 22)))
    assert (out[0].permute(1, 2, 0).int() - torch.from_numpy(expected)).abs().max() <= 1


FRAMES = noise(2, 4, 6)


@pytest.mark.parametrize(
    ("frames", "options", "error", "words"),
    [
        (FRAMES.numpy(), {}, TypeError, "uint8 tensor, got ndarray"),
        (FRAMES.float(), {}, TypeError, "got torch.float32"),
        (FRAMES[0], {}, ValueError, r"got \(6, 6\)"),
        (FRAMES[:, :5], {}, ValueError, "even H and W"),
        (FRAMES[:, :, :5], {}, ValueError, "even H and W"),
        (FRAMES.to("meta"), {}, ValueError, "not on meta"),
        (FRAMES, {"matrix": "709"}, ValueError, "matrix must be"),
        (FRAMES, {"crop": (0, 1, 4, 6)}, ValueError, "inside frames"),
        (FRAMES, {"crop": (-1, 0, 2, 2)}, ValueError, "inside frames"),
        (FRAMES, {"crop": (0, 0, 2.0, 2)}, TypeError, "whole pixels"),
        (FRAMES, {"size": 4}, TypeError, r"size must be \(H, W\)"),
        (FRAMES, {"size": (0, 4)}, ValueError, "from 1 to"),
        (FRAMES, {"out": torch.empty(2, 3, 4, 6)}, ValueError, "out must be torch.uint8"),
        (FRAMES, {"out": FRAMES[:, None, :4].clone().expand(2, 3, 4, 6)}, ValueError, "expanded"),
        (FRAMES, {"out": FRAMES.view(2, 3, 2, 6), "size": (2, 6)}, ValueError, "overlaps"),
    ],
)
def test_bad_arguments(frames, options, error, words):
    with pytest.raises(error, match=words):
        sn.io.nv12_to_rgb(frames, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [None, (224, 224)])
def test_the_gpu_gives_the_twins_bytes_on_the_callers_stream(size):
    frames = noise(2, 1080, 1920)
    source, late = frames.cuda(), torch.zeros_like(frames, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        result = nv12_to_rgb(late.copy_(source), size=size)
    stream.synchronize()
    assert torch.equal(result.cpu(), nv12_to_rgb(frames, size=size))
