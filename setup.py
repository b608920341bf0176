"""Builds the native modules. They use no torch symbol, so one build serves every torch.

SPDL_NODES_LIBJPEG=0 builds without libjpeg-turbo, and SPDL_NODES_CUDA=0 without the CUDA kernel.
SPDL_NODES_WERROR=1 makes errors of warnings, and of an nvcc that cannot build the kernel.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from functools import cached_property
from pathlib import Path

from setuptools import Extension, setup
from setuptools.errors import CompileError
from torch.utils.cpp_extension import BuildExtension

SOURCES = Path("csrc")
IMAGE_SOURCES = SOURCES / "image"
CUDA_SOURCES = SOURCES / "cuda"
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
    return [
        # Python's own flags ask for debug information. Profilers still see function names.
        *("-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"),
        *(["-Werror"] if STRICT else []),
        # This changes no result, and lets loops that compare floats be vectorised.
        "-fno-trapping-math",
        *shlex.split(os.environ.get("CXXFLAGS", "")),  # torch would leave them out.
        # Fused multiply-adds would make resize weights and random crops differ between machines.
        "-ffp-contract=off",
    ]


def plain_extension(folder: Path) -> Extension:
    """Describe the module of a folder in csrc, with no library."""
    name = "nv12" if folder == CUDA_SOURCES else folder.name  # The kernel's twin for the CPU.
    return Extension(f"spdl_nodes.io._native_{name}", sorted(map(str, folder.glob("*.cpp"))))


def image_extension() -> Extension:
    extension = plain_extension(IMAGE_SOURCES)
    if has_libjpeg_turbo():
        extension.define_macros = [("SPDL_NODES_LIBJPEG", "1")]
        extension.libraries = ["jpeg"]
    else:
        print("Building without libjpeg-turbo 2.1+: JPEGs will decode slower.", file=sys.stderr)
        extension.sources = [s for s in extension.sources if Path(s).name not in NEEDS_LIBJPEG]
    return extension


def standard_includes() -> str:
    """Return a header that includes each part of the C++ library that csrc uses."""
    text = "".join(path.read_text() for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp"))
    names = sorted(set(re.findall(r"^#include <(\w+)>", text, re.MULTILINE)))
    # Python's feature macros must come before any system header.
    return "".join(f"#include <{name}>\n" for name in ["pyconfig.h", *names])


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
    folders = {path.parent for path in SOURCES.glob("*/*.cpp")} - {IMAGE_SOURCES}
    extensions = [image_extension(), *map(plain_extension, sorted(folders))]
    if CUDA_SOURCES in folders and find_nvcc():
        extensions.insert(0, Extension(CUDA_MODULE, sources=[], optional=not STRICT))
    return extensions


class Build(BuildExtension):
    """Compiles all the modules in one run of ninja, with nvcc running beside it."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.force = True  # Link even if only the libraries have changed.
        self.parallel = 2
        self._compiling = threading.Lock()
        # pip would give each editable build a new folder, and so compile every file again.
        self.build_temp = os.path.abspath(f"build/objects.{sysconfig.get_config_var('SOABI')}")

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if extension.name == CUDA_MODULE:
            self._build_kernel(target)
            return
        with self._compiling:
            objects = [self._objects[source] for source in extension.sources]
        self.compiler.link_shared_object(
            objects, str(target), libraries=extension.libraries, target_lang="c++"
        )

    @cached_property
    def _objects(self) -> dict[str, str]:
        sources = [source for each in self.extensions for source in each.sources]
        sources.sort(key=os.path.getsize, reverse=True)  # So that no long one runs alone, last.
        # Elsewhere Python may build for two processors at once, which a precompiled header cannot.
        header = ["-include", self._precompile_header()] if sys.platform == "linux" else []
        return dict(zip(sources, self._compile(sources, self.build_temp, header), strict=True))

    def _precompile_header(self) -> str:
        """Parse the standard library once: for most files that is half of the work."""
        header = Path(self.build_temp, "header", "standard.cpp")
        header.parent.mkdir(parents=True, exist_ok=True)
        if not header.exists() or header.read_text() != standard_includes():
            header.write_text(standard_includes())
        [compiled] = self._compile([str(header)], str(header.parent), ["-x", "c++-header"])
        os.replace(compiled, f"{header}.gch")
        return str(header)

    def _compile(self, sources: list[str], folder: str, first_flags: list[str]) -> list[str]:
        return self.compiler.compile(
            sources,
            output_dir=folder,
            macros=[macro for each in self.extensions for macro in each.define_macros],
            extra_preargs=first_flags,
            extra_postargs=compiler_flags(),
        )

    def _build_kernel(self, target: Path) -> None:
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
