"""Build, run every GPU test, and run the GPU benchmarks. It uses no network.

It works in the running Python, which must have torch, and changes nothing in it: the wheels in
.wheels/ go to build/gpu-check. It goes as far as it can, and exits with 1 if it left anything out.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "gpu-check"
WHEELS = ROOT / ".wheels"
#: What a machine with torch, pytest, Pillow and psutil still lacks.
FETCHED = ("torchdata", "torchcodec", "pynvvideocodec", "av", "backports.zstd", "msgspec")

NEEDS = {
    "a GPU": "import torch; assert torch.cuda.is_available(), 'torch sees none'",
    "the CUDA kernel": "import spdl_nodes.io._native_cuda",
    "NVDEC": "import PyNvVideoCodec",
    "PyAV, which makes the videos": "import av",
    "FFmpeg": "import torchcodec; assert torchcodec.ffmpeg_major_version, 'torchcodec found none'",
}


def python(*arguments: object) -> bool:
    print("\n$ python", *arguments, flush=True)
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT).returncode == 0


def why_missing(need: str) -> str | None:
    code = f"try: {NEEDS[need]}\nexcept Exception as error: exit(f'\\0{{error}}')"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    if result.returncode == 0:
        return None
    return result.stderr.rpartition("\0")[2].strip().partition("\n")[0] or "the check crashed"


def prepend(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def fetch(version: str) -> bool:
    shutil.rmtree(WHEELS, ignore_errors=True)  # Two versions of one package would not install.
    tags = [f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 40)]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={version}", "-d", WHEELS]
    return python("-m", "pip", "download", *options, *tags, *FETCHED)


def install_wheels() -> bool:
    if not (wheels := sorted(WHEELS.glob("*.whl"))):
        return True
    prepend("PYTHONPATH", WORK / "site")
    options = ["-q", "--no-index", "--no-deps", "--no-compile", "--target", WORK / "site"]
    return python("-m", "pip", "install", *options, *wheels)


def borrow_ffmpeg() -> None:
    """Show torchcodec the FFmpeg in PyAV's wheel, whose file names have a hash in them."""
    folders = [WORK / "site", *map(Path, sys.path)]
    bundled = next((each / "av.libs" for each in folders if (each / "av.libs").is_dir()), None)
    if bundled is None:
        return
    (links := WORK / "ffmpeg").mkdir()
    for library in [*bundled.glob("libav*-*.so.*"), *bundled.glob("libsw*-*.so.*")]:
        name, major = library.name.partition("-")[0], library.name.split(".")[2]
        (links / f"{name}.so.{major}").symlink_to(library)
    prepend("LD_LIBRARY_PATH", bundled)
    prepend("LD_LIBRARY_PATH", links)


def test_problems(report: Path) -> list[str]:
    """A skipped test is a problem, and so is a run with no test."""
    if not report.exists():
        return ["tests: pytest did not finish"]
    cases = list(ElementTree.parse(report).iter("testcase"))
    outcomes = Counter(
        f"skipped ({each.get('message')})" if each.tag == "skipped" else "failed"
        for case in cases
        for each in case
        if each.tag in ("skipped", "failure", "error")
    )
    problems = [f"tests: {count} of {len(cases)} {what}" for what, count in outcomes.items()]
    return problems if cases else ["tests: none ran"]


def check() -> list[str]:
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir(parents=True)
    prepend("PATH", Path(sys.executable).parent)  # The build looks for ninja there.
    if not install_wheels():
        return [f"everything: the wheels in {WHEELS.name}/ do not install into this Python"]
    if not python("setup.py", "--quiet", "build_ext", "--inplace"):
        return ["everything: the build failed"]
    if why_missing("FFmpeg"):
        borrow_ffmpeg()
    python("-m", "spdl_nodes", "doctor")
    problems = [f"{need}: {why}" for need in NEEDS if (why := why_missing(need))]
    report = WORK / "tests.xml"
    passed = python("-m", "pytest", "-q", "-m", "gpu", "test/gpu", f"--junitxml={report}")
    problems += test_problems(report) or ([] if passed else ["tests: pytest failed"])
    if not python("-m", "benchmarks.gpu"):
        problems.append("benchmarks: those marked above did not run")
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fetch", metavar="3.12", help="only download the wheels, for this Python")
    if version := parser.parse_args().fetch:
        return int(not fetch(version))
    problems = check()
    print("\nFailed or left out:" if problems else "\nEvery GPU test and benchmark ran and passed.")
    for problem in problems:
        print(f"  {problem}")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
