"""transformers' `Trainer`, keeping our loaders and their state."""

import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from spdl_nodes.adapters import graphs, place
from spdl_nodes.adapters.place import TrainerPlace
from spdl_nodes.hf._graph_loaders import GraphLoader
from spdl_nodes.hf._prepare import is_ours, prepare_one
from spdl_nodes.nodes.auto_shard import batch_depth
from spdl_nodes.nodes.node import Node

STATE_FILE = "data_state.json"


class Trainer(transformers.Trainer):
    """A `Trainer` whose datasets may be graphs or `sn.DataLoader`s. Others work as before.

    A graph is sharded for you, and if it makes no batches, it is batched and collated as the
    arguments say. Checkpoints hold every rank's place in the data, so a resume replays nothing.
    For another trainer, write `class Mine(sn.hf.Trainer, Seq2SeqTrainer): pass`.
    """

    _training: "_Training | None" = None
    #: The loss of the batch in evaluation, until it is gathered.
    _loss: torch.Tensor | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if self._training is not None:
                self._training.loader.close()

    def get_train_dataloader(self) -> Any:
        if not is_ours(self.train_dataset):
            return super().get_train_dataloader()
        given = self._batched(self.train_dataset, self._train_batch_size, "Training")
        return prepare_one(self.accelerator, given)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, str) and isinstance(self.eval_dataset, dict):
            given = self.eval_dataset[given]
        if not is_ours(given):
            return super().get_eval_dataloader(eval_dataset)
        return self._for_evaluation(given)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not is_ours(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self._for_evaluation(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._training is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader  # It is in its place already.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> Any:
        if (training := self._training) is None:
            return super().get_batch_samples(epoch_iterator, num_batches, device)
        training.before_step(self.state.global_step)
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        training.count(len(batches))
        return batches, items

    def num_examples(self, dataloader: Any) -> int:
        if isinstance(dataloader, GraphLoader):
            sizes = [graphs.length(each.input) for each in graphs.shards(dataloader.node)]
            if len(sizes) == 1 and sizes[0] is not None:
                return sizes[0]
        return super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        loop = partial(super().evaluation_loop, dataloader, *args, **kwargs)
        if not isinstance(dataloader, GraphLoader):
            return loop()
        dataloader._compare_ranks()
        gather = self.accelerator.gather_for_metrics

        def gather_by_row(values: Any) -> Any:
            # The loss comes first, repeated by the arguments' batch size, which is not the graph's.
            loss, self._loss = self._loss, None
            if loss is not None and (rows := dataloader.rows()):
                values = loss.repeat(rows)
            return gather(values, use_gather_object=self.args.eval_use_gather_object)

        self.gather_function = gather_by_row
        try:
            return loop()
        finally:
            self.gather_function = gather
            dataloader.close()

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().prediction_step(*args, **kwargs)
        self._loss = outputs[0]
        return outputs

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        if isinstance(dataloader, GraphLoader):
            dataloader._compare_ranks()
        self._training = _Training(dataloader) if is_ours(self.train_dataset) else None
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """Return the epoch and batch to go on from. The base class derives them from the step
        count, which is wrong for a stream past its first epoch, or another global batch size."""
        epoch, batches = super()._init_training_state(
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        training = self._training
        if training is None or resume_from_checkpoint is None or self.args.ignore_data_skip:
            return epoch, batches
        path = Path(resume_from_checkpoint, STATE_FILE)
        if not path.exists():
            warnings.warn(
                f"{path} does not exist, so epoch {epoch} of the data starts again. It is written "
                "by sn.hf.Trainer, unless save_only_model is set.",
                RuntimeWarning,
                stacklevel=2,
            )
            return epoch, 0
        epoch, batches = training.resume(json.loads(path.read_text(encoding="utf-8")))
        # The loop can only begin at a whole step. The epoch then ends in a shorter one.
        accumulation = self.args.gradient_accumulation_steps
        return epoch, batches - batches % accumulation

    def _run_epoch(self, *args: Any, **kwargs: Any) -> Any:
        if self._training is not None:
            self._training.begin(kwargs["epoch"])
        return super()._run_epoch(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """This runs on all ranks, before the file that marks the checkpoint as complete."""
        super()._save_optimizer_and_scheduler(output_dir)
        if (training := self._training) is None:
            return
        saved = training.save(self.state.global_step, self.control.should_epoch_stop)
        if self.args.should_save:
            Path(output_dir, STATE_FILE).write_text(json.dumps(saved), encoding="utf-8")

    def _for_evaluation(self, given: Any) -> Any:
        given = self._batched(given, self.args.eval_batch_size, "Evaluation")
        return prepare_one(self.accelerator, given, evaluation=True)

    def _batched(self, given: Any, size: int, description: str) -> Any:
        if (node := graphs.graph_of(given)) is None:
            return given
        node = graphs.unmasked(node)  # A model takes no `valid`, and evaluation is exact without.
        if batch_depth(node._as_operation()):
            return node
        collator = self._get_collator_with_removed_columns(self.data_collator, description)
        return node.batch(size, self.args.dataloader_drop_last).collate(collator)


class _Training:
    """Counts the batches of the epoch. All of a step's are fetched before the step is taken."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self._source = loader.node if isinstance(loader, GraphLoader) else loader
        self._epoch = self._batches = 0
        self._before_step: TrainerPlace | None = None

    def resume(self, saved: dict[str, Any]) -> tuple[int, int]:
        place.check(saved)
        self.loader.load_state_dict(saved["data"])
        self.loader.set_epoch(saved["epoch"])
        self._epoch, self._batches = saved["epoch"], place.batches_done(saved, self._source)
        return self._epoch, self._batches

    def begin(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, 0

    def before_step(self, step: int) -> None:
        if self._before_step is None or self._before_step.total != step:
            self._before_step = self._now(step)

    def count(self, batches: int) -> None:
        self._batches += batches

    def save(self, step: int, epoch_stops: bool) -> dict[str, Any]:
        """Return the place after the batches of the first `step` steps."""
        if self._before_step is not None and self._before_step.total == step:
            now = self._before_step  # Saved on a signal, while the next step was under way.
        else:
            now = self._now(step)
        if epoch_stops and now.epoch == self._epoch:
            now = self._next_epoch(now)
        return place.save(now, self._source)

    def _now(self, step: int) -> TrainerPlace:
        now = TrainerPlace(self._epoch, self._batches, step, self.loader.own_state())
        return self._next_epoch(now) if self.loader.end_of_dataloader else now

    def _next_epoch(self, now: TrainerPlace) -> TrainerPlace:
        now = replace(now, epoch=now.epoch + 1, batches=0)
        if isinstance(self._source, Node):
            return replace(now, state=graphs.state_in_epoch(self._source, now.state, now.epoch))
        return now
