"""Builds the native modules. They use no torch symbol, so one build serves every torch.

SPDL_NODES_LIBJPEG=0 builds without libjpeg-turbo, and SPDL_NODES_CUDA=0 without the CUDA kernel.
SPDL_NODES_WERROR=1 makes errors of warnings, and of an nvcc that cannot build the kernel.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.errors import CompileError
from torch.utils.cpp_extension import BuildExtension

IMAGE_SOURCES = Path("csrc/image")
CUDA_SOURCES = Path("csrc/cuda")
CUDA_MODULE = "spdl_nodes.io._native_cuda"
STRICT = os.environ.get("SPDL_NODES_WERROR") == "1"
NEEDS_LIBJPEG = {"jpeg.cpp", "jpeg_huffman.cpp"}

LIBJPEG_PROBE = """
#include <cstdio>
#include <jpeglib.h>
// Older releases give wrong pixels, or hang, when they skip rows.
static_assert(LIBJPEG_TURBO_VERSION_NUMBER >= 2001000);
int main(int argc, char**) { return argc > 1 ? jpeg_skip_scanlines(nullptr, 0) : 0; }
"""


def has_libjpeg_turbo() -> bool:
    if os.environ.get("SPDL_NODES_LIBJPEG") == "0":
        return False
    compiler = os.environ.get("CXX") or sysconfig.get_config_var("CXX") or "c++"
    flags = " ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "CXXFLAGS", "LDFLAGS"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(LIBJPEG_PROBE)
        command = [*shlex.split(f"{compiler} {flags}"), "-std=c++20", "probe.cpp", "-ljpeg"]
        try:
            return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
        except OSError:
            return False


def compiler_flags() -> list[str]:
    # Fused multiply-adds would make resize weights and random crops differ between machines.
    flags = ["-std=c++20", "-O3", "-g1", "-ffp-contract=off", "-fvisibility=hidden"]
    flags += ["-Wall", "-Wextra"]
    if STRICT:
        flags.append("-Werror")
    return flags


def headers(folder: Path) -> list[str]:
    return [str(path) for path in sorted([*folder.glob("*.h"), *folder.parent.glob("*.h")])]


def plain_extension(folder: Path) -> Extension:
    """Describe the module of a folder in csrc that needs no library."""
    name = "nv12" if folder == CUDA_SOURCES else folder.name  # The kernel's twin for the CPU.
    return Extension(
        f"spdl_nodes.io._native_{name}",
        sources=[str(path) for path in sorted(folder.glob("*.cpp"))],
        depends=headers(folder),
        extra_compile_args=compiler_flags(),
        language="c++",
    )


def image_extension() -> Extension:
    libjpeg = has_libjpeg_turbo()
    if not libjpeg:
        print("Building without libjpeg-turbo 2.1+: JPEGs will decode slower.", file=sys.stderr)
    return Extension(
        "spdl_nodes.io._native_image",
        sources=[
            str(path)
            for path in sorted(IMAGE_SOURCES.glob("*.cpp"))
            if libjpeg or path.name not in NEEDS_LIBJPEG
        ],
        depends=headers(IMAGE_SOURCES),
        define_macros=[("SPDL_NODES_LIBJPEG", "1")] if libjpeg else [],
        libraries=["jpeg"] if libjpeg else [],
        # This changes no result, and lets loops that compare floats be vectorised.
        extra_compile_args=[*compiler_flags(), "-fno-trapping-math"],
        language="c++",
    )


def find_nvcc() -> str | None:
    if os.environ.get("SPDL_NODES_CUDA") == "0" or sys.platform != "linux":
        return None
    named = [Path(home, "bin", "nvcc") for home in [os.environ.get("CUDA_HOME")] if home]
    return next(filter(None, map(shutil.which, [*named, "nvcc", "/usr/local/cuda/bin/nvcc"])), None)


def nvcc_command(nvcc: str, target: Path) -> list[str]:
    """Compile and link in one call. torch would refuse an nvcc that is not of its own release."""
    host = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", *(["-Werror"] if STRICT else [])]
    return [
        *(nvcc, "-shared", "-std=c++20", "-O2", "--threads=2", "-Xcompiler", ",".join(host)),
        *(["-Werror=all-warnings"] if STRICT else []),
        "--fmad=false",  # So that the GPU gives the CPU's pixels, bit for bit.
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
        *("-cudart=static", "-Xlinker", "--exclude-libs,ALL"),
        # nvcc looks only in lib64, but its pip and conda packages use lib.
        f"-L{Path(nvcc).resolve().parent.parent / 'lib'}",
        *(f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")),
        *(str(CUDA_SOURCES / "on_gpu.cu"), "-o", str(target)),
    ]


def all_extensions() -> list[Extension]:
    folders = {path.parent for path in Path("csrc").glob("*/*.cpp")} - {IMAGE_SOURCES}
    extensions = [image_extension(), *map(plain_extension, sorted(folders))]
    if CUDA_SOURCES in folders and find_nvcc():
        extensions.append(Extension(CUDA_MODULE, sources=[], optional=not STRICT))
    return extensions


class Build(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # setuptools compares only timestamps, and would miss that libjpeg-turbo has been installed
        # since the last build. ninja still compiles just what has changed.
        self.force = True

    def build_extension(self, extension: Extension) -> None:
        if extension.name != CUDA_MODULE:
            super().build_extension(extension)
            return
        target = Path(self.get_ext_fullpath(CUDA_MODULE))
        target.parent.mkdir(parents=True, exist_ok=True)
        for stale in target, Path("spdl_nodes/io", target.name):
            stale.unlink(missing_ok=True)
        try:
            subprocess.run(nvcc_command(str(find_nvcc()), target), check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            # setuptools goes on with a warning, if the extension is optional.
            raise CompileError(
                f"{find_nvcc()} cannot build the CUDA kernel, which needs CUDA 12 or later and a "
                "host compiler that it supports. SPDL_NODES_CUDA=0 builds without the kernel."
            ) from error


if __name__ == "__main__":
    setup(ext_modules=all_extensions(), cmdclass={"build_ext": Build})
