"""`decode_image(device="cuda")`. Pillow is the reference."""

import io
from functools import partial

import numpy as np
import pytest
import torch
import torchcodec.decoders
from fake_gpu import FakeGpu
from PIL import Image, ImageOps

import spdl_nodes as sn

decode = partial(sn.io.decode_image, device="cuda")
REFUSED = b"a comment that the stand-in cannot bear"


def encode(shade=0, mode="RGB", orientation=None, format="JPEG", **options):
    y, x = np.mgrid[:40, :56]
    image = Image.fromarray(np.dstack([2 * x + shade, 3 * y, x + y]).astype(np.uint8))
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.convert(mode).save(file := io.BytesIO(), format, quality=95, **options)
    return file.getvalue()


def assert_like_pillow(gpu, image, data, mode="RGB", exif=False):
    expected = Image.open(io.BytesIO(data))
    expected = np.atleast_3d(
        (ImageOps.exif_transpose(expected) if exif else expected).convert(mode)
    )
    expected = torch.tensor(expected).permute(2, 0, 1)
    assert gpu.holds(image) and image.shape == expected.shape
    assert (image.cpu().float() - expected).abs().mean() < 2


@pytest.fixture
def calls(gpu, monkeypatch):
    """The number of images in each call that nvJPEG has finished."""
    sizes, real = [], torchcodec.decoders.decode_jpeg

    def stand_in(files, mode, device):
        """It is asynchronous, applies EXIF, and fails a whole batch for one image."""
        if any(REFUSED in file.numpy().tobytes() for file in files):
            raise RuntimeError("nvjpegDecode failed: 4")
        pixels, stream = real(files, mode=mode), gpu.current_stream()
        images = [gpu.empty_like(each, stream) for each in pixels]
        stream.enqueue(partial(torch._foreach_copy_, list(map(gpu.raw, images)), pixels))
        return images

    def counted(files, **options):
        images = (stand_in if isinstance(gpu, FakeGpu) else real)(files, **options)
        sizes.append(len(images))
        return images

    monkeypatch.setattr(torchcodec.decoders, "decode_jpeg", counted)
    return sizes


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_plain_jpegs_go_together_and_the_others_by_the_cpu(gpu, calls, mode):
    plain = [encode(0), encode(30, "L"), encode(60, subsampling=0), encode(90, orientation=6)]
    others = [encode(15, "CMYK"), encode(45, progressive=True), encode(75, format="PNG")]
    others.append(encode(105, keep_rgb=True))
    files = [file for pair in zip(plain, others, strict=True) for file in pair]
    for image, file in zip(decode(files, mode), files, strict=True):
        assert_like_pillow(gpu, image, file, mode)
    assert calls == ([] if mode == "RGBA" else [4])


def test_paths_and_orientation(gpu, calls, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(data := encode(orientation=6))
    for exif in False, True:
        assert_like_pillow(gpu, decode(sn.File(path), exif=exif), data, exif=exif)
    assert calls == [1] and decode([]) == []


def test_bad_files_raise_as_on_the_cpu(gpu, calls, tmp_path):
    (path := tmp_path / "cut.jpg").write_bytes(encode()[:-200])
    with pytest.raises(sn.FormatError, match=r"cut\.jpg"):
        decode(path)
    with pytest.raises(sn.FormatError, match="max_pixels"):
        decode(encode(), max_pixels=100)
    for length in 0, 3, 30, 165:
        with pytest.raises(sn.FormatError):
            decode(encode()[:length])
    assert decode(path, allow_truncated=True).shape == (3, 40, 56) and calls == []


@pytest.mark.parametrize("gpu", ["stand-in"], indirect=True)
def test_one_image_that_nvjpeg_refuses_falls_back_alone(gpu, calls):
    files = [encode(0), encode(50, comment=REFUSED), encode(100)]
    with pytest.warns(RuntimeWarning, match="nvjpegDecode failed"):
        images = decode(files)
    for image, file in zip(images, files, strict=True):
        assert_like_pillow(gpu, image, file)
    assert calls == [1, 1]


def test_in_a_graph_with_a_slow_step(gpu, calls):
    files = [encode(10 * shade) for shade in range(12)]
    with sn.source(files).batch(2).map(decode, workers=2) as node:
        seen = [gpu.slow_clone(image) for images in node for image in images]
    gpu.synchronize()
    for image, file in zip(seen, files, strict=True):
        assert_like_pillow(gpu, image, file)


def test_a_list_on_the_cpu_and_a_wrong_device():
    first, second = sn.io.decode_image([encode(), encode(50)])
    assert torch.equal(second, sn.io.decode_image(encode(50))) and not torch.equal(first, second)
    with pytest.raises(ValueError, match="'cpu' or 'cuda', not 'meta'"):
        decode(encode(), device="meta")
