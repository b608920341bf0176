"""Finds this rank's place from one saved state, or from those of all ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from spdl_nodes.engine.chunk import Cursor
from spdl_nodes.engine.errors import StateMismatch
from spdl_nodes.nodes import rank_states, state
from spdl_nodes.nodes.handover import Handover, Resumed
from spdl_nodes.nodes.ranks import ALONE, find_placement
from spdl_nodes.nodes.state import Identity, Place, Tie

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation


@dataclass(frozen=True)
class Resumption:
    place: Place
    report: Resumed = field(default_factory=Resumed)
    #: Other ranks may have items left though this one has none.
    others_may_go_on: bool = False


def resume(
    graph: Operation[Any], saved: Any, strict: bool, placement: tuple[int, int] | None = None
) -> Resumption:
    """`placement` is this process's, among the ranks that a list of states would be from."""
    identity = graph._identify()
    dealt = None if _is_split_by_hand(graph) else graph._placement()
    states, own = _states(saved, placement or dealt)
    state.check_format(states[0])
    weights = {} if strict else _former_weights(graph, states[0]["fingerprint"])
    if own is not None:
        place = state.read(own, _fingerprint(graph, own, weights))
        if strict and place.cursor and own is not saved and _is_split_by_hand(graph):
            _require_same_ranks(len(states), (placement or find_placement())[1])
        if not state.misfit(own, identity):
            if not weights:
                return Resumption(place)
            handover = Handover(place.epoch, identity, weights, reshards=False)
            if not any(node._kind == "shard" and handover.remixes(node) for node in graph._walk()):
                return _handed_over(graph, handover, [place])
    return _from_all_ranks(graph, identity, states, weights, strict)


def _states(saved: Any, placement: tuple[int, int] | None) -> tuple[list[Any], Any]:
    """Return the states, and this rank's if one can be told."""
    if rank_states.is_packed(saved):
        saved = rank_states.unpack(saved)
    elif not isinstance(saved, list | tuple) or not saved:
        state.check_format(saved)
        return [saved], saved
    rank, world_size = placement or find_placement()
    if len(saved) == world_size:
        return list(saved), saved[rank]
    distinct = {id(each): each for each in saved}.values()
    texts = {repr(each) for each in distinct}  # A foreign state may not compare.
    return list(saved), saved[0] if len(texts) == 1 else None


def _is_split_by_hand(graph: Operation[Any]) -> bool:
    """Whether each rank may have other data, though the graph does not deal it."""
    return graph._placement() is None or (graph._placement() == ALONE and find_placement() != ALONE)


def _require_same_ranks(saved_by: int, world_size: int) -> None:
    if saved_by != world_size:
        raise StateMismatch(
            f"the states are from {saved_by} ranks, there are {world_size} now, and the graph does "
            "not shard its data. If all ranks read the same items, load them with strict=False."
        )


def _former_weights(graph: Operation[Any], fingerprint: list[str]) -> dict[int, list[float]]:
    nodes = [node for node in graph._walk() if not node._transparent]
    pairs = zip(nodes, fingerprint, strict=False)
    return {id(node): old for node, text in pairs if (old := node._other_weights(text))}


def _fingerprint(graph: Operation[Any], saved: Any, weights: dict[int, list[float]]) -> list[str]:
    """Return what `saved` must have: the graph's fingerprint, but for weights that may differ."""
    state.check_format(saved)
    nodes, texts = [node for node in graph._walk() if not node._transparent], saved["fingerprint"]
    return [
        texts[place] if id(node) in weights and place < len(texts) else node._fingerprint()
        for place, node in enumerate(nodes)
    ]


def _from_all_ranks(
    graph: Operation[Any],
    identity: Identity,
    states: list[Any],
    weights: dict[int, list[float]],
    strict: bool,
) -> Resumption:
    fingerprint = _fingerprint(graph, states[0], weights)
    places = [state.read(each, fingerprint) for each in states]
    if strict and (error := next(filter(None, (state.misfit(s, identity) for s in states)), None)):
        raise error
    if graph._placement() is None:
        raise StateMismatch(
            f"the {len(states)} ranks saved different states of a graph without .shard(), so it "
            "is not known which items they have seen; keep the world size"
        )
    by_rank = _by_rank(states, places)
    handover = Handover(min(place.epoch for place in places), identity, weights, reshards=True)
    if missing := by_rank.count(None):
        handover.is_partial = True
        handover.cannot_count(
            f"the states of {missing} of the {len(by_rank)} old ranks were not given, so their "
            "items start again (sn.Checkpoint holds them all)"
        )
    resumption = _handed_over(graph, handover, by_rank)
    if strict and (resumption.report != Resumed() or identity.tie is not Tie.NOTHING):
        raise StateMismatch(
            f"the {len(states)} ranks saved their states at different steps, so no other world "
            "size can go on exactly; keep the world size, or load them with strict=False"
        )
    return resumption


def _by_rank(states: list[Any], places: list[Place]) -> list[Place | None]:
    sizes = {each["world_size"] for each in states} - {None} or {len(states)}
    if len(sizes) > 1:
        raise StateMismatch(f"the states are from different jobs, of {sorted(sizes)} ranks")
    (world_size,) = sizes
    if len(states) == 1 and states[0]["rank"] is None:  # It is good for all of them.
        return [places[0]] * world_size
    by_rank: list[Place | None] = [None] * world_size
    for number, (saved, place) in enumerate(zip(states, places, strict=True)):
        if saved["rank"] is not None:
            by_rank[saved["rank"]] = place
        elif len(states) == world_size:
            by_rank[number] = place
    return by_rank


def _handed_over(
    graph: Operation[Any], handover: Handover, places: list[Place | None]
) -> Resumption:
    cursors: list[Cursor | None] = []
    finished = True
    for place in places:
        if place is None:
            cursors.append({})
        elif place.finished or place.epoch > handover.epoch:
            cursors.append(graph._carry(place.cursor) or None)
            if place.epoch > handover.epoch and place.cursor:
                handover.cannot_count("some ranks had begun the next epoch")
        else:
            cursors.append(place.cursor)
            finished = False
    begun = any(cursors) or (None in cursors and not finished)
    cursor = graph._hand_over(handover, cursors) if begun else {}
    uneven = handover.reshards and handover.identity.tie is Tie.RANK and not finished
    return Resumption(Place(handover.epoch, cursor, finished), handover.report(), uneven)
