import gc
import os
from pathlib import Path

import pytest
from launching import run_once
from torch.utils.data import BatchSampler, DataLoader
from trainer_jobs import Outcome

import spdl_nodes as sn

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    return Outcome(run_once(Path(__file__).with_name("job_list.py"), tmp_path_factory))


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Trainers collect in each run, which would go through all that they have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def unpatched_loaders():
    """After an error in a dataloader hook, Lightning leaves its patches on these classes."""
    before = {kind: dict(vars(kind)) for kind in (DataLoader, sn.DataLoader, BatchSampler)}
    yield
    for kind, members in before.items():
        for name, member in dict(vars(kind)).items():
            if name not in members:
                delattr(kind, name)
            elif member is not members[name]:
                setattr(kind, name, members[name])
