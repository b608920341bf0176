"""The stored form of a loader's state, and how it is fitted. See docs/stored_formats.md."""

import json
import pickle
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DistributedSampler

from spdl_nodes.dataloader import wire
from spdl_nodes.dataloader.generators import States, decode, encode
from spdl_nodes.dataloader.order import plain
from spdl_nodes.dataloader.progress import Progress
from spdl_nodes.dataloader.replica import Bookmark
from spdl_nodes.dataloader.sampling import Sampling
from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.nodes.state import as_one_value, require_version

VERSION = 1
_KIND = "DataLoader"
_LABELS = {"length": "a dataset of length", "workers": "num_workers", "seed": "the sampler's seed"}

Position = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """What a position depends on."""

    #: The dataset's length, if it is map-style and has one.
    length: int | None
    #: A checksum of which samples it has, if it is a `Subset`.
    subset: int | None
    #: The name of the sampler's class; None for an iterable dataset.
    sampler: str | None
    #: A `DistributedSampler`'s.
    seed: int | None
    batch_size: int | None
    workers: int
    persistent: bool
    rank: int
    world_size: int


@dataclass(frozen=True)
class Saved:
    epoch: int
    generators: States
    #: Of the epoch that was last begun, which is `epoch` unless `set_epoch` has named another.
    position: Position | None
    layout: Layout


@dataclass(frozen=True)
class Resume:
    """A position, fitted to the loader that goes on from it."""

    position: Position
    #: The sampler must give the indices that it gave.
    verify: bool = True
    #: The seeds and bookmarks are this rank's own.
    own: bool = True
    #: Batches to make and throw away.
    skip: int = 0


def position_of(progress: Progress, layout: Layout, batches: int | None) -> Position:
    """`batches` is the loader's length, if it has one."""
    order, marks, tally = progress.order, progress.bookmarks, progress.tally
    exhausted = order.exhausted if order else all(mark.stage == "ended" for mark in marks)
    renewed = progress.finished and layout.workers and not layout.persistent
    return {
        "epoch": progress.number,
        "delivered": progress.delivered,
        "finished": progress.finished,
        "spent": progress.finished or exhausted or progress.delivered == batches,
        "base_seed": progress.seeds.base,
        "shared_seed": progress.seeds.shared,
        "turn": progress.turn,
        "failures": [tally.failed, tally.seen] if tally else [0, 0],
        "order": order and order.save(),
        "workers": [] if renewed else [_stored(mark) for mark in marks],
    }


def _stored(mark: Bookmark) -> dict[str, Any]:
    return {
        "generators": encode(mark.generators),
        "states": None if mark.states is None else pickle.loads(mark.states),
        "stage": mark.stage,
        "since": mark.since,
        "indices": plain(mark.indices),
        "failed": list(mark.failed),
        "trace": list(mark.trace),
    }


def bookmark_of(stored: Mapping[str, Any]) -> Bookmark:
    states = None if stored["states"] is None else wire.dumps(stored["states"])
    decoded = {"generators": decode(stored["generators"]), "trace": tuple(stored["trace"])}
    return Bookmark(**{**deepcopy(stored), **decoded, "states": states})


def store(saved: Saved) -> dict[str, Any]:
    rest = {
        "generators": encode(saved.generators),
        "layout": vars(saved.layout),
        "position": saved.position,
    }
    progress = as_one_value(rest)
    return {"kind": _KIND, "version": VERSION, "epoch": saved.epoch, "progress": progress}


def parse(state: Any) -> Saved:
    if not isinstance(state, Mapping) or state.get("kind") != _KIND:
        raise StateMismatch(
            f"expected what sn.DataLoader's state_dict() returned, got {describe(state)}; "
            "another loader's state cannot be carried over"
        )
    require_version("the state", state.get("version"), VERSION)
    try:
        packed = state["progress"]
        rest = json.loads(packed) if isinstance(packed, str) else deepcopy(packed)
        generators, layout = decode(rest["generators"]), Layout(**rest["layout"])
        return Saved(int(state["epoch"]), generators, rest["position"], layout)
    except Exception as error:
        raise StateMismatch(f"the state is damaged ({error!r}); store all of it") from error


def fit(saved: Saved, layout: Layout, sampling: Sampling | None) -> Resume | None:
    """Return how to go on, or None if there is nothing to go on with. Raises `StateMismatch`."""
    if (position := saved.position) is None:
        return None
    try:
        return _fit(position, saved.layout, layout, sampling)
    except StateMismatch as mismatch:
        if position["spent"]:
            return None
        raise StateMismatch(
            f"{mismatch}. Or leave this state out, and start an epoch afresh."
        ) from None


def _fit(position: Position, then: Layout, now: Layout, sampling: Sampling | None) -> Resume:
    why = "for the rest of the epoch to be the same"
    _require_same(then, now, "sampler", "seed", "length", why=why)
    if then.rank == now.rank and then.subset != now.subset:
        raise StateMismatch(
            "the state was saved with another Subset of the data; give random_split a seeded "
            "generator, or validation samples leak into training"
        )
    if sampling is None:
        why = "for an iterable dataset, whose workers each make their own batches"
        _require_same(then, now, "workers", "batch_size", "world_size", why=why)
        if then.rank == now.rank:
            return Resume(position)
        if position["spent"]:
            raise StateMismatch("the state is another rank's")
        return Resume({**position, "workers": [], "turn": 0}, own=False, skip=position["delivered"])

    resume, order = Resume(position), position["order"]
    has_states = any(mark["states"] is not None for mark in position["workers"])
    if has_states:
        why = "for a dataset with a state in each worker; sn.Checkpoint keeps every rank's state"
        _require_same(then, now, "workers", "rank", "world_size", why=why)
    if then.workers != now.workers:
        resume = replace(resume, position={**position, "workers": [], "turn": 0})
    if (then.batch_size, then.world_size) != (now.batch_size, now.world_size):
        resume = _regrouped(resume, then, now, sampling)
    if (then.rank, then.world_size) != (now.rank, now.world_size):
        general = sampling.distributed is not None or not (order["drew"] or order["states"])
        if not general or not _is_a_count(order):
            why = (
                "unless the sampler is a DistributedSampler; sn.Checkpoint keeps every rank's state"
            )
            _require_same(then, now, "rank", why=why)
        resume = replace(
            resume, position={**resume.position, "workers": []}, verify=False, own=False
        )
    return resume


def _regrouped(resume: Resume, then: Layout, now: Layout, sampling: Sampling) -> Resume:
    """Go on after the same samples, in batches of another size or on other ranks."""
    order = resume.position["order"]
    if not _is_a_count(order) or (then.batch_size is None) != (now.batch_size is None):
        _require_same(
            then, now, "batch_size", "world_size", why="for batches that came out of order"
        )
    taken, rest = divmod(order["taken"] * then.world_size, now.world_size)
    if then.world_size != now.world_size:
        if type(sampling.sampler).__iter__ is not DistributedSampler.__iter__ or order["states"]:
            _require_same(then, now, "world_size", why="unless the sampler is a DistributedSampler")
        if rest:
            why = f"unless the {order['taken'] * then.world_size} samples so far divide among them"
            _require_same(then, now, "world_size", why=why)
    order = {**order, "taken": taken, "ahead": [], "dry": order["dry"] and not order["ahead"]}
    return replace(resume, position={**resume.position, "order": order})


def _is_a_count(order: Mapping[str, Any]) -> bool:
    return not order["leftover"] and all(entry is True for entry in order["ahead"])


def _require_same(then: Layout, now: Layout, *names: str, why: str) -> None:
    for name in names:
        if (old := getattr(then, name)) != (new := getattr(now, name)):
            label = _LABELS.get(name, name)
            raise StateMismatch(
                f"the state was saved with {label} {old}, and this loader has {new}. "
                f"They must be the same {why}"
            )
