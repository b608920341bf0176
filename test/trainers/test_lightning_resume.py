"""`NodeDataModule` on one device: a run resumed from any checkpoint is the uninterrupted run."""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning_runs import Model, assert_exact, fit, make_trainer, resumes
from trainer_jobs import finish, flat, in_order, indexed, is_kept, streamed

import spdl_nodes as sn

ALL_HOOKS = ("epoch_start", "batch_start", "batch_end", "validation_end", "epoch_end")
ENDS = ("batch_end", "validation_end", "epoch_end")
VAL = in_order(sn.source(range(3)), 2)

# Both give five batches of 4, three of 7 and two of 10.
# Without a length, Lightning fetches one batch ahead.
both_graphs = pytest.mark.parametrize("graph", [indexed, streamed])


@both_graphs
def test_training_sees_the_epochs_of_a_plain_loop(graph):
    node = graph()
    expected = [(e, i, b["id"].tolist()) for e in range(3) for i, b in enumerate(node)]
    assert fit({"train": graph(), "val": VAL}, max_epochs=3).seen == expected
    assert fit({"train": graph}, max_epochs=3, reload_dataloaders_every_n_epochs=1).seen == expected
    assert expected[:5] != expected[5:10]


@both_graphs
@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 4}], ids=str)
@pytest.mark.parametrize("val", [None, VAL], ids=["no val", "val"])
def test_a_resume_from_any_hook_is_exact(graph, limit, val, tmp_path):
    assert_exact(*resumes({"train": graph(size=10), "val": val}, tmp_path, ALL_HOOKS, **limit))


@both_graphs
@pytest.mark.parametrize(
    "options",
    [
        {"max_epochs": 2, "accumulate_grad_batches": 2, "val_check_interval": 1},
        {"max_steps": 3, "accumulate_grad_batches": 2},
        {"max_steps": 3, "limit_train_batches": 2},
        {"max_epochs": 2, "val_check_interval": 3},
        {"max_steps": 5, "val_check_interval": 2, "check_val_every_n_epoch": None},
        {"max_epochs": 2, "estimate_in": "configure_optimizers"},
        {"max_steps": 5, "estimate_in": "setup", "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=str,
)
def test_a_resume_is_exact_under_the_trainers_options(graph, options, tmp_path):
    data = {"train": lambda: graph(size=7), "val": VAL}
    assert_exact(*resumes(data, tmp_path, ENDS, **options))


@both_graphs
def test_a_run_that_is_resumed_after_every_batch_is_exact(graph, tmp_path):
    data = {"train": graph(size=7), "val": VAL}
    whole, path, seen = fit(data, max_epochs=3), None, []
    for number in range(9):
        run = fit(data, path, ["batch_end"], tmp_path / str(number), max_epochs=3)
        path, seen = run.saved[0][0], [*seen, run.seen[0]]
    assert (seen, run.weights) == (whole.seen, whole.weights)


@both_graphs
@pytest.mark.parametrize("steps", [3, 5])
def test_a_run_that_reached_max_steps_goes_on_in_its_epoch(graph, steps, tmp_path):
    data, model = {"train": graph()}, Model()
    whole = fit(data, max_epochs=2)
    saver = ModelCheckpoint(tmp_path)
    first = fit(data, model=model, max_steps=steps, callbacks=[saver])
    model.trainer.save_checkpoint(tmp_path / "after.ckpt", weights_only=False)
    for path in saver.best_model_path, tmp_path / "after.ckpt":
        for limit in {"max_steps": 10}, {"max_epochs": 2}:
            second = fit(data, path, **limit)
            assert (first.seen + second.seen, second.weights) == (whole.seen, whole.weights)


class Failing(Model):
    def __init__(self, training=None, validation=None):
        super().__init__()
        self.failing = training, validation

    def training_step(self, batch, batch_idx):
        if len(self.seen) == self.failing[0]:
            raise OSError("stopped")
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        if len(self.evaluated) == self.failing[1]:
            raise OSError("stopped")
        super().validation_step(batch, batch_idx)


@both_graphs
@pytest.mark.parametrize("where", [(2, None), (4, None), (5, None), (None, 1)], ids=str)
def test_the_batch_that_an_error_interrupted_comes_again(graph, where, tmp_path):
    data, model = {"train": graph(), "val": VAL}, Failing(*where)
    options = {"max_epochs": 2, "num_sanity_val_steps": 0}
    whole = fit(data, **options)
    with pytest.raises(OSError, match="stopped"):
        fit(data, model=model, callbacks=[OnExceptionCheckpoint(tmp_path)], **options)
    resumed = fit(data, tmp_path / "on_exception.ckpt", **options)
    assert (model.seen + resumed.seen, resumed.weights) == (whole.seen, whole.weights)
    if where[1]:
        assert resumed.evaluated == whole.evaluated


def test_a_stream_cut_into_epochs_goes_on_across_them(tmp_path):
    stream = sn.source(lambda: iter(range(11))).filter(is_kept)
    whole, resumed = resumes(
        {"train": lambda: finish(stream, 2).epoch_length(3)},
        tmp_path,
        ENDS,
        max_epochs=3,
        reload_dataloaders_every_n_epochs=1,
    )
    assert flat(whole.batches) == (list(filter(is_kept, range(11))) * 2)[:17]
    assert_exact(whole, resumed)


def test_a_function_may_build_another_graph_each_epoch(tmp_path):
    class Growing(sn.lightning.NodeDataModule):
        def __init__(self):
            super().__init__(lambda: indexed(8 + 4 * self.trainer.current_epoch))

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    whole = fit(Growing(), save=ENDS, folder=tmp_path, **options)
    assert [epoch for epoch, _, _ in whole.seen] == [0] * 2 + [1] * 3 + [2] * 4
    assert_exact(whole, [fit(Growing(), path, **options) for path, _ in whole.saved])


@both_graphs
def test_an_epoch_that_a_hook_ended_is_not_taken_up_again(graph, tmp_path):
    class Impatient(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    data = {"train": graph()}
    whole = fit(data, save=["epoch_end"], folder=tmp_path, model=Impatient(), max_epochs=2)
    assert fit(data, whole.saved[0][0], model=Impatient(), max_epochs=2).seen == whole.seen[2:]


@both_graphs
def test_a_step_may_fetch_its_own_batches(graph, tmp_path):
    class Fetching(Model):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0], None)

    data = {"train": graph()}
    whole = fit(data, save=["batch_end"], folder=tmp_path, model=Fetching(), max_epochs=2)
    resumed = fit(data, whole.saved[1][0], model=Fetching(), max_epochs=2)
    assert len(whole.seen) == 10
    assert resumed.seen == whole.seen[2:]


@both_graphs
def test_hooks_that_look_at_the_data_disturb_nothing(graph, tmp_path):
    class Look(pl.Callback):
        def on_train_start(self, trainer, model):
            list(trainer.datamodule.train_dataloader())

        def on_train_batch_start(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    data = {"train": lambda: graph(size=7)}
    whole, resumed = resumes(data, tmp_path, ["batch_end"], max_epochs=2, callbacks=[Look()])
    assert whole.seen == fit(data, max_epochs=2).seen
    assert_exact(whole, resumed)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("steps", [3, 4, 7, 11])
def test_training_starts_afresh_after_the_tuner(tmp_path, steps):
    data, model = sn.lightning.NodeDataModule(streamed()), Model()
    model.lr = 0.1
    trainer = make_trainer(max_epochs=2, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, datamodule=data, num_training=steps)
    model.seen.clear()
    trainer.fit(model, data)
    assert model.seen == fit({"train": streamed()}, max_epochs=2).seen


@pytest.mark.parametrize("size", [1, 3, 7])
def test_another_batch_size_sees_the_rest_of_the_epoch(size, tmp_path):
    whole = fit({"train": indexed()}, save=["batch_end"], folder=tmp_path, max_epochs=2)
    data = {"train": indexed(size=size), "val": VAL}
    resumed = fit(data, whole.saved[2][0], max_epochs=2, num_sanity_val_steps=0)
    assert flat(resumed.batches) == flat(whole.batches[3:])
    assert len(resumed.evaluated) == 2 * 2  # Lightning saw each epoch's end coming.


def test_a_resume_reads_nothing_again(tmp_path):
    reads = []

    def graph():
        return in_order(sn.source(range(40)).map(lambda n: reads.append(n) or n), 4)

    whole = fit({"train": graph}, save=["batch_end"], folder=tmp_path, max_epochs=1)
    reads.clear()
    fit({"train": graph}, whole.saved[8][0], max_epochs=1, estimate_in="setup")
    assert reads == [36, 37, 38, 39]


def test_a_checkpoint_of_other_data_is_refused_for_training_only(tmp_path):
    path = fit({"train": indexed()}, save=["batch_end"], folder=tmp_path, max_steps=1).saved[0][0]
    other = {"train": indexed(count=20), "val": VAL}
    with pytest.raises(sn.StateMismatch, match="another graph"):
        fit(other, path, max_epochs=1)
    data = sn.lightning.NodeDataModule(**other)
    assert make_trainer().validate(Model(), data, path, verbose=False) == [{"mean": 1.0}]


def test_a_checkpoint_without_our_state_is_not_resumed_in_silence(tmp_path):
    path = fit({"train": indexed()}, save=["batch_end"], folder=tmp_path, max_steps=1).saved[0][0]
    checkpoint = torch.load(path)
    del checkpoint["NodeDataModule"]
    torch.save(checkpoint, path)
    with pytest.warns(RuntimeWarning, match="no state of a NodeDataModule"):
        fit({"train": indexed()}, path, max_epochs=1)
