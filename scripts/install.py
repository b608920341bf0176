"""Install the requirements, then build this checkout, into the running environment.

Each step leaves a stamp when it succeeds, and is skipped while its inputs match the stamp.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS_STAMP = Path(sys.prefix, ".requirements")
BUILD_STAMP = Path(sys.prefix, ".built")
COMPILER_VARIABLES = ("CXX", "CPPFLAGS", "CXXFLAGS", "LDFLAGS", "CUDA_HOME")
BUILD_VARIABLES = (
    *COMPILER_VARIABLES,
    "SPDL_NODES_LIBJPEG",
    "SPDL_NODES_CUDA",
    "SPDL_NODES_WERROR",
)


def pip_install(*arguments: str) -> None:
    # pip takes a package that it was killed while unpacking for an installed one.
    for record in Path(sysconfig.get_path("purelib")).glob("*.dist-info"):
        if not (record / "INSTALLER").exists():
            shutil.rmtree(record)
    if subprocess.run([sys.executable, "-m", "pip", "install", *arguments]).returncode:
        sys.exit("Set-up stopped: pip failed, as shown above. Running make again continues here.")


def read_stamp(stamp: Path) -> list[str]:
    return stamp.read_text().splitlines() if stamp.exists() else []


def install_requirements(extras: list[str]) -> None:
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = {*config["build-system"]["requires"], *config["project"]["dependencies"]}
    for extra in extras:
        wanted.update(config["project"]["optional-dependencies"][extra])
    installed = set(read_stamp(REQUIREMENTS_STAMP))
    if wanted <= installed:
        return
    print("Installing into .venv:", ", ".join(sorted(wanted - installed)), flush=True)
    # One call, so that pip picks a torch that torchvision accepts instead of installing two.
    # Progress matters only the first time, which is the one that downloads torch.
    pip_install(*sorted(wanted), *(["--quiet"] if installed else []))
    REQUIREMENTS_STAMP.write_text("\n".join(sorted(wanted | installed)))


def build_fingerprint(missing: str) -> str:
    sources = [ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(ROOT.glob("csrc/**/*"))]
    inputs = (
        ROOT,
        missing,
        [os.environ.get(name) for name in BUILD_VARIABLES],
        [(path, path.read_bytes()) for path in sources if path.is_file()],
        sorted(ROOT.glob("spdl_nodes/**/*.so")),  # So that a deleted module is built again.
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def build(missing: str) -> None:
    if read_stamp(BUILD_STAMP) == [build_fingerprint(missing)]:
        return
    print("Building spdl_nodes", flush=True)
    BUILD_STAMP.unlink(missing_ok=True)
    pip_install("--quiet", "--no-build-isolation", "--no-deps", "--editable", str(ROOT))
    BUILD_STAMP.write_text(build_fingerprint(missing))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="extras of pyproject.toml")
    parser.add_argument("--missing", default="", help="absent system parts; a change rebuilds")
    arguments = parser.parse_args()
    install_requirements(arguments.extras)
    build(arguments.missing)


if __name__ == "__main__":
    main()
