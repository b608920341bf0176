import pytest
from table_cases import write_parquet

from spdl_nodes.nodes import rebatch
from spdl_nodes.sources import table_groups


@pytest.fixture(scope="session")
def parquet_folder(tmp_path_factory):
    """60 rows in 4 files and 8 row groups."""
    return write_parquet(tmp_path_factory.mktemp("parquet"))


@pytest.fixture
def small_slices(monkeypatch):
    """So that tiny files have several slices in a group, and several windows."""
    monkeypatch.setattr(table_groups, "SLICE_ROWS", 4)
    monkeypatch.setattr(rebatch, "_WINDOW_ROWS", 16)
