"""The Python blocks of the pages that need Lightning, accelerate or transformers."""

import gc
import os
import sys
from unittest import mock

import pytest
import torch
from manual import TRAINER_PAGES, blocks_of

import spdl_nodes as sn


def for_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * batch["label"].sum()

        def validation_step(self, batch):
            assert batch["image"].ndim == 4

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return {
        "model": model,
        "optimizer": model.configure_optimizers(),
        "trainer": lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet),
        "fabric": lightning.Fabric(accelerator="cpu"),
        "Trainer": lightning.Trainer,
    }


class Regression(torch.nn.Linear):
    def forward(self, x, y=None):
        guess = super().forward(x)
        return guess if y is None else {"loss": (guess - y).square().mean()}


def for_hugging_face():
    from accelerate import Accelerator
    from transformers import TrainingArguments

    model = Regression(1, 1)
    graph = sn.source([{"x": torch.ones(1), "y": torch.ones(1)}] * 4).batch(2).collate()
    args = TrainingArguments("run", max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True)
    return {
        "accelerator": Accelerator(cpu=True),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters()),
        "train_graph": graph,
        "val_graph": graph,
        "args": args,
    }


@pytest.fixture(autouse=True)
def undo_what_trainers_leave():
    gc.freeze()  # They collect in each run, which would go through all that they have imported.
    with mock.patch.dict(os.environ):
        yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@pytest.mark.parametrize("page", TRAINER_PAGES)
def test_page(page, session):
    session.names |= for_hugging_face() if page == "huggingface.md" else for_lightning()
    session.run_page(blocks_of(page))
