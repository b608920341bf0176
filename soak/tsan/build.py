"""Builds a copy of the package in build/tsan, with its native modules under ThreadSanitizer."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
WORK = ROOT / "build" / "tsan"
OVERLAP = WORK / "liboverlap.so"
COMPILER = shlex.split(os.environ.get("TSAN_CXX", "g++"))
FLAGS = ["-std=c++20", "-O1", "-g1", "-fPIC", "-shared", f"-I{sysconfig.get_path('include')}"]
SANITIZED = [
    *("-fsanitize=thread", "-ffp-contract=off", "-fvisibility=hidden", "-DSPDL_NODES_LIBJPEG=1"),
    "-Wl,--wrap=PyEval_SaveThread,--wrap=PyEval_RestoreThread",
]


def runtime() -> str:
    """Return the sanitizer's library. Python is not linked to it, so it has to be preloaded."""
    command = [*COMPILER, "-print-file-name=libtsan.so"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def _compile(target: Path, sources: list[Path], *arguments: object) -> None:
    headers = [*sources[0].parent.glob("*.h"), *(ROOT / "csrc").glob("*.h")]
    newest = max(path.stat().st_mtime for path in [*sources, *headers, Path(__file__)])
    if not target.exists() or target.stat().st_mtime < newest:
        command = [*COMPILER, *FLAGS, *sources, *arguments, "-o", target]
        subprocess.run(list(map(str, command)), check=True)


def _module(target: Path, sources: list[Path]) -> None:
    libraries = ["-ljpeg"] if sources[0].parent.name == "image" else []
    _compile(target, sources, *SANITIZED, OVERLAP, *libraries)


def build() -> None:
    package = WORK / "spdl_nodes"
    for stale in package.rglob("*.py"):
        stale.unlink()
    built = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "spdl_nodes", package, ignore=built, dirs_exist_ok=True)
    _compile(OVERLAP, [HERE / "overlap.cpp"])
    modules = {WORK / "_native_race.so": [HERE / "race.cpp"]}
    for folder in sorted({path.parent for path in ROOT.glob("csrc/*/*.cpp")}):
        name = "nv12" if folder.name == "cuda" else folder.name
        modules[package / "io" / f"_native_{name}.so"] = sorted(folder.glob("*.cpp"))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_module, modules, modules.values()))
