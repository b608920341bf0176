"""Where a trainer is in its data, and the stored form of that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spdl_nodes.adapters.graphs import steps, steps_left
from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.nodes.checkpoint import Checkpoint, gather_states
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.ranks import data_group
from spdl_nodes.nodes.state import require_version

VERSION = 1

_KEYS = {"version", "epoch", "batches", "total", "length", "data"}


@dataclass(frozen=True)
class TrainerPlace:
    epoch: int
    #: The batches that this rank has trained on in this epoch.
    batches: int
    #: The trainer's own count of its steps in all epochs.
    total: int
    #: The loader's state on this rank.
    state: Mapping[str, Any]


@dataclass
class _Snapshot:
    state: Mapping[str, Any]

    def state_dict(self) -> Mapping[str, Any]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.state = state


def gathered(loader: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `Checkpoint(loader)` would have, when this rank's loader had `state`."""
    group = data_group(loader._as_operation()) if isinstance(loader, Node) else None
    return gather_states(loader, lambda: state, group)


def own_part(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return this rank's state out of what `gathered` did on as many ranks."""
    Checkpoint(snapshot := _Snapshot({})).load_state_dict(saved)
    return snapshot.state


def save(place: TrainerPlace, loader: Any) -> dict[str, Any]:
    """Every rank must call this."""
    return stored(place, loader, gathered(loader, place.state))


def stored(place: TrainerPlace, loader: Any, data: dict[str, Any]) -> dict[str, Any]:
    return {
        "version": VERSION,
        "epoch": place.epoch,
        "batches": place.batches,
        "total": place.total,
        "length": steps(loader),
        "data": data,
    }


def check(saved: Any) -> None:
    if isinstance(saved, Mapping):
        require_version("the data's state", saved.get("version", VERSION), VERSION)
    if not isinstance(saved, Mapping) or _KEYS - saved.keys():
        raise StateMismatch(f"expected a state with {sorted(_KEYS)}, got {describe(saved)}")


def batches_done(saved: Mapping[str, Any], loader: Any) -> int:
    """Return the count of the epoch's batches that are behind `loader`, which has been loaded.

    Trainers end an epoch by counting to its length, so the count must suit the present length.
    """
    batches: int = saved["batches"]
    now = steps(loader)
    if not batches or now in (None, saved["length"]):
        return batches
    left = steps_left(loader) if isinstance(loader, Node) else None
    if left is None or now is None:
        raise StateMismatch(
            f"the checkpoint is from the middle of an epoch of {saved['length']} batches a rank, "
            f"and now an epoch has {now}. Keep the batch size and the number of ranks, or resume "
            "from the end of an epoch."
        )
    return max(now - left, 0)
