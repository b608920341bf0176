"""The stored form of a graph's state, and the checks that it fits. See docs/stored_formats.md."""

import json
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import zip_longest
from typing import Any

from spdl_nodes.engine.chunk import Cursor
from spdl_nodes.engine.errors import StateMismatch, describe

VERSION = 1

_WEIGHTS_HINT = " To go on under new weights, pass strict=False."


class Tie(IntEnum):
    """What a graph's cursor is only good for."""

    NOTHING = 0
    WORLD_SIZE = 1
    RANK = 2


@dataclass(frozen=True)
class Identity:
    """What a state must agree with."""

    fingerprint: list[str]
    tie: Tie
    rank: int
    world_size: int


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    cursor: Cursor = field(default_factory=dict)
    #: The consumer has seen the end of the epoch.
    finished: bool = False


def save(place: Place, identity: Identity) -> dict[str, Any]:
    tie = identity.tie if place.cursor else Tie.NOTHING
    return {
        "version": VERSION,
        "fingerprint": list(identity.fingerprint),
        "epoch": place.epoch,
        "position": as_one_value(place.cursor),
        "finished": place.finished,
        "world_size": identity.world_size if tie >= Tie.WORLD_SIZE else None,
        "rank": identity.rank if tie >= Tie.RANK else None,
    }


def require_version(what: str, found: object, readable: int) -> None:
    if found != readable:
        raise StateMismatch(
            f"{what} has format version {found!r}, and this release of spdl_nodes reads version "
            f"{readable}; upgrade spdl_nodes"
        )


def check_format(state: Any) -> None:
    keys = save(Place(), Identity([], Tie.NOTHING, 0, 1)).keys()
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateMismatch(f"expected what a node's state_dict() returned, got {describe(state)}")
    require_version("the state", state["version"], VERSION)
    if missing := keys - state.keys():
        raise StateMismatch(f"the state lacks {sorted(missing)}; store all of state_dict()")


def read(state: Any, fingerprint: list[str]) -> Place:
    """Return the place in `state`, whichever rank saved it."""
    check_format(state)
    for saved, own in zip_longest(state["fingerprint"], fingerprint, fillvalue="nothing"):
        if saved != own:
            raise StateMismatch(
                f"the state was saved from another graph: it has {saved} where this one has {own}. "
                f"Build the same graph, or start afresh with set_epoch({state['epoch']})."
                + (_WEIGHTS_HINT if "weights=[" in saved and "weights=[" in own else "")
            )
    position = state["position"]
    cursor = json.loads(position) if isinstance(position, str) else deepcopy(dict(position))
    return Place(int(state["epoch"]), cursor, bool(state["finished"]))


def misfit(state: Mapping[str, Any], identity: Identity) -> StateMismatch | None:
    """Return the error for a state that is only good for another rank or world size."""
    for name, value in (("world_size", identity.world_size), ("rank", identity.rank)):
        if state[name] not in (None, value):
            return StateMismatch(
                f"the state was saved with {name} {state[name]}, and this is {name} {value}. "
                "Only a graph that is indexed and one-to-one resumes on other ranks; for this one, "
                "keep the world size and give each rank the state that it saved, as sn.Checkpoint "
                "does. To change the world size, load that with strict=False."
            )
    return None


def as_json(value: Any) -> str | None:
    """Return `value` as JSON, if it would come back the same."""
    with suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(value)) == value:
            return text
    return None


def as_one_value(cursor: Cursor) -> str | Cursor:
    """Return one string if JSON can hold the cursor, which a foreign node's state may prevent.

    torch.distributed.checkpoint loads only the keys that a fresh state has, so it would drop the
    entries of a dict without a word, and the epoch would start again.
    """
    return as_json(cursor) or deepcopy(cursor)
