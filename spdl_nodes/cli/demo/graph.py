"""The graph that every step of the demo uses."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import spdl_nodes as sn
from spdl_nodes import vision as V

SIZE = 224
BATCH = 32
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
WORKERS = min(_CORES, 8)


def build_graph(samples: Sequence[dict[str, Any]]) -> sn.Node[Any]:
    return (
        sn.source(samples)
        .shuffle(seed=0)
        .batch(BATCH)
        .fields(image=[V.RandomResizedCrop(SIZE), V.RandomHorizontalFlip()], workers=WORKERS)
        .prefetch(2)
    )
