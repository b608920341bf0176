"""accelerate and transformers' Trainer in one process."""

import json
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from graphs import eventually, our_threads
from hf_runs import (
    Model,
    Samples,
    accelerate_loop,
    accelerate_resumes,
    assert_exact,
    iterable,
    make_trainer,
    run_example,
    shuffled,
    train,
    trainer_resumes,
)
from trainer_jobs import flat, in_order, indexed, sample, streamed

import spdl_nodes as sn

FROZEN = Path(__file__).parents[1] / "frozen" / "hf_loader_state_v1.json"
STOCK = torch.utils.data.DataLoader
threaded = partial(shuffled, num_workers=2, worker_method="thread")
all_data = pytest.mark.parametrize(
    "data", [indexed, streamed, shuffled, threaded, iterable], ids=range(5)
)


@pytest.fixture(autouse=True)
def forget_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.parametrize("graph", [indexed, streamed])
def test_accumulation_sees_the_end_of_a_graph(graph):
    node = graph()
    run = accelerate_loop(graph)
    assert run.batches == [batch["id"].tolist() for _ in range(2) for batch in node]
    assert run.steps == [2, 4, 5, 7, 9, 10]
    assert accelerate_loop(lambda: sn.DataLoader(graph())) == run


@pytest.mark.parametrize("loader", [shuffled, iterable])
def test_a_data_loader_gives_what_torchs_does(loader):
    assert accelerate_loop(loader, dropout=0.5) == accelerate_loop(
        partial(loader, STOCK), dropout=0.5
    )


def test_it_is_our_loader_that_runs():
    class Where(Samples):
        def __getitem__(self, number):
            if number == 1:
                raise OSError("damaged")
            return threading.current_thread().name

    options = {"num_workers": 1, "worker_method": "thread", "on_error": "skip"}
    loader = sn.hf.prepare(Accelerator(cpu=True), sn.DataLoader(Where(5), 2, **options))
    names = flat(loader)
    assert len(names) == 4
    assert threading.current_thread().name not in names


@all_data
def test_load_state_goes_on_exactly(data, tmp_path):
    assert_exact(*accelerate_resumes(data, tmp_path, dropout=0.5))


@pytest.mark.parametrize("data", [indexed, streamed, shuffled])
def test_a_state_counts_received_batches_and_rolls_over_at_the_end(data):
    def ids(loader):
        return [batch["id"].tolist() for batch in loader]

    def prepared():
        torch.manual_seed(0)
        return sn.hf.prepare(Accelerator(cpu=True), data())

    loader = prepared()
    first, second = ids(loader), ids(loader)
    for count, expected in (2, first[2:]), (5, second):
        loader = prepared()
        for _ in zip(range(count), loader, strict=False):
            pass
        assert not GradientState().in_dataloader
        generators, state = torch.get_rng_state(), json.loads(json.dumps(loader.state_dict()))
        loader = prepared()
        loader.load_state_dict(state)
        torch.set_rng_state(generators)
        assert ids(loader) == expected


def test_a_frozen_state_still_loads():
    """It was saved by 2 ranks at the end of the second epoch."""
    loader = sn.hf.prepare(Accelerator(cpu=True), shuffled())
    loader.load_state_dict(json.loads(FROZEN.read_text()))
    assert (len(list(loader)), loader.epoch) == (5, 2)
    with pytest.raises(sn.StateMismatch, match=r"not that of an sn\.DataLoader"):
        loader.load_state_dict(sn.Checkpoint(indexed()).state_dict())


def test_prepare_wants_the_accelerator_first():
    with pytest.raises(TypeError, match="must be the Accelerator"):
        sn.hf.prepare(Model(), indexed())


@all_data
def test_the_trainer_resumes_exactly(data, tmp_path):
    options = {"max_steps": 7, "gradient_accumulation_steps": 2, "dropout": 0.5}
    before = set(our_threads())
    assert_exact(*trainer_resumes(data, tmp_path, **options))
    eventually(lambda: set(our_threads()) <= before)


def test_the_trainer_resumes_from_the_ends_of_epochs(tmp_path):
    options = {"num_train_epochs": 3, "save_strategy": "epoch"}
    whole, resumed = trainer_resumes(indexed, tmp_path, **options)
    node = indexed()
    assert whole.batches == [batch["id"].tolist() for _ in range(3) for batch in node]
    assert_exact(whole, resumed)


def test_a_graph_of_samples_trains_as_its_dataset_does_under_the_stock_trainer(tmp_path):
    options = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    stock = train(Samples, tmp_path, kind=transformers.Trainer, **options)
    assert train(lambda: sn.source(Samples()), tmp_path, **options) == stock
    assert train(Samples, tmp_path, **options) == stock


def test_it_mixes_into_another_trainer(tmp_path):
    class Mine(sn.hf.Trainer, transformers.Seq2SeqTrainer):
        pass

    settings = transformers.Seq2SeqTrainingArguments(tmp_path, use_cpu=True, report_to=[])
    output = Mine(Model(), settings).predict(in_order(sn.source(range(5)), 2))
    assert output.predictions.tolist() == list(range(5))


def test_the_trainer_reads_nothing_again(tmp_path):
    reads = []

    def graph():
        return in_order(sn.source(range(40)).map(lambda n: reads.append(n) or n), 4)

    whole = train(graph, tmp_path, save=True, num_train_epochs=1, save_steps=9)
    reads.clear()
    train(graph, tmp_path, whole.saved[0][0], num_train_epochs=1)
    assert reads == [36, 37, 38, 39]


def test_a_checkpoint_in_the_middle_of_a_step_has_that_steps_batches_come_again(tmp_path):
    class OnSignal(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            if state.global_step == 1:
                trainer._save_checkpoint(model, None)

    model, settings = Model(), {"gradient_accumulation_steps": 2, "max_steps": 5}
    arguments = {"train_dataset": streamed(), "callbacks": [OnSignal()]}
    trainer = make_trainer(tmp_path, None, model, settings, **arguments)
    trainer.train()
    assert (
        train(streamed, tmp_path, tmp_path / "checkpoint-1", **settings).batches == model.seen[2:]
    )


def test_a_checkpoint_without_our_state_is_not_resumed_in_silence(tmp_path):
    path = train(indexed, tmp_path, save=True, max_steps=2).saved[0][0]
    with pytest.raises(sn.StateMismatch, match="another graph"):
        train(partial(indexed, 20), tmp_path, path)
    (path / "data_state.json").unlink()
    with pytest.warns(RuntimeWarning, match="epoch 0 of the data starts again"):
        train(indexed, tmp_path, path)


def test_the_evaluation_loss_is_the_mean_over_samples(tmp_path):
    model, graph = Model().eval(), in_order(sn.source(range(11)), 10)
    trainer = make_trainer(tmp_path, model=model, eval_dataset={"graph": graph, "set": Samples(11)})
    expected = model(**torch.utils.data.default_collate(list(map(sample, range(11)))))["loss"]
    metrics = trainer.evaluate()
    assert metrics["eval_graph_loss"] == pytest.approx(expected.item())
    assert metrics["eval_set_loss"] == pytest.approx(expected.item())


def test_the_example_goes_on_from_its_checkpoint(tmp_path):
    whole = run_example("hf_trainer.py", "--folder", tmp_path / "whole", "--steps", 6)
    arguments = "--folder", tmp_path / "stopped", "--steps", 6, "--save-every", 2
    assert run_example("hf_trainer.py", *arguments, "--stop-after", 3) != whole
    assert run_example("hf_trainer.py", *arguments) == whole
