"""A tiny model under Lightning, and what a run of it saw."""

import logging
import warnings
from dataclasses import dataclass, field
from unittest.mock import patch

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.trainer.connectors import callback_connector
from trainer_jobs import linear

import spdl_nodes as sn

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.fabric").setLevel(logging.ERROR)


class Model(pl.LightningModule):
    def __init__(self, estimate_in=None):
        super().__init__()
        self.layer = linear()
        self.register_buffer("unused", torch.zeros(1))  # DDP broadcasts buffers in `forward`.
        self.estimate_in = estimate_in
        self.seen, self.evaluated = [], []

    def setup(self, stage):
        if self.estimate_in == "setup":
            assert self.trainer.estimated_stepping_batches

    def configure_optimizers(self):
        if self.estimate_in == "configure_optimizers":
            assert self.trainer.estimated_stepping_batches
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, batch["id"].tolist()))
        return torch.nn.functional.mse_loss(self.layer(batch["x"]), batch["labels"])

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        numbers = batch["id"] if isinstance(batch, dict) else batch[0]["id"][batch[1]]
        self.evaluated.append(numbers.tolist())
        mean = numbers.sum() / max(len(numbers), 1)
        self.log("mean", mean, batch_size=len(numbers), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["id"].tolist()


class SaveAt(pl.Callback):
    """Saves a checkpoint at each of the named hooks, as `ModelCheckpoint` would."""

    def __init__(self, folder, hooks):
        self.folder, self.hooks, self.saved = folder, hooks, []

    def save(self, hook, trainer, model):
        if hook in self.hooks and not trainer.sanity_checking:
            path = self.folder / f"{len(self.saved)}-{hook}.ckpt"
            trainer.save_checkpoint(path, weights_only=False)
            self.saved.append((path, model.learnt))

    def on_fit_start(self, trainer, model):
        model.learnt = 0

    def on_before_optimizer_step(self, trainer, model, optimizer):
        model.learnt = len(model.seen)

    def on_train_epoch_start(self, trainer, model):
        self.save("epoch_start", trainer, model)

    def on_train_batch_start(self, trainer, model, *_):
        self.save("batch_start", trainer, model)

    def on_train_batch_end(self, trainer, model, *_):
        self.save("batch_end", trainer, model)

    def on_validation_end(self, trainer, model):
        self.save("validation_end", trainer, model)

    def on_train_epoch_end(self, trainer, model):
        self.save("epoch_end", trainer, model)


@dataclass
class Run:
    #: The epoch, the batch's index and its samples, for each training step.
    seen: list
    evaluated: list
    weights: list
    #: Each checkpoint, with the number of batches that its weights have learnt from.
    saved: list = field(default_factory=list)

    @property
    def batches(self):
        return [numbers for _, _, numbers in self.seen]


def make_trainer(**options):
    if torch.distributed.is_initialized():
        # It sees from LOCAL_RANK that the ranks are started already.
        devices = torch.distributed.get_world_size()
        job = {"devices": devices, "strategy": "ddp", "plugins": [LightningEnvironment()]}
        options = {**job, **options}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    options = {"enable_checkpointing": False, **quiet, **options}
    # Searching all installed packages for callbacks takes longer than these runs do.
    with patch.object(callback_connector, "_load_external_callbacks", lambda group: []):
        return pl.Trainer(accelerator="cpu", logger=False, **options)


def fit(data, resume=None, save=(), folder=None, model=None, callbacks=(), **options):
    """`data` is the arguments of a `NodeDataModule`, a data module or a loader."""
    model = model or Model(options.pop("estimate_in", None))
    saver = SaveAt(folder, save)
    saves = any(isinstance(each, pl.callbacks.Checkpoint) for each in callbacks)
    trainer = make_trainer(callbacks=[saver, *callbacks], enable_checkpointing=saves, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("error", message=".*not resumable")
        given = sn.lightning.NodeDataModule(**data) if isinstance(data, dict) else data
        trainer.fit(model, given, ckpt_path=resume, weights_only=True)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return Run(model.seen, model.evaluated, weights, saver.saved)


def resumes(data, folder, save, **options):
    """Return an uninterrupted run, and a resumed one for each of its checkpoints."""
    whole = fit(data, save=save, folder=folder, **options)
    return whole, [fit(data, resume=path, **options) for path, _ in whole.saved]


def assert_exact(whole, resumed):
    assert whole.saved
    for (path, learnt), run in zip(whole.saved, resumed, strict=True):
        assert run.seen == whole.seen[learnt:], path.name
        assert run.weights == whole.weights, path.name
