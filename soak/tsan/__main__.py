"""Build under ThreadSanitizer, check that it finds a deliberate race, and run the workloads.

Arguments name the workloads to run, by default all.
"""

import os
import subprocess
import sys

from soak.tsan.build import HERE, ROOT, WORK, build, runtime


def run(module: str, *arguments: str) -> tuple[int, str]:
    """Return the exit code, and what the sanitizer reported."""
    for old in WORK.glob("report.*"):
        old.unlink()
    options = f"log_path='{WORK}/report' suppressions='{HERE}/suppressions.txt'"
    environment = {"LD_PRELOAD": runtime(), "TSAN_OPTIONS": options, "PYTHONPATH": str(ROOT)}
    # The sanitizer would not see memory change hands in Arrow's own allocator.
    environment |= {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", module, *arguments]
    code = subprocess.run(command, cwd=WORK, env=os.environ | environment).returncode
    return code, "".join(path.read_text(errors="replace") for path in WORK.glob("report.*"))


def main() -> int:
    print(f"Building in {WORK}", flush=True)
    try:
        build()
    except (OSError, subprocess.CalledProcessError):
        sys.exit("The build failed. It needs Linux, g++ with libtsan, and libjpeg-turbo's headers.")
    _, reports = run("soak.tsan.meeting")
    if "data race" not in reports or "count_without_a_lock" not in reports:
        sys.exit(f"{reports}\nFAILED: the deliberate race was not found.")
    print("The deliberate race was found.", flush=True)
    code, reports = run("soak.tsan.drive", *sys.argv[1:])
    if code or reports:
        count = reports.count("WARNING: ThreadSanitizer")
        sys.exit(f"{reports[:20_000]}\nFAILED: {count} reports, exit code {code}; see {WORK}")
    print("PASSED: no race.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
