"""What each rank of test_torchrun.py's jobs runs. It records outcomes; the tests judge them.

Starting a rank takes seconds, so one job goes through many scenarios.
"""

import json
import os
import runpy
import signal
import sys
import warnings
from datetime import timedelta
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import spdl_nodes as sn
from spdl_nodes.nodes import driver, lockstep

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import ddp_train

WORLD_SIZES = [4, 3, 2]
SAMPLES, GLOBAL_BATCH, EPOCHS = 120, 12, 2
FILES = [range(100 * file, 100 * file + size) for file, size in enumerate([9, 3, 14, 6] * 3)]


def augment(number, rng):
    return number, torch.from_numpy(rng.normal(size=4))


def indexed_graph(world_size):
    samples = sn.source(range(SAMPLES)).shuffle(seed=1).shard().random_map(augment, workers=2)
    return samples.batch(GLOBAL_BATCH // world_size).collate().prefetch()


def streamed_graph(group):
    kept = (
        sn.source(lambda: iter(range(200)))
        .shuffle(buffer=16)
        .shard(group=group)
        .filter(lambda x: x % 3)
    )
    return kept.random_map(augment).batch(3, True).collate().prefetch().sync_ranks()


def file_graph():
    return sn.source(FILES).shuffle().shard(tail="exact").interleave(list)


class Training:
    """A linear model, and a log of the samples behind its weights."""

    def __init__(self, graph, group=None):
        torch.manual_seed(0)
        self.graph, self.group, self.log = graph, group, []
        self.model = torch.nn.Linear(4, 1).double()
        self.parts = {"model": self.model, "data": sn.Checkpoint(graph)}

    def run(self, steps=None):
        model = self.model
        if dist.is_initialized():
            model = DistributedDataParallel(model, process_group=self.group)
        for epoch, (numbers, points) in islice(self._batches(), steps):
            model.zero_grad()
            (model(points)[:, 0] - numbers / SAMPLES).square().mean().backward()
            for weight in model.parameters():
                weight.data -= 0.05 * weight.grad
            self.log.append([epoch, numbers.tolist(), points.tolist()])
        return {"log": self.log, "weights": self.model.weight.flatten().tolist()}

    def _batches(self):
        for epoch in range(self.graph.epoch, EPOCHS):
            self.graph.set_epoch(epoch)
            yield from ((epoch, batch) for batch in self.graph)


def train_by_dcp(graph, load, steps, save, group=None):
    training = Training(graph, group)
    if load:
        dcp.load(training.parts, checkpoint_id=load)
    result = training.run(steps)
    if save:
        dcp.save(training.parts, checkpoint_id=save, process_group=group)
    return result


def read_files(folder, job):
    graph = file_graph()
    if job:
        checkpoint = sn.Checkpoint(graph, strict=False)
        dcp.load({"data": checkpoint}, checkpoint_id=folder / f"files{job - 1}")
    items = list(islice(graph, 8 if job < 2 else None))
    dcp.save({"data": sn.Checkpoint(graph)}, checkpoint_id=folder / f"files{job}")
    return items


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def stepping(graph, fail_at=None):
    """Read the graph with a collective in each step, as a trainer does."""
    items = []
    for item in graph:
        dist.all_reduce(torch.ones(1))
        items.append(item)
        if len(items) == fail_at:
            raise ZeroDivisionError("in the step")
    return items


def uneven(rank):
    graph = sn.source(range(80)).shard().filter(lambda x: rank != 2 or x < 30).sync_ranks()
    epochs = [stepping(graph), stepping(graph.batch(2)), list(islice(graph, 2)), stepping(graph)]
    return {"epochs": epochs, "epoch": graph.epoch}


def nested_loops(rank):
    train, val = (sn.source(range(n)).shard().sync_ranks() for n in (12, 8))
    kept, seen = [], []
    for item in train:
        peek = iter(val)
        seen.append([item, next(peek)])
        kept += [peek] if rank == 1 else []  # So ranks leave that loop at different times.
        del peek
    return seen


def resume_at_the_end(rank):
    def build():
        return sn.source(range(9)).shard(tail="exact").sync_ranks()

    graph, again = build(), build()
    first = list(islice(graph, 2))
    sn.Checkpoint(again).load_state_dict(sn.Checkpoint(graph).state_dict())
    return [first, stepping(again), again.epoch]


def synced(build):
    return outcome(stepping, build(sn.source(range(40)).shard()).sync_ranks())


def at_different_epochs(rank):
    graph = sn.source(range(40)).shard().sync_ranks()
    graph.set_epoch(int(rank == 3))
    return stepping(graph)


def tensor_parallel(rank):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]

    def build():
        return sn.source(range(20)).shard(group=group).filter(lambda x: x != 1).sync_ranks()

    graph, again = build(), build()
    first, saved = list(islice(graph, 3)), sn.Checkpoint(graph).state_dict()
    sn.Checkpoint(again).load_state_dict(saved)
    return [first + list(again), saved["world_size"]]


def warned(graph):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(graph), list(graph)
    return [[str(each.message), Path(each.filename).name] for each in caught]


class Counter:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def foreign(rank, folder):
    saved = Counter({"seen": torch.full((2,), rank), f"only on {rank}": (rank, b"x")})
    fresh = Counter({})
    dcp.save({"data": sn.Checkpoint(saved)}, checkpoint_id=folder / "foreign")
    dcp.load({"data": sn.Checkpoint(fresh)}, checkpoint_id=folder / "foreign")
    return repr(fresh.state) == repr(saved.state)


def saved_after_a_peek(graph, peeks):
    if peeks:
        next(iter(graph))
    list(graph)
    return outcome(lambda: sn.Checkpoint(graph).state_dict()["world_size"])


def checkpoints(rank):
    numbers = sn.source(range(12))
    return {
        "seeds": saved_after_a_peek(numbers.shuffle(rank).shard(), False),
        "lengths": saved_after_a_peek(sn.source(range(12 + rank)).shard(), False),
        "epochs": saved_after_a_peek(numbers.shuffle().shard(), rank == 0),
        "own data": saved_after_a_peek(numbers.shuffle(rank).shard(0, 1), rank == 0),
        "own draws": saved_after_a_peek(numbers.random_map(augment, rank).shard(), False),
        "uneven": saved_after_a_peek(numbers.shard(tail="exact"), rank == 0),
    }


def restarted(rank):
    """Meet again with a new process's memory, in a store that has the earlier addresses."""
    fresh = runpy.run_path(lockstep.__file__)["Lockstep"]
    with patch.object(driver, "Lockstep", fresh):
        return stepping(sn.source(range(8)).shard().sync_ranks())


def four_ranks(rank, folder, early):
    return {
        "built early": list(early),
        "uneven": uneven(rank),
        "nested loops": nested_loops(rank),
        "resume at the end": resume_at_the_end(rank),
        "uneven files": stepping(
            sn.source(FILES[:6]).shard(tail="exact").interleave(list, 1).sync_ranks()
        ),
        "skips": synced(lambda n: n.map(lambda x: x // (x not in (1, 5)), on_error="skip")),
        "loader error": synced(lambda n: n.map(lambda x: 1 // (x - 21))),
        "plan error": synced(lambda n: n.to_device("xpu" if rank == 1 else "cpu")),
        "empty rank": synced(lambda n: n.filter(lambda _: rank != 3)),
        "step error": outcome(
            stepping,
            sn.source(range(40)).shard().sync_ranks(),
            1 if rank == 2 else None,
        ),
        "other seeds": outcome(stepping, sn.source(range(40)).shuffle(rank).shard().sync_ranks()),
        "other epochs": outcome(at_different_epochs, rank),
        "before a prefetch": synced(lambda n: n.sync_ranks(dist.group.WORLD).prefetch()),
        "tensor parallel": tensor_parallel(rank),
        "unsharded": warned(sn.source(range(4))),
        "unsynced": warned(sn.source(range(8)).shard().filter(bool)),
        "fine": warned(sn.source(range(9)).shard().map(abs).batch(2)),
        "same files": warned(sn.source(FILES).shard().interleave(list).sync_ranks()),
        "shuffled files": warned(file_graph().sync_ranks()),
        "checkpoints": checkpoints(rank),
        "restarted": restarted(rank),
        "foreign": foreign(rank, folder),
        "unsaveable": outcome(sn.Checkpoint(Counter(object if rank == 1 else 0)).state_dict),
    }


def streams(folder, job):
    """Two ranks of job 1 begin a stream, and job 2 goes on with it."""
    pair = dist.new_group([0, 1])
    if dist.get_rank() > 1:
        return {}
    if job == 1:
        return {"stream": train_by_dcp(streamed_graph(pair), None, 29, folder / "stream", pair)}
    return {
        "stream": train_by_dcp(streamed_graph(None), folder / "stream", None, None),
        "whole stream": Training(streamed_graph(None)).run(),
    }


def example(folder, *arguments):
    ddp_train.train_model(ddp_train.parse_arguments([str(folder), *arguments]), "cpu")


def main(folder, job):
    early = sn.source(range(8)).shard()
    dist.init_process_group("gloo", timeout=timedelta(seconds=100))
    rank, world_size = dist.get_rank(), dist.get_world_size()
    results = streams(folder, job) if job else four_ranks(rank, folder, early)
    if job == 0:
        torch.save(sn.Checkpoint(Counter(rank)).state_dict(), folder / f"counter{rank}.pt")
    elif job == 1:
        saved = torch.load(folder / "counter0.pt", weights_only=True)
        results["foreign"] = outcome(sn.Checkpoint(Counter(0)).load_state_dict, saved)
    load, steps = folder / f"indexed{job - 1}" if job else None, [3, 10, None][job]
    graph = indexed_graph(world_size)
    results["indexed"] = train_by_dcp(graph, load, steps, folder / f"indexed{job}")
    results["files"] = read_files(folder, job)
    report = folder / f"job{job}-rank{rank}.json"
    report.write_text(json.dumps(results))

    graph = sn.source(range(40)).shard().sync_ranks()
    next(graph)
    if job == 0:
        example(folder / "example", "--kill-at=14")
    elif job == 1:
        example(folder / "example", "--epochs=2")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Else torchrun might end it first.
        next(graph)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        report.write_text(json.dumps({**results, "death": outcome(next, graph)}))
    else:
        example(folder / "example")
        example(folder / "whole example")
        # One rank leaves a loop that the other never comes back to, and must be able to exit.
        if rank == 1:
            graph.close()
        else:
            report.write_text(json.dumps({**results, "exit": outcome(dist.barrier)}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
