"""Compiles the fuzz targets under AddressSanitizer and UBSan."""

import subprocess
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parent
PARSERS = [FOLDER.parent / "csrc" / name for name in ("formats", "text")]
FLAGS = [
    "-std=c++20",
    "-g1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-D_GLIBCXX_ASSERTIONS",  # These check the indices of views, which may lie inside a buffer.
    *(f"-I{folder}" for folder in PARSERS),
]


def compile_targets(compiler: Sequence[str], program: Path, *arguments: str) -> None:
    sources = [path for folder in PARSERS for path in sorted(folder.glob("*.cpp"))]
    sources = [path for path in sources if path.name != "bindings.cpp"]
    # As one unit, the standard headers are compiled once.
    unit = "".join(f'#include "{path}"\n' for path in [*sources, FOLDER / "targets.cpp"])
    command = [*compiler, *FLAGS, *arguments, "-o", str(program), "-x", "c++", "-"]
    subprocess.run(command, input=unit.encode(), check=True)
