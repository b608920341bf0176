"""Agreeing on a name with only a store, as ranks on NCCL must. Threads stand for the ranks."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from spdl_nodes.nodes.meeting import fresh_name


def meet(store, ranks, seconds=30):
    with ThreadPoolExecutor(len(ranks)) as pool:
        names = []
        for rank in ranks:
            names.append(pool.submit(fresh_name, store, rank, 3, timedelta(seconds=seconds)))
            time.sleep(0.02)
        return {name.result() for name in names}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0)])
def test_each_attempt_has_its_own_name_whatever_became_of_the_last(order):
    store = dist.HashStore()
    first, second = meet(store, order), meet(store, order)
    with pytest.raises(RuntimeError):  # Rank 0 died before it came.
        meet(store, (1, 2), seconds=0.05)
    with pytest.raises(RuntimeError):  # Rank 2 did.
        meet(store, (0, 1), seconds=0.05)
    third = meet(store, order)
    assert len(first) == len(second) == len(third) == 1
    assert len(first | second | third) == 3
