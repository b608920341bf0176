"""Build the sdist and the wheel, and check each way of installing outside the checkout."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIST = ROOT / "dist"
ROUTES = ("wheel", "sdist", "git")
#: What setuptools adds to an sdist.
GENERATED = re.compile(r"PKG-INFO|setup\.cfg|spdl_nodes\.egg-info/.*")
IMPORT_LIMIT_MS = 50

DOCTOR = "from spdl_nodes.cli import main; main(['doctor'])"
FIRST_STEPS = """
import sys, time, torch
loaded = set(sys.modules)
for step in (
    "import spdl_nodes as sn",
    "from spdl_nodes import DataLoader",
    "assert len(list(sn.source(range(8)).shuffle().map(abs, workers=2).batch(4))) == 2",
):
    start = time.process_time()
    exec(step)
    print(f"{1000 * (time.process_time() - start):.1f} ms of CPU: {step}")
assert sn.__file__.startswith(sys.prefix), f"{sn.__file__} is not the installed package"
print("Imported:", *{name.partition(".")[0] for name in set(sys.modules) - loaded})
"""
#: Pillow and torchcodec each load a libjpeg of their own first.
DECODE_BESIDE_OTHERS = """
import contextlib, io, numpy, PIL.Image, torch, spdl_nodes.io
PIL.Image.effect_mandelbrot((64, 48), (-2, -1, 1, 1), 50).convert("RGB").save(
    file := io.BytesIO(), "JPEG"
)
expected = numpy.asarray(PIL.Image.open(file))
with contextlib.suppress(OSError):  # doctor has judged that.
    from torchcodec.decoders import decode_jpeg
    decode_jpeg(torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8))
assert (spdl_nodes.io.decode_image(file.getvalue()).permute(1, 2, 0).numpy() == expected).all()
"""


def run(*command: object, cwd: Path = ROOT, quiet: bool = False, **variables: str) -> str:
    """Return the output if `quiet`, and otherwise show it."""
    words = list(map(str, command))
    if not quiet:
        print("\n$", *words, flush=True)
    output = subprocess.PIPE if quiet else None
    result = subprocess.run(words, cwd=cwd, env=os.environ | variables, stdout=output, text=True)
    require(result.returncode == 0, f"this failed: {' '.join(words)}\n{result.stdout or ''}")
    return result.stdout


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"Stopped: {problem}")


def build() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    # setuptools would add the files that an earlier build listed there.
    shutil.rmtree(ROOT / "spdl_nodes.egg-info", ignore_errors=True)
    # It makes the wheel from the sdist.
    run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check")
    [plain] = DIST.glob("*.whl")
    run(sys.executable, "-m", "auditwheel", "repair", "--wheel-dir", DIST, plain)
    plain.unlink()
    run(sys.executable, "-m", "twine", "check", "--strict", *DIST.iterdir())


def check_sdist_files(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if member.isfile()}
    packed = {name for name in names if not GENERATED.fullmatch(name)}
    tracked = set(run("git", "ls-files", quiet=True).splitlines()) - {".gitignore"}
    require(tracked <= packed, f"the sdist lacks {sorted(tracked - packed)}")
    require(packed <= tracked, f"the sdist has files that git has not: {sorted(packed - tracked)}")


def install(route: str, lender: str, folder: Path) -> Path:
    """Make an environment that sees the packages of `lender`, to save downloading torch."""
    python = folder / "bin" / "python"
    run(lender, "-m", "venv", "--without-pip", folder)
    site = ["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    # Python runs no .pth file of a folder named this way, so an editable install stays unseen.
    Path(run(python, *site, quiet=True).strip(), "lent.pth").write_text(
        run(lender, *site, quiet=True)
    )
    source = {
        "wheel": [*DIST.glob("*.whl")],
        "sdist": [*DIST.glob("*.tar.gz"), "--no-build-isolation"],
        "git": [f"git+{ROOT.as_uri()}"],
    }[route]
    pip = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    run(*pip, "--ignore-installed", "--no-deps", *source, cwd=folder)
    run(*pip, "spdl-nodes", cwd=folder)  # Now the dependencies that are not lent.
    return python


def check_installed(is_wheel: bool, folder: Path) -> None:
    """Check the running Python's spdl_nodes, with no compiler, FFmpeg or GPU within reach."""
    for name in re.findall(r"libavutil\.so\.\d+", run("/sbin/ldconfig", "-p", quiet=True)):
        (folder / name).touch()  # All of FFmpeg needs it. The loader finds this one, and gives up.
    os.environ.update(PATH=str(folder), LD_LIBRARY_PATH=str(folder), CUDA_VISIBLE_DEVICES="")

    def python(*arguments: str, **variables: str) -> str:
        return run(sys.executable, "-I", *arguments, cwd=folder, quiet=True, **variables)

    print(doctor := python("-c", DOCTOR), flush=True)
    broken = re.findall(r"^broken (\S+)", doctor, re.M)
    # PyPI has no CPU build of torchcodec. The demo then needs Pillow to draw its images.
    if broken == ["torchcodec"] and "beside a CPU-only torch" in doctor:
        print("LEFT OUT: torchcodec, which does not suit this torch.", flush=True)
        python("-m", "pip", "install", "--quiet", "pillow")
    else:
        require(not broken, f"doctor finds these broken: {broken}")
    require(re.search(r"^ok +JPEG +libjpeg-turbo", doctor, re.M), "JPEGs are not decoded natively")
    require(re.search(r"^off +FFmpeg", doctor, re.M), "FFmpeg could not be hidden")

    steps, _, imported = python("-c", FIRST_STEPS).partition("Imported:")
    packages = sorted(set(imported.split()) - sys.stdlib_module_names)
    print(f"After `import torch`:\n{steps}Those imported {', '.join(packages)}.", flush=True)
    require(float(steps.split()[0]) < IMPORT_LIMIT_MS, f"the import took over {IMPORT_LIMIT_MS} ms")

    run(Path(sys.executable).with_name("spdl-nodes"), "demo", cwd=folder)

    python("-m", "pip", "install", "--quiet", "pillow")  # Only now: the demo must not need it.
    python("-c", DECODE_BESIDE_OTHERS, LD_DEBUG="bindings", LD_DEBUG_OUTPUT=str(folder / "bound"))
    log = "".join(path.read_text() for path in folder.glob("bound.*"))
    used = set(re.findall(r"_native_image\S+ \[\d+\] to (\S+) .* symbol `jpeg_", log))
    print("Beside Pillow and torchcodec, our JPEG calls go to", *used, flush=True)
    require(len(used) == 1, "our JPEG calls do not go to one library")
    require(not is_wheel or "/spdl_nodes.libs/" in used.pop(), "that is not the wheel's libjpeg")


def check(routes: list[str], lenders: list[str]) -> None:
    require(list(DIST.glob("*.whl")), "dist/ has no wheel; run `make dist`")
    check_sdist_files(next(DIST.glob("*.tar.gz")))
    for lender in lenders:
        for route in routes:
            with tempfile.TemporaryDirectory(prefix=f"spdl_nodes_{route}") as folder:
                python = install(route, lender, Path(folder))
                run(python, __file__, "installed", *(["--wheel"] if route == "wheel" else []))
    print(f"\nEach install works: {', '.join(routes)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["build", "check", "installed"])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES, help="for check")
    parser.add_argument(
        "--python", nargs="+", default=[sys.executable], help="for check: those whose torch to use"
    )
    parser.add_argument("--wheel", action="store_true", help="for installed: expect its libjpeg")
    arguments = parser.parse_args()
    # ninja and patchelf are there.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if arguments.action == "build":
        build()
    elif arguments.action == "check":
        check(arguments.routes, arguments.python)
    else:
        with tempfile.TemporaryDirectory() as folder:
            check_installed(arguments.wheel, Path(folder))


if __name__ == "__main__":
    main()
