"""Every job of several ranks that these tests look at. The `jobs` fixture runs it."""

import gc
import os
import sys
from pathlib import Path

import hf_scenarios
import lightning_scenarios
from lightning_runs import fit
from trainer_jobs import indexed

import spdl_nodes as sn

if __name__ == "__main__":
    # What is imported on first use is imported once here, not by each rank of each job.
    fit({"train": indexed()}, max_steps=1)
    assert sn.hf.Trainer
    gc.freeze()
    for module in lightning_scenarios, hf_scenarios:
        module.run_all(Path(sys.argv[1]))
    os._exit(0)
