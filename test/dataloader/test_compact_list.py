import pickle
from pathlib import Path

import loader_samples as samples
import numpy as np
import psutil
import pytest
import torch

import spdl_nodes as sn

ITEMS = ["", "a/é.jpg", "bad\udcff", b"\0", Path("a"), ("x", 1), {"boxes": [[1.5, 2]]}, None]


def test_it_reads_like_the_list():
    compact = sn.CompactList(iter(ITEMS))
    assert compact == ITEMS == list(compact) == pickle.loads(pickle.dumps(compact))
    assert compact != ITEMS[::-1] and compact[5:0:-2] == ITEMS[5:0:-2]
    assert [compact[index] for index in (-1, np.int64(1), torch.tensor(3))] == [
        None,
        ITEMS[1],
        b"\0",
    ]
    for index in (8, -9):
        with pytest.raises(IndexError, match="8 items"):
            compact[index]


def test_a_view_is_kept_without_the_rest_of_its_tensor():
    rows = torch.rand(100, 100)
    compact = sn.CompactList(rows)
    assert torch.equal(torch.stack(list(compact)), rows)
    assert len(pickle.dumps(compact)) < 2 * rows.nbytes


def test_workers_do_not_copy_it():
    class Growth(samples.Sized):
        def __init__(self, paths):
            super().__init__(1)
            self.paths = paths

        def __getitem__(self, index):
            before = psutil.Process().memory_full_info().uss
            assert all(self.paths[place] for place in range(0, len(self.paths), 10))
            return psutil.Process().memory_full_info().uss - before

    paths = [f"train/n{number % 1000:08}/image_{number:012}.JPEG" for number in range(400_000)]
    plain, compact = (
        next(iter(sn.DataLoader(Growth(each), None, num_workers=1)))
        for each in (paths, sn.CompactList(paths))
    )
    assert compact < plain / 10
