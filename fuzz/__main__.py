"""Fuzz each parser with libFuzzer. The corpus, and inputs that fail, are kept in build/fuzz."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from fuzz.build import FOLDER, PARSERS, compile_targets
from fuzz.seeds import SEEDS

WORK = FOLDER.parent / "build" / "fuzz"
PROGRAM = WORK / "targets"
UNTRACED = FOLDER / "untraced.txt"
#: A tar needs room for a whole record after its end marker.
MAX_BYTES = {"tar": 16384}


def build() -> None:
    parsers = [path for folder in PARSERS for path in folder.iterdir()]
    sources = [*parsers, FOLDER / "targets.cpp", FOLDER / "build.py", UNTRACED]
    if PROGRAM.exists() and all(s.stat().st_mtime < PROGRAM.stat().st_mtime for s in sources):
        return
    compiler = shlex.split(os.environ.get("FUZZ_CXX", "clang++"))
    ignored = f"-fsanitize-coverage-ignorelist={UNTRACED}"
    try:
        compile_targets(compiler, PROGRAM, "-O2", "-fsanitize=fuzzer", ignored)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            "The fuzzer could not be built. It needs clang with libFuzzer: "
            "apt install clang libclang-rt-dev, dnf install clang compiler-rt, pacman -S clang "
            "or brew install llvm. FUZZ_CXX names another clang++."
        )


def fuzz(parser: str, seconds: int) -> bool:
    corpus, log = WORK / parser, WORK / f"{parser}.log"
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(SEEDS[parser]()):
        Path(corpus, f"seed-{number}").write_bytes(seed)
    options = {
        "max_total_time": seconds,
        "max_len": MAX_BYTES.get(parser, 4096),
        "timeout": 10,
        "malloc_limit_mb": 16,  # No small input may cause a large allocation.
        "artifact_prefix": f"{WORK}/{parser}-",
    }
    command = [PROGRAM, corpus, *(f"-{name}={value}" for name, value in options.items())]
    with log.open("wb") as output:
        run = subprocess.run(command, stderr=output, env=os.environ | {"FUZZ_PARSER": parser})
    text = log.read_text(errors="replace")
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", text)
    if run.returncode or not done:
        print(f"{text[-6000:]}\n{parser}: FAILED; the whole log is {log}")
        return False
    print(f"{parser}: {int(done[1]):,} runs in {seconds} s, {done[2]} edges, no failure")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=f"of {', '.join(SEEDS)}")
    parser.add_argument("--seconds", type=int, default=600, help="for each parser (default: 600)")
    options = parser.parse_args()
    if unknown := set(options.parsers) - set(SEEDS):
        parser.error(f"no parser is named {min(unknown)!r}; choose from {', '.join(SEEDS)}")
    if options.seconds < 1:
        parser.error(f"--seconds must be at least 1, not {options.seconds}")
    WORK.mkdir(parents=True, exist_ok=True)
    build()
    passed = [fuzz(name, options.seconds) for name in options.parsers or SEEDS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
