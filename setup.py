"""Builds the native modules. They use no torch symbol, so one build serves every torch.

SPDL_NODES_LIBJPEG=0 builds without libjpeg-turbo. SPDL_NODES_WERROR=1 makes warnings errors.
"""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension

IMAGE_SOURCES = Path("csrc/image")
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
    if os.environ.get("SPDL_NODES_WERROR") == "1":
        flags.append("-Werror")
    return flags


def plain_extension(name: str) -> Extension:
    """Describe the module of a folder in csrc that needs no library."""
    folder = Path("csrc", name)
    return Extension(
        f"spdl_nodes.io._native_{name}",
        sources=[str(path) for path in sorted(folder.glob("*.cpp"))],
        depends=[str(path) for path in sorted([*folder.glob("*.h"), *folder.parent.glob("*.h")])],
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
        depends=[str(path) for path in sorted(IMAGE_SOURCES.glob("*.h"))],
        define_macros=[("SPDL_NODES_LIBJPEG", "1")] if libjpeg else [],
        libraries=["jpeg"] if libjpeg else [],
        # This changes no result, and lets loops that compare floats be vectorised.
        extra_compile_args=[*compiler_flags(), "-fno-trapping-math"],
        language="c++",
    )


class Build(BuildExtension):
    def finalize_options(self) -> None:
        super().finalize_options()
        # setuptools compares only timestamps, and would miss that libjpeg-turbo has been installed
        # since the last build. ninja still compiles just what has changed.
        self.force = True


extensions = [image_extension(), plain_extension("formats"), plain_extension("ranges")]
setup(ext_modules=extensions, cmdclass={"build_ext": Build})
