"""What `sync_ranks` adds to a step, beside the all-reduce that one would write by hand."""

from statistics import median
from time import perf_counter

import torch
import torch.distributed as dist

import spdl_nodes as sn

STEPS, ROUNDS = 200, 7


def by_hand(batches):
    batches = iter(batches)
    while True:
        batch = next(batches, None)
        ended = torch.tensor([int(batch is None)])
        dist.all_reduce(ended, dist.ReduceOp.MAX)
        if ended[0]:
            return
        yield batch


def main():
    dist.init_process_group("gloo")
    graph = sn.source(range(STEPS * 32 * dist.get_world_size())).shard().batch(32)
    synced = graph.sync_ranks()
    loops = {"unsynced": lambda: graph, "sync_ranks": lambda: synced}
    loops["all_reduce by hand"] = lambda: by_hand(graph)
    seconds = {name: [] for name in loops}
    for _ in range(ROUNDS):
        for name, loop in loops.items():
            dist.barrier()
            started = perf_counter()
            assert sum(1 for _ in loop()) == STEPS
            seconds[name].append(perf_counter() - started)
    if dist.get_rank() == 0:
        for name, times in seconds.items():
            print(f"{name:20}{median(times) / STEPS * 1e6:8.0f} µs a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
