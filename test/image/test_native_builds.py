"""The portable kernels, and a build without libjpeg-turbo, give the same bytes."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from image_samples import encode, fuse, noise, photo
from PIL import Image

import spdl_nodes as sn
from spdl_nodes import vision as V

ROOT = Path(__file__).parents[2]

DECODE_ALL = """
import pickle, sys, warnings
from spdl_nodes.io import FormatError, _image

def decode(pipeline, value, seed):
    try:
        return pipeline.decode(value, seed).tobytes()
    except FormatError as error:
        return str(error)

warnings.simplefilter("always")
results = [decode(*job) for job in pickle.load(sys.stdin.buffer)]
pickle.dump((_image.native_info(), results), sys.stdout.buffer)
"""


def decode_elsewhere(jobs, folder=ROOT, **environment):
    """Return another process's native info, results and standard error."""
    jobs = [(fuse(*operations).pipeline, value, i) for i, (value, *operations) in enumerate(jobs)]
    process = subprocess.run(
        [sys.executable, "-c", DECODE_ALL],
        input=pickle.dumps(jobs),
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
    )
    assert process.returncode == 0, process.stderr.decode()
    return *pickle.loads(process.stdout), process.stderr.decode()


def test_the_portable_path_gives_the_same_bytes():
    rng = np.random.default_rng(0)
    jobs = []
    for i in range(300):
        width, height, *size = np.exp(rng.uniform(0, 5.7, 4)).astype(int).tolist()
        decode = V.Decode(["L", "RGB", "RGBA"][i % 3])
        crop = V.RandomResizedCrop(size, interpolation=["nearest", "bilinear", 3, 1][i % 4])
        jobs.append((encode(noise(width, height)), decode, crop, V.RandomHorizontalFlip()))
    jobs += [(encode(photo(803, 605, grain=0)), V.RandomResizedCrop(30))] * 10
    for i in range(300):
        decode, interpolation = (
            V.Decode(["L", "RGB", "RGBA"][i % 3]),
            ["bilinear", "bicubic"][i % 2],
        )
        colors = V.ColorJitter(0.4, 0.4, 0.4, 0.5), V.RandomGrayscale(), V.GaussianBlur(9)
        policy = V.RandAugment(interpolation=interpolation)
        jobs.append((np.asarray(noise(1 + i % 70, 19, "RGBA")), decode, *colors, policy))
    info, results, _ = decode_elsewhere(jobs, SPDL_NODES_SIMD="0")
    assert info["simd"] == "portable"
    assert results == decode_elsewhere(jobs)[1]


@pytest.mark.timeout(600)
def test_without_libjpeg_the_package_works_and_says_so_once(tmp_path):
    # The optimiser takes most of a build's time, and must change no byte.
    (tmp_path / "setup.py").write_text((ROOT / "setup.py").read_text().replace('"-O3"', '"-O0"'))
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    for source in tmp_path.glob("csrc/*/*.cpp"):
        if source.parent.name != "image":  # The other modules are copied, ready built.
            source.unlink()
    shutil.copytree(
        Path(sn.__file__).parent,
        tmp_path / "spdl_nodes",
        ignore=shutil.ignore_patterns("_native_image*.so", "__pycache__"),
    )
    environment = {
        "SPDL_NODES_LIBJPEG": "0",
        "SPDL_NODES_CUDA": "0",
        "SPDL_NODES_WERROR": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # For ninja.
    }
    command = [sys.executable, "setup.py", "build_ext", "--inplace"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | environment, check=True)

    exif = Image.Exif()
    exif[0x0112] = 7
    turned = encode(photo(120, 90, grain=30), exif=exif, quality=95)
    jobs = [
        (turned, V.RandomResizedCrop(40), V.RandomHorizontalFlip()),
        (turned, V.Decode(exif=True)),
        (turned, V.Decode(max_pixels=100)),
        (turned[:-2], V.CenterCrop(4)),
        (turned[:3000], V.Decode(allow_truncated=True)),
        (encode(noise(30, 20, "CMYK")), V.Decode()),
        (encode(noise(30, 20, "L"), progressive=True), V.Decode("RGBA")),
        (encode(noise(30, 20)), V.Decode("L")),
    ]
    info, results, warnings = decode_elsewhere(jobs, tmp_path)
    assert info["libjpeg"] is None
    assert warnings.count("built without libjpeg-turbo") == 1
    assert "libjpeg-dev" in warnings
    assert results == decode_elsewhere(jobs)[1]
