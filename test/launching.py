"""Jobs of several ranks, on loopback and without GPUs, whose results many tests look at."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

from filelock import FileLock

ON_ONE_MACHINE = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def run_once(script, tmp_path_factory, seconds=500):
    """Run `script FOLDER` once for all of pytest's workers. Return the folder, with output.txt."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / script.stem
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "output.txt").exists():
            _run(script, folder, seconds)
    return folder


def _run(script, folder, seconds):
    with (folder / "output.txt").open("w") as output:
        launcher = subprocess.Popen(
            [sys.executable, script, folder],
            env={**os.environ, **ON_ONE_MACHINE, "PYTHONPATH": os.pathsep.join(sys.path)},
            cwd=folder,
            stdout=output,
            stderr=output,
            process_group=0,
        )
        try:
            launcher.wait(seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGTERM)  # On this one, torchrun ends its ranks.
            launcher.wait()
