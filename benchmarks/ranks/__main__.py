"""Time a simulated rank's start, and then the steps of a real job on loopback."""

import argparse
import os
import subprocess
import sys

from benchmarks.ranks import start_up

parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
parser.add_argument("--ranks", type=int, default=2, help="for the steps; at most one a core")
ranks = parser.parse_args().ranks

environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
start_up.main()
torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
job = [f"--nproc-per-node={ranks}", "-m", "benchmarks.ranks.step_cost"]
sys.exit(subprocess.run([*torchrun, *job], env=environment, check=False).returncode)
