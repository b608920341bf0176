"""What each rank does in the Lightning jobs. `test_lightning_ranks.py` judges the results."""

import runpy
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning_runs import Model, fit, make_trainer, resumes
from trainer_jobs import (
    die,
    error_of,
    finish,
    in_order,
    indexed,
    is_kept,
    job,
    named,
    sample,
    streamed,
)

import spdl_nodes as sn
from spdl_nodes.lightning import _interrupted

EXAMPLE = Path(__file__).parents[2] / "examples" / "lightning_resume.py"


def with_checkpoints(folder, name, data, kill_at=None, **options):
    """Train as a user does: go on from the folder's checkpoint, and save after each step."""

    class Kill(pl.Callback):
        def on_train_batch_start(self, trainer, model, *_):
            if trainer.global_step == kill_at:
                die(folder, name, [numbers for _, _, numbers in model.seen])

    home = folder / name.split("-")[0]
    saver = ModelCheckpoint(home, "latest", every_n_train_steps=1, enable_version_counter=False)
    path = home / "latest.ckpt"
    return fit(data, path if path.exists() else None, callbacks=[saver, Kill()], **options)


def elastic(name, kill_at=None):
    def scenario(folder):
        data = {"train": indexed(60, 12 // dist.get_world_size()), "val": small_val()}
        options = {"max_epochs": 2, "estimate_in": "configure_optimizers"}
        return with_checkpoints(folder, name, data, kill_at, **options)

    return named(name, scenario)


def stream(name, kill_at=None):
    data = {"train": streamed(47, 3), "val": small_val()}
    return named(name, lambda folder: with_checkpoints(folder, name, data, kill_at, max_epochs=2))


def small_val():
    return in_order(sn.source(range(5)), 2)


def stream_from_any_hook(folder):
    hooks = "batch_end", "epoch_end"
    options = {"max_steps": 4, "accumulate_grad_batches": 2, "estimate_in": "setup"}
    return resumes({"train": streamed(23, 3)}, folder / "hooks", hooks, **options)


def stream_on_other_ranks(folder):
    data, path = {"train": streamed(23, 3)}, sorted((folder / "hooks").iterdir())
    middle, end = path[1], next(each for each in path if "epoch_end" in each.name)
    lenient = fit({**data, "strict": False}, middle, max_epochs=1)
    return error_of(fit, data, middle, max_epochs=2), lenient, fit(data, end, max_epochs=2)


def shards_once(folder):
    numbers = sn.source(range(10)).shuffle()
    graphs = [numbers, numbers.shard(), numbers.shard(tail="exact"), numbers.shard(tail="drop")]
    return [fit({"train": finish(each, 1)}, max_epochs=1).batches for each in graphs]


def evaluates_once(folder):
    numbers = sn.source(range(7))
    graphs = {
        "indexed": in_order(numbers, 2),
        "sharded": in_order(numbers.shard(), 2),
        "masked": in_order(numbers.shard(tail="mask"), 2),
        "streamed": in_order(sn.source(lambda: iter(range(7))), 1),
    }
    during_fit = {
        name: fit({"train": indexed(6, 2), "val": each}, max_epochs=2, num_sanity_val_steps=0)
        for name, each in graphs.items()
    }
    filtered = in_order(sn.source(range(20)).filter(is_kept), 2)
    data = sn.lightning.NodeDataModule(test=[graphs["indexed"], filtered], predict=filtered)
    metrics = make_trainer().test(Model(), data, verbose=False)
    return during_fit, metrics, make_trainer().predict(Model(), data)


def too_few_samples(folder):
    two = sn.source(range(2))
    graphs = [in_order(each, 2) for each in (two, two.shard(), sn.source(lambda: iter(range(2))))]
    modules = [sn.lightning.NodeDataModule(val=each, predict=each) for each in graphs]
    return [
        (error_of(make_trainer().validate, Model(), each), make_trainer().predict(Model(), each))
        for each in modules
    ]


def validated(graph):
    model = Model()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make_trainer().validate(model, sn.lightning.NodeDataModule(val=graph), verbose=False)
    return model.evaluated, sum("drop_last" in str(each.message) for each in caught)


def evaluation_graphs(folder):
    numbers = sn.source(range(20))
    return {
        "synced": validated(in_order(numbers.shard().filter(is_kept), 2).sync_ranks()),
        "unbatched": validated(in_order(numbers.batch(4).unbatch().take(7), 2)),
        "dropping": validated(numbers.map(sample).batch(3, drop_last=True).collate()),
        "grouping": validated(numbers.map(sample).batch(3, True, by=len).collate()),
        "own": validated(in_order(own_numbers(), 2)),
    }


def own_numbers():
    rank = dist.get_rank()
    parts = [sn.source(range(start, start + 3)) for start in (100 * rank, 200)[: rank + 1]]
    return (sn.concat(*parts) if rank else parts[0]).shard(rank=0, world_size=1)


def own_data(folder):
    data = {"train": in_order(own_numbers(), 1)}
    options = {"max_epochs": 2, "estimate_in": "configure_optimizers"}
    whole = fit(data, save=["batch_end"], folder=folder / "own", **options)
    resumed = fit(data, whole.saved[1][0], **options)
    return whole, resumed, fit({"train": data["train"].sync_ranks()}, max_epochs=2)


def other_seeds(folder):
    class Peek(pl.Callback):
        def on_fit_start(self, trainer, model):
            if trainer.is_global_zero:  # This must wait for nobody.
                assert len(trainer.datamodule.train_dataloader())

    graph = in_order(sn.source(range(12)).shuffle(seed=dist.get_rank()), 2)
    return [
        error_of(fit, {"train": graph}, callbacks=[Peek()], max_epochs=1),
        error_of(validated, graph),
    ]


def on_exception(folder):
    """All ranks stop, but only `savers` get to the checkpoint, as if the others were stuck."""

    def stopped(name, data, savers):
        class Save(OnExceptionCheckpoint):
            def on_train_batch_start(self, trainer, *_):
                if trainer.global_step == 2:
                    raise ValueError("stopped")

            def on_exception(self, trainer, *_):
                if trainer.global_rank in savers:
                    with patch.object(trainer.strategy, "barrier"):  # Lightning's, after writing.
                        super().on_exception(trainer)

        assert "stopped" in error_of(fit, data, callbacks=[Save(folder, name)], max_epochs=1)
        dist.barrier()
        return folder / f"{name}.ckpt"

    by_index, by_stream = {"train": indexed(16, 2)}, {"train": streamed(23, 2)}
    exact = [
        (fit(data, max_epochs=1), fit(data, stopped(name, data, savers), max_epochs=1))
        for name, data, savers in (("cursor", by_index, [0]), ("all", by_stream, [0, 1]))
    ]
    with patch.object(_interrupted, "PATIENCE_SECONDS", 0.1):
        path = stopped("one", by_stream, [0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lenient = fit({**by_stream, "strict": False}, path, max_epochs=1)
    told = [str(each.message) for each in caught]
    return exact, error_of(fit, by_stream, path, max_epochs=1), lenient, told


class Parallel(Model):
    def configure_model(self):
        pass


def model_parallel(folder):
    def run(data_parallel, graph, val):
        strategy = ModelParallelStrategy(data_parallel, 4 // data_parallel)
        options = {"strategy": strategy, "max_epochs": 1, "num_sanity_val_steps": 0}
        return fit({"train": graph, "val": val}, model=Parallel(), **options)

    masked = in_order(sn.source(range(5)).shard(tail="mask"), 2)
    return run(2, streamed(23, 3), masked), error_of(run, 2, indexed(), small_val())


def example(name, *arguments):
    def scenario(folder):
        code = runpy.run_path(str(EXAMPLE))
        place = ["--devices", dist.get_world_size(), "--folder", folder / name.split("-")[0]]
        sizes = ["--samples", 300, "--epochs", 3, "--save-every", 2]
        return code["train"](code["parse_arguments"](list(map(str, [*place, *sizes, *arguments]))))

    return named(name, scenario)


def older_package(folder):
    for name in [name for name in sys.modules if "lightning" in name.split(".")[:2]]:
        del sys.modules[name]
    del sn.lightning
    import pytorch_lightning

    class Older(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            seen.append(batch["id"].tolist())

        def configure_optimizers(self):
            pass

    seen, path = [], folder / "older.ckpt"
    for steps in 2, 7:
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = pytorch_lightning.Trainer(accelerator="cpu", max_steps=steps, **options)
        data = sn.lightning.NodeDataModule(streamed())
        trainer.fit(Older(), data, ckpt_path=path if path.exists() else None)
        trainer.save_checkpoint(path)
    return seen


# sn.DataLoader, with no help from the data module.


class Drawing(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, number):
        return {**sample(number), "draw": torch.rand(())}


def plain_trainer(folder):
    def run(kind, resume=None, save=(), **options):
        pl.seed_everything(3, workers=True, verbose=False)
        model, draws = Model(), []

        class Note(pl.Callback):
            def on_train_batch_start(self, trainer, model, batch, _):
                draws.append((type(trainer.train_dataloader), batch["draw"].tolist()))

        loader = kind(Drawing(), batch_size=3, shuffle=True, **options)
        return fit(loader, resume, save, folder / "plain", model, [Note()], max_epochs=2), draws

    stock = run(torch.utils.data.DataLoader, num_workers=2)
    with_workers = run(sn.DataLoader, num_workers=2)
    threads = {"num_workers": 2, "worker_method": "thread"}
    whole, _ = run(sn.DataLoader, save=("batch_end", "epoch_end"), **threads)
    resumed = [run(sn.DataLoader, path, **threads)[0] for path, _ in whole.saved]
    return stock, with_workers, whole, resumed


def plain_fabric(folder):
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[LightningEnvironment()])
    fabric.launch()

    def run(kind, resume=None):
        fabric.seed_everything(3, workers=True)
        loader = fabric.setup_dataloaders(kind(Drawing(), batch_size=3, shuffle=True))
        seen, saved, first = [], [], 0
        if resume:
            first = fabric.load(resume, {"data": sn.Checkpoint(loader)})["epoch"]
        for epoch in range(first, 3):
            if kind is sn.DataLoader:
                loader.set_epoch(epoch)
            for batch in loader:
                seen.append(batch["id"].tolist())
                if kind is sn.DataLoader and not resume:
                    saved.append(folder / f"fabric{len(seen)}.ckpt")
                    fabric.save(saved[-1], {"data": sn.Checkpoint(loader), "epoch": epoch})
        return seen, saved

    whole, saved = run(sn.DataLoader)
    return run(torch.utils.data.DataLoader)[0], whole, [run(sn.DataLoader, p)[0] for p in saved]


def run_all(folder):
    job(4, folder, elastic("whole"), model_parallel, elastic("elastic-4", kill_at=2))
    job(2, folder, stream("unbroken"), stream_from_any_hook, stream("stream-1", kill_at=3))
    job(2, folder, example("shown"), stream("stream-2", kill_at=9))
    job(2, folder, stream("stream-3"), example("example-2", "--die-after", 7))
    unharmed = shards_once, evaluates_once, too_few_samples, stream_on_other_ranks
    job(3, folder, *unharmed, example("example-3"), elastic("elastic-3", kill_at=7))
    unlike = evaluation_graphs, own_data, other_seeds, on_exception
    job(2, folder, elastic("elastic-2"), *unlike, plain_trainer, plain_fabric)
    job(1, folder, older_package)
