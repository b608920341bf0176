"""`merge`: mix several inputs, each in its own order.

Item `m` of input `j` is due at the time `(m + jitter) / weight[j]`, and items go in order of time.
So any stretch of the mix has the asked proportions, and any place in it can be computed.
"""

import heapq
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count as count_up
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.chunk import Chunk, Cursor, chunked
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import escaped_stop, one_of
from spdl_nodes.engine.indices import ENDLESS, Indices, is_endless
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Ints, hashes, uniform
from spdl_nodes.nodes.combine import Combining, Lane
from spdl_nodes.nodes.handover import Cursors, Handover, keeping
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Mapping, checked_seed, taken_counts
from spdl_nodes.nodes.order import checked_weights
from spdl_nodes.nodes.shard import on_rank, rescaled_passes

T = TypeVar("T", covariant=True)
Floats = NDArray[np.float64]
Rule = Callable[[dict[int, Any], tuple[int, ...]], int]

_TIMES_AT_ONCE = 256
_WEIGHTS = re.compile(r"(?<=weights=)\[[^]]*]")


def merge(
    *nodes: Node[T],
    weights: Sequence[float] | None = None,
    seed: int = 0,
    stop: Literal["all", "first", "cycle"] = "all",
    rule: Rule | None = None,
) -> Node[T]:
    """Mix the nodes in turn, or at random in the proportions `weights`. Each keeps its own order.

    `stop="all"` gives every item once; "first" ends when any node does; "cycle" starts a node
    again when it ends, until all have. A node of weight 0 is left out. It is indexed if all are.

    `rule(heads, counts)` chooses for itself: it gets the next item of each node that has one, by
    the node's number, and how many items each has given, and returns a number. For an exact resume
    it must depend on nothing else.

    >>> list(merge(sn.source("ab"), sn.source("xyz")))
    ['a', 'x', 'b', 'y', 'z']
    >>> least = lambda heads, counts: min(heads, key=heads.get)
    >>> list(merge(sn.source([1, 4]), sn.source([2, 3]), rule=least))
    [1, 2, 3, 4]
    """
    one_of("stop", stop, ("all", "first", "cycle"))
    if rule is not None:
        if weights is not None or not callable(rule):
            raise TypeError("rule must be a function, and takes the place of weights")
        return RuledMerge(*nodes, stop=stop, rule=rule)
    if weights is None:
        return Merge(*nodes, weights=None, seed=seed, stop=stop)
    shares = checked_weights(weights, len(nodes), "nodes")
    used = [node for node, share in zip(nodes, shares, strict=True) if share]
    return Merge(*used, weights=shares[shares > 0] / shares.sum(), seed=seed, stop=stop)


class _Stopping(Combining[T]):
    _kind = "merge"
    _stop: str

    def _has_item(self, lanes: list[Lane], lane: Lane) -> bool | None:
        """Return whether `lane` has an item, starting it again if need be; None ends the merge."""
        if (self._stop == "cycle" or not lane.ended) and lane.peek() is not None:
            return True
        lane.ended = True
        if self._stop == "first" or all(each.ended for each in lanes):
            return None
        if self._stop == "cycle" and lane.count:
            lane.restart()
            return lane.peek() is not None
        return False


class Merge(_Stopping[T]):
    """After a handover, the schedule begins anew from the counts in its entry "origin"."""

    _divisible = True

    def __init__(self, *nodes: Node[T], weights: Floats | None, seed: int, stop: str) -> None:
        super().__init__(*nodes)
        self._draws = weights is not None
        self._weights = np.ones(len(nodes)) if weights is None else weights
        self._seed, self._stop, self._repeats = checked_seed(seed), stop, stop == "cycle"

    def _arguments(self) -> dict[str, Any]:
        shares = [round(share, 12) for share in self._weights.tolist()]
        drawn = {"weights": shares, "seed": self._seed} if self._draws else {}
        return {**super()._arguments(), **drawn, "stop": self._stop}

    def _quotas(self, origin: list[int] | None = None) -> list[int] | None:
        """Return how many items each input gives after `origin`, if all lengths are known."""
        sizes = lengths = [size for node in self.inputs if (size := node._length()) is not None]
        if len(sizes) < len(self.inputs):
            return None
        if origin:
            sizes = [max(size - taken, 0) for size, taken in zip(sizes, origin, strict=True)]
        if self._stop == "all":
            return sizes
        ends = np.array(sizes) / self._weights
        last = len(sizes) - 1 - int(ends[::-1].argmax())
        deciding = int(ends.argmin()) if self._stop == "first" else last
        quotas = []
        for number, (size, weight) in enumerate(zip(sizes, self._weights, strict=True)):
            # Taking turns, those before the deciding input get one more before its end is seen.
            quota = math.floor(ends[deciding] * weight + 1e-6) + (
                not self._draws and number < deciding
            )
            within = min if self._stop == "first" else max
            quotas.append(min(within(quota, size), ENDLESS) if lengths[number] else 0)
        return quotas

    def _length(self) -> int | None:
        quotas = self._quotas()
        if quotas is None:
            return None
        return ENDLESS if is_endless(sum(quotas)) else sum(quotas)

    def _jitter_key(self, epoch: Epoch) -> int | None:
        return self._random_key(epoch) if self._draws else None

    def _mapping(self, epoch: Epoch) -> Mapping:
        sizes, quotas = np.array([node._size() for node in self.inputs]), np.array(self._quotas())
        strides = sizes * np.maximum(-(-quotas // np.maximum(sizes, 1)), 1)
        return partial(_scheduled, self._jitter_key(epoch), self._weights, quotas, strides)

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        if not (origin := cursor.get(f"{self._key}.origin")):
            return super()._gather(epoch, cursor, indices)
        schedule = self._jitter_key(epoch), self._weights, np.array(self._quotas(origin))
        mapping = partial(_rescheduled, *schedule, self._place_of(origin), np.array(origin))
        return keeping(self._ask(epoch, cursor, indices, mapping), f"{self._key}.origin", cursor)

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        lanes = self._lanes(epoch, cursor)
        turns = self._turns(lanes, epoch, cursor.get(f"{self._key}.origin"))
        return keeping(chunked(self._take_turns(lanes, turns)), f"{self._key}.origin", cursor)

    def _other_weights(self, fingerprint: str) -> list[float] | None:
        own, found = self._fingerprint(), _WEIGHTS.search(fingerprint)
        if found and fingerprint != own and _WEIGHTS.sub("", fingerprint) == _WEIGHTS.sub("", own):
            weights: list[float] = json.loads(found[0])
            return weights
        return None

    def _take_over(self, handover: Handover, cursors: Cursors) -> Cursor:
        key = f"{self._key}.origin"
        if not self._indexed:
            cursor = super()._take_over(handover, cursors)
            return {**cursor, key: [lane[0] for lane in cursor[self._key]["lanes"]]}
        if remixed := [node for node in self.inputs if handover.remixes(node)]:
            handover.refuse(remixed[0], "Only the outermost merge of indexed nodes can. ")
        reshards = handover.reshards and self._placement() is not None
        taken = []
        for rank, index in enumerate(taken_counts(cursors)):
            old: Any = on_rank(self, (rank, len(cursors))) if reshards else self._as_operation()
            old._weights = np.array(handover.weights.get(id(self), self._weights))
            taken.append(old._counts_at(index, (cursors[rank] or {}).get(key), handover.epoch))
        origin = taken[0]
        if reshards:
            by_input = zip(self.inputs, zip(*taken, strict=True), strict=True)
            origin = [rescaled_passes(node, handover, list(counts)) for node, counts in by_input]
        return {"index": self._place_of(origin), key: origin}

    def _place_of(self, origin: list[int]) -> int:
        """Return the place in the epoch from which just what follows `origin` is left."""
        if self._is_endless():
            return sum(origin)
        return max(self._size() - sum(self._quotas(origin) or ()), 0)

    def _counts_at(self, place: int, origin: list[int] | None, epoch: int) -> list[int]:
        """Return how many items each input has given before `place`."""
        key, quotas = self._jitter_key(Epoch(epoch)), np.array(self._quotas(origin))
        place -= self._place_of(origin) if origin else 0
        counts: list[int] = (
            _counts_before(key, self._weights, quotas, place) + (origin or 0)
        ).tolist()
        return counts

    def _turns(
        self, lanes: list[Lane], epoch: Epoch, origin: list[int] | None = None
    ) -> Iterator[int]:
        quotas, key = None if origin else self._quotas(), self._jitter_key(epoch)
        counts = [lane.count - (origin[n] if origin else 0) for n, lane in enumerate(lanes)]
        times = [_due(key, self._weights, number, count) for number, count in enumerate(counts)]
        queue = sorted((next(due), number) for number, due in enumerate(times))
        while queue:
            number = queue[0][1]
            lane = lanes[number]
            if quotas is None:
                has_item = self._has_item(lanes, lane)
            elif has_item := lane.count < quotas[number]:
                if lane.peek() is None and self._stop == "cycle":
                    lane.restart()
                has_item = lane.peek() is not None
            elif self._stop == "all":
                has_item = lane.peek() is not None  # It may be longer than its len() said.
            if has_item is None:
                return
            if has_item:
                yield number
                heapq.heapreplace(queue, (next(times[number]), number))
            else:
                heapq.heappop(queue)


def _times(key: int | None, weights: Floats, passes: Ints, inputs: Ints, counts: Ints) -> Floats:
    jitter = 0.0 if key is None else uniform(hashes(hashes(key, passes), inputs), counts)
    return (counts + jitter) / weights[inputs]


def _due(key: int | None, weights: Floats, number: int, start: int) -> Iterator[float]:
    for first in count_up(start, _TIMES_AT_ONCE):
        counts = np.arange(first, first + _TIMES_AT_ONCE)
        yield from _times(key, weights, np.array([0]), np.array([number]), counts).tolist()


def _scheduled(
    key: int | None, weights: Floats, quotas: Ints, strides: Ints, passes: Ints, places: Ints
) -> Ints:
    """Return the input and the index of each place, by sorting the items due around it."""
    inputs = len(weights)
    tile, margin = max(32, 4 * inputs), 2 * inputs  # A count is within `inputs` of its expectation.
    per_pass = int(quotas.sum()) // tile + 1
    tiles, tile_of = np.unique(passes * per_pass + places // tile, return_inverse=True)
    tile_passes, starts = tiles // per_pass, tiles % per_pass * tile

    bends = np.concatenate([[0], np.unique(quotas[quotas > 0] / weights[quotas > 0])])
    expected = np.minimum(bends[:, None] * weights, quotas).sum(axis=1)
    early = np.interp(starts - margin, expected, bends)[:, None]
    late = np.interp(starts + tile + margin, expected, bends)[:, None]
    low = np.minimum((early * weights).astype(np.int64), quotas)
    spans = (np.minimum((late * weights).astype(np.int64) + 2, quotas) - low).ravel()

    cell = np.repeat(np.arange(len(spans)), spans)
    firsts = np.cumsum(spans) - spans
    counts = low.ravel()[cell] + np.arange(len(cell)) - firsts[cell]
    owner, which = np.divmod(cell, inputs)
    order = np.lexsort((_times(key, weights, tile_passes[owner], which, counts), owner))
    chosen = order[firsts[::inputs][tile_of] + places - low.sum(axis=1)[tile_of]]
    return np.stack([which[chosen], passes * strides[which[chosen]] + counts[chosen]])


def _rescheduled(
    key: int | None,
    weights: Floats,
    quotas: Ints,
    start: int,
    origin: Ints,
    passes: Ints,
    places: Ints,
) -> Ints:
    # Padding asks for places before `start`.
    located = _scheduled(key, weights, quotas, quotas, passes, (places - start) % quotas.sum())
    located[1] += origin[located[0]]
    return located


def _counts_before(key: int | None, weights: Floats, quotas: Ints, place: int) -> Ints:
    if place >= quotas.sum():
        return quotas
    first, inputs = np.array([0]), np.arange(len(weights))[:, None]
    which, count = _scheduled(key, weights, quotas, quotas, first, np.array([place]))
    time = _times(key, weights, first, which, count)
    low = np.maximum((time * weights).astype(np.int64) - 2, 0)
    near = _times(key, weights, first, inputs, low[:, None] + np.arange(5))
    earlier = (near < time) | ((near == time) & (inputs < which))
    counts: Ints = np.minimum(low + earlier.sum(axis=1), quotas)
    return counts


class RuledMerge(_Stopping[T]):
    _needs_order = _count_varies = True

    def __init__(self, *nodes: Node[T], stop: str, rule: Rule) -> None:
        super().__init__(*nodes)
        self._stop, self._rule, self._indexed = stop, rule, False
        self._repeats = stop == "cycle"

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "stop": self._stop, "rule": True}

    def _length(self) -> None:
        return None

    def _bind(self, run: Run) -> None:
        """The rule looks at items, so their reads cannot wait."""

    def _turns(self, lanes: list[Lane], epoch: Epoch) -> Iterator[int]:
        while True:
            heads = {}
            for number, lane in enumerate(lanes):
                if (has_item := self._has_item(lanes, lane)) is None:
                    return
                if has_item and (head := lane.peek()):
                    heads[number] = head[0]
            if not heads:
                return
            available = list(heads)
            try:
                choice = self._rule(heads, tuple(lane.count for lane in lanes))
                if choice not in available:
                    raise ValueError(f"the rule chose {choice!r}, not one of {available}")
            except Exception as raised:
                error = escaped_stop(raised)
                error.add_note("Raised in the rule of stage 'merge'.")
                raise error from error.__cause__
            yield choice
