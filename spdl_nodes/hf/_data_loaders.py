"""`sn.DataLoader` inside accelerate's wrapper, in place of the stock loader that it builds."""

from collections.abc import Iterator, Mapping
from typing import Any

from accelerate import Accelerator
from accelerate.data_loader import DataLoaderAdapter, DataLoaderDispatcher
from torch.utils.data import DistributedSampler

from spdl_nodes.adapters.place import gathered, own_part
from spdl_nodes.dataloader.loader import DataLoader
from spdl_nodes.engine.errors import StateMismatch, whole_number
from spdl_nodes.nodes.rank_states import unpack

VERSION = 1

# What accelerate changes to give each rank its share.
_SHARED_OUT = ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last")


class PreparedDataLoader:
    """Gives the batches that `accelerator.prepare` would, and has a state."""

    def __init__(self, accelerator: Accelerator, loader: DataLoader[Any]) -> None:
        samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
        if accelerator.num_processes > 1 and any(
            isinstance(each, DistributedSampler) for each in samplers
        ):
            raise ValueError(
                "accelerate shards the loader itself, so with a DistributedSampler most samples "
                "would be lost; use shuffle=True instead"
            )
        self._wrapper = wrapper = accelerator.prepare_data_loader(loader)
        if not issubclass(type(wrapper), DataLoaderAdapter):
            raise NotImplementedError("sn.hf does not support sn.DataLoader on XLA; use a graph")
        self.dataset, self.batch_size = loader.dataset, loader.batch_size
        # A copy, since a subclass's constructor may take anything.
        shared_out = {name: getattr(wrapper, name) for name in _SHARED_OUT}
        self.loader = object.__new__(type(loader))
        self.loader.__setstate__({**loader.__getstate__(), **shared_out})
        wrapper.base_dataloader, wrapper.use_stateful_dataloader = self.loader, False

        # The wrapper calls this before each fetch. It is one step ahead, and if rank 0 fetches for
        # all, a step is several batches.
        states: list[dict[str, Any]] = []
        wrapper._update_state_dict = lambda inner=self.loader: states.append(inner.state_dict())
        self._states, self._first_step = states, 0
        if issubclass(type(wrapper), DataLoaderDispatcher):
            whole = wrapper.split_batches or wrapper.submesh_tp
            self._first_step = 1 if whole else accelerator.num_processes

        #: The number of the current epoch, from 0.
        self.epoch = 0
        self.end_of_dataloader = self._begun = False
        self._state: dict[str, Any] | None = None
        #: The next loop takes the next epoch; a state was just loaded; `set_epoch` was just called.
        self._moves_on = self._loaded = self._named = False

    def __len__(self) -> int:
        return len(self._wrapper)

    def __iter__(self) -> Iterator[Any]:
        if self._moves_on:
            self._go_to(self.epoch + 1)
        self._begun = True
        self._moves_on, self._loaded, self._named = True, False, False
        if self.end_of_dataloader:
            return
        self._wrapper.iteration = self.epoch
        self.loader.set_epoch(self.epoch)
        self._states.clear()
        behind = self._first_step
        try:
            for batch in self._wrapper:
                self.end_of_dataloader = self._wrapper.end_of_dataloader
                is_ahead = len(self._states) > behind and not self.end_of_dataloader
                self._state, behind = self._states[behind] if is_ahead else None, 0
                self._states.clear()
                yield batch
        finally:
            self._wrapper.end()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a state that was just loaded is in it."""
        if whole_number("epoch", epoch) != self.epoch or not self._loaded:
            self._go_to(epoch)
        self._moves_on, self._named = False, True

    def state_dict(self) -> dict[str, Any]:
        """Return the states of all ranks. Every rank must call it, as `save_state` does."""
        return gathered(self, self.own_state())

    def own_state(self) -> Mapping[str, Any]:
        return {
            "version": VERSION,
            "epoch": self.epoch,
            "begun": self._begun,
            "finished": self.end_of_dataloader,
            "loader": self._state or self.loader.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        first = unpack(state)[0]
        if "loader" not in first or first.get("version") != VERSION:
            raise StateMismatch(
                "the state is not that of an sn.DataLoader under sn.hf, or is from a later release "
                "of spdl_nodes; prepare the same loaders in the same order"
            )
        try:
            self.loader.load_state_dict(own_part(state)["loader"])
        except StateMismatch:
            if first["begun"] and not first["finished"]:  # Between epochs, nothing can be lost.
                raise
        self.loader._history.continuation = None  # The checkpoint has the global generators.
        self._named = self._named and self.epoch == first["epoch"]
        self.epoch, self._begun, self._state = first["epoch"], first["begun"], None
        self.end_of_dataloader = first["finished"]
        self._loaded, self._moves_on = True, first["finished"] and not self._named

    def close(self) -> None:
        """Stop the workers. A new loop starts them again."""
        self.loader.close()

    def _go_to(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)
        self.epoch, self._state = epoch, None
        self.end_of_dataloader = self._begun = False
