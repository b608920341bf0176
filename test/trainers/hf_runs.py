"""A tiny model under accelerate and under transformers' Trainer, and what a run of it saw."""

import runpy
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from trainer_jobs import linear, sample

import spdl_nodes as sn

EXAMPLES = Path(__file__).parents[2] / "examples"

transformers.logging.set_verbosity_error()


class Model(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layer, self.dropout, self.seen = linear(), dropout, []

    def forward(self, id, x, labels):
        if self.training:
            self.seen.append(id.tolist())
        output = self.layer(torch.nn.functional.dropout(x, self.dropout, self.training))
        return {"loss": torch.nn.functional.mse_loss(output, labels), "id": id}


class Samples(torch.utils.data.Dataset):
    def __init__(self, count=19):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return sample(number)


class Streamed(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(sample, range(20))  # It needs no padding, which accelerate does not resume.


def shuffled(kind=sn.DataLoader, **options):
    return kind(Samples(), batch_size=4, shuffle=True, **options)


def iterable(kind=sn.DataLoader):
    return kind(Streamed(), batch_size=3)


@dataclass
class Run:
    batches: list
    weights: list
    #: Each checkpoint, with the number of batches before it.
    saved: list = field(default_factory=list)
    #: The number of batches before each step of the optimizer.
    steps: list = field(default_factory=list)


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def accelerate_loop(make_loader, folder=None, resume=None, accumulation=2, dropout=0.0):
    """Train for two epochs, saving into `folder` after each step."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulation)
    plain = Model(dropout)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05, momentum=0.5)
    model, loader, optimizer = sn.hf.prepare(accelerator, plain, make_loader(), optimizer)
    saved, steps = [], []
    if resume:
        accelerator.load_state(resume)
    for epoch in range(getattr(loader, "epoch", 0), 2):
        loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                steps.append(len(plain.seen))
                if folder:
                    saved.append((folder / str(len(steps)), len(plain.seen)))
                    accelerator.save_state(saved[-1][0])
    accelerator.wait_for_everyone()
    return Run(plain.seen, weights_of(plain), saved, steps)


def make_trainer(folder, kind=None, model=None, settings=(), **arguments):
    defaults = {"learning_rate": 0.05, "num_train_epochs": 2, "save_strategy": "no"}
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    on_cpu = {"use_cpu": True, "dataloader_pin_memory": False, "ddp_find_unused_parameters": False}
    settings = transformers.TrainingArguments(
        folder, **quiet, **on_cpu, **{**defaults, **dict(settings)}
    )
    trainer = (kind or sn.hf.Trainer)(model or Model(), settings, **arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(make_data, folder, resume=None, save=False, dropout=0.0, kind=None, callbacks=(), **more):
    model, saved = Model(dropout), []

    class Note(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            saved.append((folder / f"checkpoint-{state.global_step}", len(model.seen)))

    settings = {**({"save_strategy": "steps", "save_steps": 1} if save else {}), **more}
    arguments = {"train_dataset": make_data(), "callbacks": [Note(), *callbacks]}
    trainer = make_trainer(folder, kind, model, settings, **arguments)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    return Run(model.seen, weights_of(model), saved)


def accelerate_resumes(make_loader, folder, **options):
    whole = accelerate_loop(make_loader, folder, **options)
    return whole, [accelerate_loop(make_loader, None, path, **options) for path, _ in whole.saved]


def trainer_resumes(make_data, folder, **options):
    whole = train(make_data, folder, save=True, **options)
    del whole.saved[-1]  # The base class takes one more step after the last.
    return whole, [train(make_data, folder, path, **options) for path, _ in whole.saved]


def assert_exact(whole, resumed):
    assert whole.saved
    for (path, done), run in zip(whole.saved, resumed, strict=True):
        assert run.batches == whole.batches[done:], path.name
        assert run.weights == whole.weights, path.name


def run_example(name, *arguments):
    code = runpy.run_path(str(EXAMPLES / name))
    return code["train"](code["parse_arguments"](list(map(str, arguments))))
