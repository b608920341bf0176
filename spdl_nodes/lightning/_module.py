"""`NodeDataModule`."""

import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakSet

from spdl_nodes.adapters import place
from spdl_nodes.adapters.graphs import Placement, agree_on_steps, for_training, graph_of
from spdl_nodes.adapters.place import TrainerPlace
from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.lightning import _counters, _interrupted
from spdl_nodes.lightning._evaluation import EvaluationFeed
from spdl_nodes.lightning._package import pl
from spdl_nodes.lightning._training import TrainingFeed
from spdl_nodes.nodes.checkpoint import Checkpoint
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.ranks import ALONE, find_placement

Graphs = Node[Any] | Sequence[Node[Any]] | Mapping[str, Node[Any]]


class NodeDataModule(pl.LightningDataModule):
    """Runs graphs of batches under a `Trainer`, on any number of devices.

    Each argument is a graph, or a function without arguments that builds one; all but `train` may
    also be a list or dict of graphs. A graph that is not sharded is sharded for you. Evaluation
    sees each sample once. Checkpoints hold every rank's place in `train`, and resume exactly.
    With `strict=False` a stream resumes on another number of devices too, and may repeat samples.

    >>> data = NodeDataModule(train=sn.source(range(4)).batch(2).collate())
    >>> list(data.train_dataloader())
    [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(
        self,
        train: Node[Any] | Callable[[], Node[Any]] | None = None,
        val: Graphs | Callable[[], Graphs] | None = None,
        test: Graphs | Callable[[], Graphs] | None = None,
        predict: Graphs | Callable[[], Graphs] | None = None,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__()
        self._given: dict[str, Any] = {"train": train, "val": val, "test": test, "predict": predict}
        for name, given in self._given.items():
            if given is not None and not callable(given):
                _each_graph(name, given, lambda node: node)
        self._strict = strict
        self._training: TrainingFeed | None = None
        #: The training graph was built for a checkpoint, and Lightning has yet to ask for it.
        self._resumed = False
        #: The same on all ranks, and new for each training graph.
        self._run_name = ""
        self._evaluations: WeakSet[EvaluationFeed] = WeakSet()
        # Only predictions can do without a rank; for the rest there are clearer errors than its.
        self.allow_zero_length_dataloader_with_multiple_devices = True
        if val is None and type(self).val_dataloader is NodeDataModule.val_dataloader:
            vars(self)["val_dataloader"] = None  # Lightning validates if the method is there.

    def __getstate__(self) -> dict[str, Any]:
        """Spawned ranks get the graphs, and nothing that is running."""
        return {**vars(self), "_training": None, "_evaluations": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _evaluations=WeakSet())

    def train_dataloader(self) -> TrainingFeed:
        """Return this rank's batches of `train`, with as many steps as the other ranks have."""
        feed, trainer = self._current_feed(), self.trainer
        if feed is None:
            if trainer is not None and trainer.fit_loop.restarting and trainer.ckpt_path:
                warnings.warn(
                    f"the checkpoint has no state of a {type(self).__qualname__}, so the data's "
                    "epoch starts again. Was it saved with another data module?",
                    RuntimeWarning,
                    stacklevel=1,
                )
            self._close_training()
            feed = self._training = TrainingFeed(self._training_graph(), trainer)
        elif callable(self._given["train"]) and not self._resumed:
            feed.change_graph(self._training_graph())
        self._resumed = False
        if trainer is not None and _counters.is_asking_all_ranks():
            agree_on_steps(feed.node)
            self._run_name = trainer.strategy.broadcast(secrets.token_hex(8))
        return feed

    def val_dataloader(self) -> Any:
        """Return this rank's batches of `val`. Each sample goes to one rank."""
        return self._evaluation("val")

    def test_dataloader(self) -> Any:
        """Return this rank's batches of `test`. Each sample goes to one rank."""
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        """Return this rank's batches of `predict`. Each sample goes to one rank."""
        return self._evaluation("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return the place of all ranks in `train`.

        Every rank must call it, as Lightning does, except after an exception.
        """
        if (feed := self._current_feed()) is None:
            return {}
        if self.trainer is not None and self.trainer.interrupted:
            return _interrupted.save(feed.place(), feed.node, self._run_name)
        return place.save(feed.place(), feed.node)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make training go on from `state_dict`. Evaluating a checkpoint leaves it unread."""
        trainer = self.trainer
        if not state_dict or (trainer is not None and trainer.state.fn not in (None, "fit")):
            return
        place.check(state_dict)
        loop = None if trainer is None else _counters.loading(trainer)
        if trainer is None or loop is None:
            self._resume(state_dict, state_dict["epoch"])
            return
        owed = _counters.owes_epoch_end(loop, state_dict["epoch"])
        with _counters.in_epoch(trainer, state_dict["epoch"] - owed):
            start = self._resume(state_dict, trainer.current_epoch)
        if not owed:
            _counters.rewrite(loop, start.epoch, start.batches, start.total)
        _counters.restart_validation(loop)
        _counters.forget_loader(trainer)

    def teardown(self, stage: str) -> None:
        """Stop all workers. The state stays, for `trainer.save_checkpoint`."""
        self._close_training()
        for feed in list(self._evaluations):
            feed.node.close()
        if stage == "fit" and self._training is not None:
            self._training.retire()

    def on_exception(self, exception: BaseException) -> None:
        """Lightning skips `teardown` after an error."""
        fitting = self.trainer is not None and self.trainer.state.fn == "fit"
        NodeDataModule.teardown(self, "fit" if fitting else "")

    def _current_feed(self) -> TrainingFeed | None:
        feed, trainer = self._training, self.trainer
        if feed is None or feed.trainer is not trainer:
            return None
        fits_again = feed.retired and trainer is not None and _counters.is_fitting(trainer)
        return None if fits_again else feed

    def _resume(self, saved: Mapping[str, Any], trainer_epoch: int) -> TrainerPlace:
        node = self._training_graph()
        if self.trainer is not None and _counters.loading(self.trainer):
            agree_on_steps(node)
        if saved.get("partial"):
            self._allow_restart(saved)
            saved = {**saved, "batches": 0}
        else:
            self._load(node, saved)
        node.set_epoch(_counters.graph_epoch(self.trainer, saved["epoch"]))
        start = TrainerPlace(
            saved["epoch"], place.batches_done(saved, node), saved["total"], node.state_dict()
        )
        self._close_training()
        self._training, self._resumed = TrainingFeed(node, self.trainer), True
        self._training.resume(start, trainer_epoch)
        return start

    def _load(self, node: Node[Any], saved: Mapping[str, Any]) -> None:
        try:
            Checkpoint(node, strict=self._strict).load_state_dict(saved["data"])
        except StateMismatch:
            reloads = getattr(self.trainer, "reload_dataloaders_every_n_epochs", 0)
            if saved["batches"] or not (reloads and callable(self._given["train"])):
                raise
            # Each epoch may have a graph of its own.

    def _allow_restart(self, saved: Mapping[str, Any]) -> None:
        if not saved["batches"]:
            return
        problem = (
            "the checkpoint was saved on an exception that not all ranks had, so it lacks the "
            "other ranks' places in the data."
        )
        again = f"Epoch {saved['epoch']} starts again, which repeats {saved['batches']} batches"
        if self._strict:
            raise StateMismatch(
                f"{problem} Resume from an earlier checkpoint, or pass strict=False to the data "
                f"module. {again} then."
            )
        warnings.warn(f"{problem} {again}.", RuntimeWarning, stacklevel=1)

    def _training_graph(self) -> Node[Any]:
        node: Node[Any] = self._build("train", lambda node: for_training(node, self._placement()))
        return node

    def _evaluation(self, name: str) -> Any:
        def wrap(node: Node[Any]) -> EvaluationFeed:
            feed = EvaluationFeed(name, node, self.trainer, self._placement())
            self._evaluations.add(feed)
            return feed

        return self._build(name, wrap)

    def _build(self, name: str, wrap: Callable[[Node[Any]], Any]) -> Any:
        if (given := self._given[name]) is None:
            raise ValueError(f"there is no {name} graph; pass NodeDataModule({name}=...)")
        return _each_graph(name, given() if callable(given) else given, wrap)

    def _placement(self) -> Placement:
        if self.trainer is None:
            return find_placement()
        ranks = self.trainer.distributed_sampler_kwargs
        return (ranks["rank"], ranks["num_replicas"]) if ranks else ALONE

    def _close_training(self) -> None:
        if self._training is not None:
            self._training.node.close()


def _each_graph(name: str, given: Any, wrap: Callable[[Node[Any]], Any]) -> Any:
    if (node := graph_of(given)) is not None:
        return wrap(node)
    if name == "train":
        advice = "For a dataset, use sn.source(dataset).batch(n).collate(); for several, sn.zip."
    elif isinstance(given, Mapping):
        return {key: _each_graph(name, each, wrap) for key, each in given.items()}
    elif isinstance(given, list | tuple):
        return [_each_graph(name, each, wrap) for each in given]
    else:
        advice = "For a dataset, use sn.source(dataset).batch(n).collate()."
    raise TypeError(
        f"{name} takes a graph, or a function that returns one, got {describe(given)}. {advice}"
    )
