"""`spdl-nodes doctor`: what is active, and how to get what is not."""

import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Literal

from spdl_nodes import __version__

REQUIRED_PACKAGES = ("torch", "torchdata", "torchcodec", "numpy", "fsspec", "tqdm")
EXTRAS = {
    "av": (["av"], "filter graphs, bitstream filters and remuxing"),
    "text": (["tokenizers"], "tokenizing"),
    "tables": (["pyarrow"], "Parquet and Arrow"),
    "config": (["hydra-core", "pyyaml"], "graphs from configuration files"),
    "plot": (["matplotlib"], "plots"),
    "s3": (["s3fs"], "s3:// URLs"),
    "gcs": (["gcsfs"], "gs:// URLs"),
    "lightning": (["lightning"], "sn.lightning"),
    "hf": (["transformers", "accelerate"], "sn.hf"),
}
REBUILD = "run `make test` or `pip install .` in the source folder"


@dataclass(frozen=True)
class Finding:
    #: "off" is an optional part that is absent; "broken" is a part that the package needs.
    status: Literal["ok", "off", "broken"]
    detail: str
    fix: str = ""


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def _install(apt: str, dnf: str, pacman: str, brew: str) -> str:
    if sys.platform == "darwin":
        return f"brew install {brew}"
    return f"apt install {apt}, dnf install {dnf} or pacman -S {pacman}"


def _package(name: str) -> Finding:
    try:
        import_module(name)
    except Exception as error:
        return Finding("broken", _first_line(error), f"pip install --force-reinstall {name}")
    return Finding("ok", version(name))


def _torchcodec() -> Finding:
    from spdl_nodes.io._extras import require_torchcodec

    try:
        require_torchcodec()
    except Exception as error:
        if isinstance(error.__cause__, OSError) and isinstance(error, ImportError):
            problem, _, fix = str(error).partition("; ")
            return Finding("broken", problem, fix)
    return _package("torchcodec")


def _native_images() -> Finding:
    try:
        from spdl_nodes.io._image import native_info

        info = native_info()
    except Exception as error:
        return Finding("broken", _first_line(error), f"to build the native module, {REBUILD}")
    return Finding("ok", f"{info['simd']} resize; images of up to {info['max_pixels']:,} pixels")


def _parsers() -> Finding:
    try:
        from spdl_nodes.io._compression import zlib
        from spdl_nodes.io._native_formats import CRC32C
    except Exception as error:
        return Finding("broken", _first_line(error), f"to build the native module, {REBUILD}")
    detail = f"{CRC32C} CRC32C; gzip and ZIP inflate with"
    if zlib.__name__ == "zlib":
        return Finding("off", f"{detail} zlib, which is slower than isal", "pip install isal")
    return Finding("ok", f"{detail} isal {version('isal')}")


def _jpeg() -> Finding:
    from spdl_nodes.io._image import native_info

    if libjpeg := native_info()["libjpeg"]:
        return Finding("ok", f"libjpeg-turbo {libjpeg}; decodes only the crop")
    headers = _install("libjpeg-dev", "libjpeg-turbo-devel", "libjpeg-turbo", "jpeg-turbo")
    return Finding(
        "off",
        "built without libjpeg-turbo; torchcodec decodes whole images, which is slower",
        f"{headers}; then {REBUILD}",
    )


def _ffmpeg() -> Finding:
    try:
        import torchcodec
    except OSError:
        return Finding("off", "it is reached through torchcodec, which does not load")
    if major := torchcodec.ffmpeg_major_version:
        return Finding("ok", f"version {major}")
    return Finding(
        "off",
        "torchcodec found no FFmpeg libraries; audio and video need them, images do not",
        _install("ffmpeg", "ffmpeg-free", "ffmpeg", "ffmpeg"),
    )


def _cuda() -> Finding:
    import torch

    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return Finding("ok", f"CUDA {torch.version.cuda}: {', '.join(names)}")
    if torch.version.cuda is None:
        fix = "if this machine has an NVIDIA GPU, install a CUDA build of torch"
        return Finding("off", "this torch was built without CUDA", fix)
    fix = f"if this machine has an NVIDIA GPU, install a driver for CUDA {torch.version.cuda}"
    return Finding("off", "torch sees no GPU", fix)


def _cuda_kernel() -> Finding:
    try:
        module = import_module("spdl_nodes.io._native_cuda")
    except ModuleNotFoundError:
        fix = f"put nvcc 12 or later on PATH; then {REBUILD}"
        return Finding("off", "built without it; only video on a GPU needs it", fix)
    major, minor = divmod(module.CUDA_VERSION // 10, 100)
    detail = f"built by CUDA {major}.{minor}, for compute capability 8.0 and up"
    import torch

    if torch.cuda.is_available():
        from spdl_nodes.io import nv12_to_rgb

        try:
            nv12_to_rgb(torch.zeros(1, 3, 2, dtype=torch.uint8, device="cuda")).cpu()
        except RuntimeError as error:
            fix = f"update the driver, or rebuild with the nvcc of CUDA {torch.version.cuda}"
            return Finding("off", f"{detail}, but {_first_line(error)}", fix)
    return Finding("ok", detail)


def _nvdec() -> Finding:
    try:
        module = import_module("PyNvVideoCodec")
    except ModuleNotFoundError:
        fix = "pip install 'spdl_nodes[nvdec]'"
        return Finding("off", "no PyNvVideoCodec, for decoding video on a GPU", fix)
    except Exception as error:
        fix = "install NVIDIA's driver; in a container, add 'video' to NVIDIA_DRIVER_CAPABILITIES"
        return Finding("off", f"PyNvVideoCodec does not load: {_first_line(error)}", fix)
    return Finding("ok", f"PyNvVideoCodec {module.__version__}")


def _extra(name: str) -> Finding:
    """It imports nothing, since these packages take seconds to load."""
    packages, purpose = EXTRAS[name]
    try:
        return Finding("ok", ", ".join(f"{package} {version(package)}" for package in packages))
    except PackageNotFoundError as error:
        return Finding(
            "off", f"no {error.name}, for {purpose}", f"pip install 'spdl_nodes[{name}]'"
        )


def run_doctor() -> int:
    """Print one line a part. Return 1 if a part that the package needs is broken."""
    checks: dict[str, Callable[[], Finding]] = {
        **{name: partial(_package, name) for name in REQUIRED_PACKAGES},
        "torchcodec": _torchcodec,
        "native code": _native_images,
        "parsers": _parsers,
        "JPEG": _jpeg,
        "FFmpeg": _ffmpeg,
        "CUDA": _cuda,
        "CUDA kernel": _cuda_kernel,
        "NVDEC": _nvdec,
        **{f"[{name}]": partial(_extra, name) for name in EXTRAS},
    }
    print(f"spdl_nodes {__version__}, Python {platform.python_version()}, {platform.platform()}")
    broken = False
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:
            finding = Finding("broken", f"cannot be checked: {_first_line(error)}")
        print(f"{finding.status:7}{name:13}{finding.detail}", flush=True)
        if finding.fix:
            print(f"{'':20}Fix: {finding.fix}", flush=True)
        broken |= finding.status == "broken"
    return int(broken)
