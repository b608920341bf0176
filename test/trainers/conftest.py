import os

import pytest
from trainer_jobs import OFFLINE, run_jobs

os.environ.update(OFFLINE)


@pytest.fixture(scope="session")
def jobs(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    return run_jobs((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trainer_jobs")
