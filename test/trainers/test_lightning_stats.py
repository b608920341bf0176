"""`StatsLogger`."""

import csv

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger

import spdl_nodes as sn
from spdl_nodes.lightning import NodeDataModule, StatsLogger


class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch, batch_idx):
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(data, folder):
    quiet = dict.fromkeys(
        ["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    logger = CSVLogger(folder)
    options = {"max_epochs": 2, "log_every_n_steps": 4, "accelerator": "cpu"}
    Trainer(logger=logger, callbacks=[StatsLogger()], **quiet, **options).fit(Model(), data)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("wrap", [NodeDataModule, lambda node: node], ids=["module", "graph"])
def test_each_intervals_figures_reach_the_logger(wrap, tmp_path):
    rows = fit(wrap(sn.source(range(10)).map(float, name="read").batch(2).collate()), tmp_path)
    assert [int(row["step"]) for row in rows] == [4, 8, 10]
    assert sum(float(row["data/read/items"]) for row in rows) == 20
    assert all(0 <= float(row["data/waited"]) <= 1 for row in rows)


def test_a_loader_without_figures_is_refused(tmp_path):
    with pytest.raises(TypeError, match="has a DataLoader"):
        fit(torch.utils.data.DataLoader(range(4)), tmp_path)
