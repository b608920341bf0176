"""Lightning's own count of epochs and batches, which a resume must bring in line with the data's.

Its loops go on correctly from the middle of an epoch, and from between two epochs. From other
checkpoints they lose the rest of an epoch, run an epoch of one batch, or miscount from then on.
So the counters of a loaded checkpoint are rewritten into one of those two forms.

Everything that is private to Lightning is touched here.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spdl_nodes.lightning._package import pl

_STAGES = ("ready", "started", "processed", "completed")


def is_fitting(trainer: pl.Trainer) -> bool:
    return trainer.state.fn == "fit" and trainer.state.status == "running"


def is_asking_all_ranks() -> bool:
    """Whether a `*_dataloader` call is Lightning's own. A user's hook may run on just one rank."""
    stack = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_request_dataloader" for frame, _ in stack)


def loading(trainer: pl.Trainer) -> dict[str, Any] | None:
    """Return the fit loop's part of a checkpoint that `fit` has read and not yet applied."""
    if trainer.state.fn != "fit":
        return None
    loops = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
    loop: dict[str, Any] | None = loops.get("fit_loop")
    return loop


def batches_trained(trainer: pl.Trainer) -> int:
    """Return the count over all epochs."""
    return int(vars(trainer.fit_loop.epoch_loop.batch_progress.total)["processed"])


def graph_epoch(trainer: pl.Trainer | None, epoch: int) -> int:
    """Return the graph's epoch for the trainer's. To overfit, the same batches must come again."""
    return 0 if overfits(trainer) else epoch


def overfits(trainer: pl.Trainer | None) -> bool:
    fits = trainer is not None and trainer.state.fn == "fit"
    return fits and bool(vars(trainer)["overfit_batches"])


def ended_by_hook(trainer: pl.Trainer) -> bool:
    """Whether `on_train_batch_start` returned -1, which processes a batch without starting it."""
    current = vars(trainer.fit_loop.epoch_loop.batch_progress.current)
    return bool(current["started"] < current["processed"])


def forget_loader(trainer: pl.Trainer) -> None:
    """Drop the batch that `estimated_stepping_batches` fetched before the checkpoint was read."""
    trainer.fit_loop._combined_loader = None


@contextmanager
def in_epoch(trainer: pl.Trainer, epoch: int) -> Iterator[None]:
    """Make `trainer.current_epoch` say what it will once the checkpoint is applied."""
    current = trainer.fit_loop.epoch_progress.current
    before, current.completed = current.completed, epoch
    try:
        yield
    finally:
        current.completed = before


def owes_epoch_end(loop: dict[str, Any], epoch: int) -> bool:
    """Whether this was saved by the last validation before `epoch`. Lightning goes on from there
    with the hooks that end the earlier epoch."""
    batches = loop["epoch_loop.batch_progress"]["current"]
    unfinished = loop["epoch_progress"]["current"]["processed"] < epoch
    return bool(unfinished and batches["completed"] == batches["processed"])


def restart_validation(loop: dict[str, Any]) -> None:
    """An interrupted validation is run again from its start, so it must not be cut short."""
    loop["epoch_loop.val_loop.batch_progress"]["current"] = dict.fromkeys(_STAGES, 0)


def rewrite(loop: dict[str, Any], epoch: int, batches: int, total: int) -> None:
    """Make the loop go on after `batches` batches of `epoch`, and `total` batches in all."""
    begun = epoch + (batches > 0)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}

    old = loop["epoch_loop.batch_progress"]["current"]
    # Saved by `on_train_batch_end`, the last batch is yet to be counted as completed and as logged.
    uncounted = old["processed"] - old["completed"]
    if not batches:
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] += uncounted
    if batches != old["processed"]:
        uncounted = 0
    loop["epoch_loop.batch_progress"] = {
        "total": {**dict.fromkeys(_STAGES, total), "completed": total - uncounted},
        "current": {**dict.fromkeys(_STAGES, batches), "completed": batches - uncounted},
        "is_last_batch": False,
    }
