"""Train under Lightning on several devices, with checkpoints in the middle of epochs.

    python examples/lightning_resume.py --devices 4 --die-after 30
    python examples/lightning_resume.py --devices 3

The first run kills itself. The second goes on from the last checkpoint, on other devices, and ends
with the weights of a run that was never stopped. The data is made up, so nothing is downloaded.
"""

import argparse
import os
import signal
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import spdl_nodes as sn


def load(number):
    """Stands for reading a file: a point, and whether it is inside a circle."""
    point = np.random.default_rng(number).uniform(-1, 1, 2).astype(np.float32)
    return {"point": point, "inside": int(point @ point < 0.6)}


def jitter(sample, rng):
    return {**sample, "point": sample["point"] + rng.normal(0, 0.02, 2).astype(np.float32)}


def make_data(args):
    # There is no .shard(): the data module adds it. Batch sizes are per device.
    size = args.global_batch_size // args.devices
    train, val = sn.source(range(args.samples)).split([0.8, 0.2])
    train = train.shuffle(seed=0).map(load, workers=2).random_map(jitter)
    return sn.lightning.NodeDataModule(
        train=train.batch(size, drop_last=True).collate().prefetch(2),
        val=val.map(load).batch(size).collate(),
    )


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch["point"]), batch["inside"])

    def validation_step(self, batch):
        right = self.layers(batch["point"]).argmax(1) == batch["inside"]
        mean = right.float().mean()
        self.log("accuracy", mean, batch_size=len(right), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Die(L.Callback):
    """Stands for a machine that fails."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.strategy.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def train(args):
    L.seed_everything(0)
    saver = ModelCheckpoint(
        args.folder, "latest", every_n_train_steps=args.save_every, enable_version_counter=False
    )
    trainer = L.Trainer(
        devices=args.devices,
        max_epochs=args.epochs,
        callbacks=[saver, Die(args.die_after)],
        logger=False,
    )
    model, latest = Classifier(), args.folder / "latest.ckpt"
    trainer.fit(model, make_data(args), ckpt_path=latest if latest.exists() else None)
    weights = nn.utils.parameters_to_vector(model.parameters())
    trainer.print(f"the weights' norm is {weights.norm():.4f}")
    return weights.tolist(), trainer.callback_metrics.get("accuracy")


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--global-batch-size", type=int, default=48)
    parser.add_argument("--samples", type=int, default=1200)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=Path("lightning_checkpoints"))
    parser.add_argument("--save-every", type=int, default=7, metavar="STEPS")
    parser.add_argument("--die-after", type=int, metavar="STEPS", help="kill the job there")
    args = parser.parse_args(argv)
    if args.global_batch_size % args.devices:
        parser.error("--global-batch-size must be a multiple of --devices")
    return args


if __name__ == "__main__":
    train(parse_arguments())
