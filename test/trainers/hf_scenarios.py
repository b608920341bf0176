"""What each rank does in the Hugging Face jobs. `test_hf_ranks.py` judges the results."""

import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from hf_runs import (
    Model,
    Samples,
    accelerate_loop,
    accelerate_resumes,
    iterable,
    make_trainer,
    shuffled,
    train,
    trainer_resumes,
)
from trainer_jobs import (
    die,
    error_of,
    in_order,
    indexed,
    is_kept,
    job,
    named,
    sample,
    streamed,
)

import spdl_nodes as sn

DATA = {"indexed": indexed, "streamed": partial(streamed, 35, 3), "shuffled": shuffled}
DATA["iterable"] = iterable


def loops(folder):
    return {
        name: accelerate_resumes(data, folder / f"loop-{name}", dropout=0.5)
        for name, data in DATA.items()
    }


def stock_loops(folder):
    stock = torch.utils.data.DataLoader
    return {
        name: accelerate_loop(partial(DATA[name], stock), dropout=0.5)
        for name in ("shuffled", "iterable")
    }


def loader_on_other_ranks(folder):
    middle, end = folder / "loop-shuffled" / "1", folder / "loop-shuffled" / "2"
    return error_of(accelerate_loop, shuffled, None, middle), accelerate_loop(shuffled, None, end)


def gathers(folder):
    accelerator = Accelerator(cpu=True)

    def gather(data, **options):
        loader = sn.hf.prepare(accelerator, data, **options)
        ids, names = [], []
        for batch in loader:
            ids += accelerator.gather_for_metrics({"id": batch["id"]})["id"].tolist()
            names += accelerator.gather_for_metrics([str(each) for each in batch["id"].tolist()])
        return ids, names

    results = {}
    for count in 2, 7, 8, 12:
        graph = in_order(sn.source(range(count)), 2)
        results[count] = [
            gather(graph),
            gather(graph, evaluation=True),
            gather(in_order(sn.source(lambda count=count: range(count)), 2), evaluation=True),
            gather(sn.DataLoader(Samples(count), 2)),
        ]
    filtered = in_order(sn.source(range(20)).filter(is_kept), 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gather(filtered)
    return results, gather(filtered, evaluation=True), [str(each.message) for each in caught]


def refusals(folder):
    sampler = torch.utils.data.DistributedSampler(Samples())
    splitting = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(split_batches=True))
    return [
        error_of(sn.hf.prepare, Accelerator(cpu=True), sn.DataLoader(Samples(), sampler=sampler)),
        error_of(sn.hf.prepare, splitting, indexed()),
    ]


def trainers(folder):
    options = {"max_steps": 4, "gradient_accumulation_steps": 2, "dropout": 0.5}
    return {
        name: trainer_resumes(DATA[name], folder / f"trainer-{name}", **options)
        for name in ("streamed", "shuffled")
    }


def predicts(folder):
    trainer = make_trainer(folder / "predicts", model=Model().eval())
    graphs = in_order(sn.source(range(11)), 2), sn.source(Samples(11)), sn.DataLoader(Samples(11))
    outputs = map(trainer.predict, graphs)
    return [(each.predictions.tolist(), each.metrics["test_loss"]) for each in outputs]


def own_numbers():
    rank = dist.get_rank()
    return sn.source(range(100 * rank, 100 * rank + 2 + rank)).shard(rank=0, world_size=1)


def predicts_other_graphs(folder):
    trainer = make_trainer(folder / "predicts", model=Model().eval())
    numbers = sn.source(range(11))
    graphs = {
        "synced": in_order(numbers.shard().filter(is_kept), 1).sync_ranks(),
        "masked": numbers.shard(tail="mask").map(sample),
        "masked batches": in_order(numbers.shard(tail="mask"), 2),
        "unbatched": numbers.batch(4).map(list).unbatch().map(sample),
        "own": in_order(own_numbers(), 1),
    }
    return {name: trainer.predict(each).predictions.tolist() for name, each in graphs.items()}


def unlike_ranks(folder):
    own, accelerator = partial(in_order, own_numbers(), 1), Accelerator(cpu=True)
    seeded = partial(in_order, sn.source(range(12)).shuffle(seed=dist.get_rank()), 2)
    errors = [
        error_of(sn.hf.prepare, accelerator, seeded()),
        error_of(train, seeded, folder / "unlike"),
        error_of(make_trainer(folder / "unlike").predict, seeded()),
    ]
    return accelerate_loop(own).batches, train(own, folder / "unlike").batches, errors


def elastic(name, kill_at=None):
    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == kill_at:
                die(Path(args.output_dir).parent, name, model.seen)

    def scenario(folder):
        home = folder / name.rsplit("-", 1)[0]
        last = home.exists() and transformers.trainer_utils.get_last_checkpoint(home)
        dist.barrier()
        data = partial(indexed, 48, 6 // dist.get_world_size())
        options = {"gradient_accumulation_steps": 2, "callbacks": [Kill()], "optim": "sgd"}
        return train(data, home, last or None, save=True, **options)

    return named(name, scenario)


def run_all(folder):
    job(2, folder, loops, stock_loops, trainers, elastic("hf-whole-2"), elastic("hf-elastic-2", 3))
    unharmed = loader_on_other_ranks, gathers, refusals, predicts, predicts_other_graphs
    job(3, folder, *unharmed, unlike_ranks, elastic("hf-elastic-3"))
