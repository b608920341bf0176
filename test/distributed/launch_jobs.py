"""Runs the jobs of test_torchrun.py one after the other, and records their exit codes.

Imports take seconds, so they are made once, here, and torchrun forks its ranks. Only the last job
has new interpreters for ranks, since it shows that they can exit.
"""

import gc
import json
import multiprocessing
import os
import sys
from pathlib import Path

import rank_program
import torch._dynamo  # An optimizer imports it.
import torch.distributed.run


def torchrun(folder, job):
    with (folder / f"job{job}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    ranks = rank_program.WORLD_SIZES[job]
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    if ranks != rank_program.WORLD_SIZES[-1]:
        options += ["--run-path", "--start-method=fork"]
    torch.distributed.run.main([*options, rank_program.__file__, str(folder), str(job)])


if __name__ == "__main__":
    folder, codes = Path(sys.argv[1]), []
    gc.freeze()
    for job in range(len(rank_program.WORLD_SIZES)):
        agent = multiprocessing.get_context("fork").Process(target=torchrun, args=(folder, job))
        agent.start()
        agent.join()
        codes.append(agent.exitcode)
    (folder / "codes").write_text(json.dumps(codes))
    os._exit(0)
