"""`NodeDataModule` apart from resuming: its arguments, its workers and its stored state."""

import importlib
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from graphs import our_threads
from lightning_runs import Model, assert_exact, fit, make_trainer, resumes
from trainer_jobs import flat, in_order, indexed, streamed

import spdl_nodes as sn
from spdl_nodes.lightning import NodeDataModule

FROZEN = Path(__file__).parents[1] / "frozen" / "trainer_state_v1.json"


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


def test_workers_end_with_fit_and_with_an_error():
    class Failing(Model):
        def training_step(self, batch, batch_idx):
            assert our_threads()
            raise OSError("stopped")

    before = set(our_threads())
    data = NodeDataModule(indexed(), val=indexed())
    fit(data, max_steps=7)
    assert set(our_threads()) <= before
    with pytest.raises(OSError, match="stopped"):
        fit(data, model=Failing(), max_steps=7)
    assert set(our_threads()) <= before


def test_a_module_serves_one_fit_after_another():
    data, model = NodeDataModule(streamed()), Model()
    expected = fit(data, max_epochs=2).seen
    assert fit(data, max_epochs=2).seen == expected
    fit(pickle.loads(pickle.dumps(NodeDataModule(indexed))), max_steps=1)

    fit(data, model=model, max_epochs=1)
    model.trainer.fit_loop.max_epochs = 2
    model.trainer.fit(model, data)
    assert model.seen == expected


def test_prefetching_runs_on_across_epochs_and_reads_each_sample_once():
    reads = []
    graph = in_order(sn.source(range(8)).map(lambda n: reads.append(n) or n), 2).prefetch(1)
    fit({"train": graph}, max_epochs=4)
    assert reads[:32] == [*range(8)] * 4
    assert len(reads) < 40


def test_validation_does_not_depend_on_sanity_checks():
    data = {"train": indexed(), "val": indexed(8)}
    checked = fit(data, max_epochs=2, num_sanity_val_steps=1).evaluated
    node = indexed(8)
    assert checked[1:] == ids(node) + ids(node)


@pytest.mark.parametrize("build", [indexed, streamed])
def test_overfitting_has_the_same_batches_each_epoch_also_after_a_resume(build, tmp_path):
    options = {"max_epochs": 2, "overfit_batches": 2, "num_sanity_val_steps": 0}
    data = {"train": build(), "val": build()}
    whole, resumed = resumes(data, tmp_path, ["batch_end"], **options)
    assert whole.batches == whole.evaluated == ids(build())[:2] * 2
    assert_exact(whole, resumed)


def test_several_graphs_are_evaluated_in_turn():
    graphs = {"few": in_order(sn.source([1, 2]), 2), "more": sn.DataLoader(streamed())}
    run = fit({"train": indexed(), "val": lambda: graphs}, max_epochs=1, num_sanity_val_steps=0)
    assert run.evaluated == [[1, 2], *ids(streamed())]
    predictions = make_trainer().predict(Model(), NodeDataModule(predict=streamed()))
    assert predictions == ids(streamed())


def test_a_subclass_may_add_its_own_validation():
    class Own(NodeDataModule):
        def val_dataloader(self):
            return in_order(sn.source([7]), 1)

    assert fit(Own(indexed()), max_epochs=1, num_sanity_val_steps=0).evaluated == [[7]]


def test_what_is_not_a_graph_is_refused():
    with pytest.raises(TypeError, match=r"train takes a graph.*sn.source\(dataset\)"):
        NodeDataModule(torch.utils.data.DataLoader(range(3)))
    with pytest.raises(TypeError, match=r"for several, sn\.zip"):
        NodeDataModule([indexed(), indexed()])
    with pytest.raises(TypeError, match=r"val takes a graph.*None"):
        NodeDataModule(val=lambda: None).val_dataloader()
    with pytest.raises(ValueError, match=r"pass NodeDataModule\(test=...\)"):
        make_trainer().test(Model(), NodeDataModule(indexed()))


def test_it_works_without_a_trainer():
    data, node = NodeDataModule(streamed()), streamed()
    first, second = ids(node), ids(node)
    loader = data.train_dataloader()
    assert ids(loader) == first
    next(iter(loader))
    again = NodeDataModule(streamed())
    again.load_state_dict(json.loads(json.dumps(data.state_dict())))
    assert ids(again.train_dataloader()) == second[1:]


def test_a_frozen_state_still_loads():
    """It was saved by 2 ranks, after 2 batches of 2 samples each, in the second epoch."""
    node, data = indexed(), NodeDataModule(indexed())
    node.set_epoch(1)
    saved = json.loads(FROZEN.read_text())
    data.load_state_dict(saved)
    assert flat(ids(data.train_dataloader())) == flat(ids(node))[8:]
    with pytest.raises(sn.StateMismatch, match="upgrade spdl_nodes"):
        data.load_state_dict({**saved, "version": 2})
    with pytest.raises(sn.StateMismatch, match="expected a state with"):
        data.load_state_dict(node.state_dict())


@pytest.mark.parametrize(("ours", "missing"), [("lightning", "lightning"), ("hf", "accelerate")])
def test_a_missing_trainer_is_an_error_that_names_the_extra(ours, missing, monkeypatch):
    for name in list(sys.modules):
        if name.split(".")[0] in (missing, "pytorch_lightning") or f"spdl_nodes.{ours}" in name:
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=rf"pip install 'spdl_nodes\[{ours}\]'"):
        importlib.import_module(f"spdl_nodes.{ours}")
