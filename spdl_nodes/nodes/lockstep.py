"""For `sync_ranks`: ranks agree before each step that all of them can take it.

The agreement is one small all-reduce, in a gloo group of our own: it never queues behind the
model's collectives, and it needs no device.
"""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.engine.seeds import make_key
from spdl_nodes.nodes.job_checks import shared_inputs
from spdl_nodes.nodes.meeting import fresh_name, our_store
from spdl_nodes.nodes.ranks import data_group, find_placement, has_process_group

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

_UNSAID = -(2**62)
_MESSAGE_LENGTH = 2000


class _Say(IntEnum):
    """The numbers in a round. Each rank gets the maximum, so a minimum is sent negated."""

    ENDED = 0
    #: Names the message in the store. Modulo the group's size, it is the rank.
    FAILURE = 1
    LEFT_RANK = 2
    LEFT_LOOP = 3
    AT = 4
    LOWEST_AT = 5
    DATA = 6
    LOWEST_DATA = 7


class _Channel:
    """The gloo group that serves all graphs of one process group."""

    def __init__(self, group: Any) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.pid = os.getpid()
        if (
            "gloo" in dist.get_backend(group)
            and threading.current_thread() is threading.main_thread()
        ):
            # Meeting in the store would wait until the timeout for a rank that is dead already.
            dist.all_reduce(torch.zeros(1, device="cpu"), group=group)
        # A store can outlive its process group, with that group's addresses in it.
        members = make_key(*dist.get_process_group_ranks(group))
        store, timeout = our_store(group, str(members)), _timeout_of(group)
        self.store = our_store(group, fresh_name(store, self.rank, self.size, timeout))
        self._gloo: Any = dist.ProcessGroupGloo(self.store, self.rank, self.size, timeout)
        self._sum, self._max = dist.AllreduceOptions(), dist.AllreduceOptions()
        self._max.reduceOp = dist.ReduceOp.MAX
        #: How many rounds there have been, and how many by the last `ask`.
        self.rounds = self.asked = 0
        self._unanswered: list[Any] = []
        self._untold: deque[dict[_Say, int]] = deque()
        self._busy = threading.Lock()

    def ask(self, said: dict[_Say, int]) -> list[int]:
        """Gloo takes three times as long over several numbers as over one, so a digest is first."""
        numbers, digest = _spelled(said)
        try:
            with self._busy:
                self.rounds = self.asked = self.rounds + 1
                if self._wait(self._post([digest], self._sum)) == [digest * self.size]:
                    return numbers
                return self._wait(self._post(numbers, self._max))
        finally:
            self._tell_untold()

    def tell(self, said: dict[_Say, int]) -> None:
        """Take part in a round without waiting for it. No other rank may say the same."""
        self._untold.append(said)
        self._tell_untold()

    def _tell_untold(self) -> None:
        """A finaliser may tell at any time, but not between the two halves of a round."""
        while self._untold and self._busy.acquire(blocking=False):
            try:
                if not self._unanswered:
                    # Freeing a gloo group waits for its rounds. At exit that would keep this rank
                    # alive for as long as the others wait for it in the model's collectives.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
                numbers, digest = _spelled(self._untold.popleft())
                self.rounds += 1
                halves = self._post([digest], self._sum), self._post(numbers, self._max)
                waiting = [each for each in self._unanswered if not each[1].is_completed()]
                self._unanswered = [*waiting, *halves]
            finally:
                self._busy.release()

    def _post(self, numbers: list[int], options: Any) -> tuple[torch.Tensor, Any]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return tensor, self._gloo.allreduce([tensor], options)

    def _wait(self, posted: tuple[torch.Tensor, Any]) -> list[int]:
        posted[1].wait()
        self._latest = posted  # Else gloo's thread may free them, which needs the GIL.
        heard: list[int] = posted[0].tolist()
        return heard


def _spelled(said: dict[_Say, int]) -> tuple[list[int], int]:
    """Return all the numbers, and a digest small enough to be summed over any job's ranks."""
    numbers = [said.get(place, _UNSAID) for place in _Say]
    return numbers, make_key(*numbers) % 2**44


_CHANNELS: weakref.WeakKeyDictionary[Any, _Channel] = weakref.WeakKeyDictionary()


def _timeout_of(group: Any) -> Any:
    with suppress(AttributeError, IndexError, RuntimeError):  # torch has no public way to ask.
        return group._get_backend(group._device_types[0]).options._timeout
    return dist.default_pg_timeout


class Lockstep:
    """One rank's side of one loop over a graph."""

    def __init__(self, graph: Operation[Any], group: Any, epoch: int) -> None:
        self._group, self._epoch = group, epoch
        self._channel: _Channel | None = None
        # What comes before a shard is in `_data`, unless it is the rank's own.
        common = [n for n in graph._walk() if n._kinds["shard"] or not graph._kinds["shard"]]
        self._subject = make_key(epoch, *(n._kind for n in common if not n._transparent))
        self._data = make_key(*shared_inputs(graph, dist.get_world_size(group))) % -_UNSAID
        #: The channel's count of rounds at this loop's first, which names it on all ranks.
        self._number = 0
        self._steps = 0
        #: The other ranks expect another round of this one.
        self._expected = False
        self._broken = False

    @staticmethod
    def of(graph: Operation[Any], epoch: int) -> Lockstep | None:
        """Return None if there is no other rank to agree with."""
        group = next(node._group for node in graph._walk() if node._kind == "sync_ranks")
        group = data_group(graph) if group is None else group
        rank, world_size = find_placement(group)
        if world_size == 1:
            return None
        if not has_process_group():
            raise RuntimeError(
                f"sync_ranks needs a process group, and rank {rank} of {world_size} has none; call "
                "torch.distributed.init_process_group() before the first loop"
            )
        return Lockstep(graph, dist.group.WORLD if group is None else group, epoch)

    def run(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Give items for as long as every rank has one."""
        for chunk in chunks:
            for offset in range(len(chunk)):
                if not self._agree(ended=False):
                    return
                yield chunk[offset : offset + 1]
            del chunk
        self._agree(ended=True)

    def fail(self, error: Exception) -> None:
        """Tell the others of this rank's error, in place of its next round."""
        if self._broken:
            return
        with suppress(RuntimeError):  # The error itself matters more.
            channel = self._connect()
            text = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
            failure = channel.rounds * channel.size + channel.rank
            channel.store.set(f"failure/{failure}", text[:_MESSAGE_LENGTH])
            self._round({_Say.FAILURE: failure})

    def leave(self) -> None:
        """Say that this rank's loop is over. That is an error only for ranks that go on."""
        expected, self._expected = self._expected, False
        if expected and self._channel is not None and self._channel.pid == os.getpid():
            with suppress(RuntimeError):
                self._channel.tell(
                    {_Say.LEFT_RANK: self._channel.rank, _Say.LEFT_LOOP: self._number}
                )

    def _agree(self, ended: bool) -> bool:
        self._broken = True
        at, data = self._at(), self._data
        said = {_Say.ENDED: int(ended), _Say.AT: at, _Say.LOWEST_AT: -at}
        heard = self._round({**said, _Say.DATA: data, _Say.LOWEST_DATA: -data})
        if problem := self._problem(heard):
            raise RuntimeError(f"sync_ranks, {self._place()}: {problem}")
        self._steps += 1
        self._expected, self._broken = not heard[_Say.ENDED], False
        return self._expected

    def _round(self, said: dict[_Say, int]) -> list[int]:
        self._expected = False
        try:
            channel = self._connect()
            while True:
                heard = channel.ask(said)
                if heard[_Say.LEFT_LOOP] in (_UNSAID, self._number):
                    self._number = self._number or channel.asked
                    return heard
                # A rank has left some other loop, which this rank leaves at another time.
        except RuntimeError as error:
            raise RuntimeError(
                f"sync_ranks, {self._place()}: another rank has died, or did not come within the "
                "process group's timeout. Its own output has the cause."
            ) from error

    def _problem(self, heard: list[int]) -> str | None:
        if (failure := heard[_Say.FAILURE]) >= 0:
            channel, text = self._connect(), "an error"
            with suppress(RuntimeError):  # The store may have ended with that rank.
                text = channel.store.get(f"failure/{failure}").decode(errors="replace")
            return f"rank {failure % channel.size} failed with {text}"
        if (rank := heard[_Say.LEFT_RANK]) >= 0:
            return f"rank {rank} has left the loop, by an error in its step, a break or close()"
        if heard[_Say.AT] != -heard[_Say.LOWEST_AT]:
            return (
                "the ranks are in different epochs, steps or graphs. Every rank must run the same "
                "loops, set the same epochs and load a state from the same checkpoint."
            )
        if heard[_Say.DATA] != -heard[_Say.LOWEST_DATA]:
            return (
                "the ranks shard different inputs, so items would be lost and repeated. Before "
                ".shard(), all ranks need the same seeds and data of the same length."
            )
        return None

    def _connect(self) -> _Channel:
        if self._channel is None:
            if self._group not in _CHANNELS:
                _CHANNELS[self._group] = _Channel(self._group)
            self._channel = _CHANNELS[self._group]
        return self._channel

    def _at(self) -> int:
        return (self._subject + self._steps) % -_UNSAID

    def _place(self) -> str:
        return f"in epoch {self._epoch}, {self._steps} steps into the loop"
