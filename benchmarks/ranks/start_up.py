"""What one rank of a large job pays to resume at 90% of 10^10 shuffled samples."""

import json
import os
import tracemalloc
from statistics import median
from time import perf_counter

import spdl_nodes as sn
from spdl_nodes.nodes.rank_states import pack

SAMPLES, ROUNDS = 10**10, 51


def build():
    return sn.source(range(SAMPLES)).shuffle().shard().batch(32)


def first_batch(saved):
    node = build()
    sn.Checkpoint(node).load_state_dict(saved)
    return next(node)


def main():
    state = {**build().state_dict(), "position": json.dumps({"index": SAMPLES * 9 // 10})}
    checkpoints = {world_size: pack([state] * world_size) for world_size in (2, 4096)}
    seconds, peaks = {world_size: [] for world_size in checkpoints}, {}
    for traced in [False] * ROUNDS + [True]:
        for world_size, saved in checkpoints.items():
            os.environ.update(RANK=str(world_size - 1), WORLD_SIZE=str(world_size))
            if traced:
                tracemalloc.start()
            started = perf_counter()
            first_batch(saved)
            seconds[world_size].append(perf_counter() - started)
            peaks[world_size] = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    for world_size, saved in checkpoints.items():
        print(
            f"{world_size:5} ranks: first batch in {median(seconds[world_size]) * 1e3:.2f} ms, "
            f"peak {peaks[world_size] / 1024:.0f} KiB, checkpoint {len(json.dumps(saved))} bytes"
        )
