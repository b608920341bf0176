"""Snapshots of the samplers and datasets that have `state_dict` and `load_state_dict`."""

import logging
import pickle
from time import perf_counter, thread_time
from typing import Any

from spdl_nodes.dataloader import wire

_log = logging.getLogger("spdl_nodes")
_CHEAP_SECONDS = 0.0005
_SHARE = 0.02
_NOTHING = object()
HOW_TO_REPEAT = (
    "Give it state_dict() and load_state_dict(), or make its order depend only on a seed and "
    "set_epoch(); or go on with the next epoch, by loader.set_epoch(loader.epoch + 1)."
)


def has_method(value: Any, name: str) -> bool:
    try:
        return callable(getattr(value, name, None))
    except Exception:  # A `__getattr__` that reads a dict. Torch's loader never asks.
        return False


def is_stateful(value: Any) -> bool:
    return has_method(value, "load_state_dict") and has_method(value, "state_dict")


class Snapshots:
    """Says when a snapshot is due, and takes it.

    With `every=None` that is at each step, unless they are slow; then they get 2% of the time.
    """

    def __init__(self, every: int | None) -> None:
        self._every, self._steps = every, 0
        self._slow_in_a_row, self._next_at = 0, 0.0
        self._broken = self._has_worked = False

    @property
    def sparse(self) -> bool:
        return self._slow_in_a_row > 1 if self._every is None else self._every > 1

    @property
    def constant(self) -> bool:
        """Whether each step is expected to have a snapshot, so that none will be replayed."""
        return self._has_worked and not self._broken and not self.sparse

    def due(self) -> bool:
        self._steps += 1
        if self._every is None:
            return not self.sparse or perf_counter() >= self._next_at
        return self._steps % self._every == 0

    def take(self, owner: Any, iterator: Any = None) -> bytes | None:
        """Return the states of `owner` and its `iterator`, or None if they have none to give.

        They are pickled only as a copy, which later steps cannot change.
        """
        parts = {"owner": None if owner is iterator else owner, "iterator": iterator}
        parts = {name: part for name, part in parts.items() if is_stateful(part)}
        if self._broken or not parts:
            return None
        started = thread_time()
        try:
            states = wire.dumps({name: part.state_dict() for name, part in parts.items()})
        except Exception as error:  # Torch's loader never calls it, so it must not end the run.
            self._broken = True
            _log.warning(
                "%s.state_dict() is of no use to the DataLoader (%r), so a resume will run through "
                "the epoch so far again",
                *(type(next(iter(parts.values()))).__name__, error),
            )
            return None
        cost, self._has_worked = thread_time() - started, True
        self._slow_in_a_row = self._slow_in_a_row + 1 if cost > _CHEAP_SECONDS else 0
        self._next_at = perf_counter() + cost / _SHARE
        return states


def load(states: bytes, owner: Any) -> None:
    """Give `owner` its state, without starting to iterate."""
    for state in pickle.loads(states).values():
        owner.load_state_dict(state)


def reopen(states: bytes, owner: Any) -> Any:
    """Return an iterator over `owner` that goes on from `states`."""
    saved = pickle.loads(states)
    if "owner" in saved:
        owner.load_state_dict(saved["owner"])
    iterator: Any = iter(owner)
    if "iterator" in saved:
        iterator.load_state_dict(saved["iterator"])
    return iterator


def load_ended(states: bytes, owner: Any) -> None:
    """Leave `owner` as it was when its iterator had ended.

    Some keep a loaded position for their next pass, which would then be empty, so one is made
    here. Others had already rewound; they give an item, and get their state once more.
    """
    if next(reopen(states, owner), _NOTHING) is not _NOTHING:
        reopen(states, owner)
