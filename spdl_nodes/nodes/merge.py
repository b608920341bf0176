"""`merge`: mix several inputs, each in its own order."""

import heapq
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np

from spdl_nodes.engine.chunk import Chunk, Cursor, chunked, marked
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import noted, one_of
from spdl_nodes.engine.indices import ENDLESS, Indices, is_endless
from spdl_nodes.engine.notes import call_user
from spdl_nodes.engine.run import Run
from spdl_nodes.nodes.combine import Combining, Lane
from spdl_nodes.nodes.handover import Cursors, Handover, keeping
from spdl_nodes.nodes.measure import measuring
from spdl_nodes.nodes.merge_schedule import Floats, counts_before, due_times, rescheduled, scheduled
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import checked_seed
from spdl_nodes.nodes.order import checked_weights
from spdl_nodes.nodes.rearranging import IndexMap, taken_counts
from spdl_nodes.nodes.shard import on_rank, rescaled_passes

T = TypeVar("T", covariant=True)
Rule = Callable[[dict[int, Any], tuple[int, ...]], int]

_WEIGHTS = re.compile(r"(?<=weights=)\[[^]]*]")


def merge(
    *nodes: Node[T],
    weights: Sequence[float] | None = None,
    seed: int = 0,
    stop: Literal["all", "first", "cycle"] = "all",
    rule: Rule | None = None,
    by: Callable[[Any], float] | str | int | None = None,
) -> Node[T]:
    """Mix the nodes in turn, or at random in the proportions `weights`. Each keeps its own order.

    `stop="all"` gives every item once; "first" ends when any node does; "cycle" starts a node
    again when it ends, until all have. A node of weight 0 is left out. It is indexed if all are.

    With `by`, a function such as `len` or the name of a field, the proportions are of the items'
    sizes, such as their tokens. The node that is furthest behind goes next, whatever the seed.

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
        if weights is not None or by is not None or not callable(rule):
            raise TypeError("rule must be a function, and takes the place of weights and by")
        return RuledMerge(*nodes, stop=stop, rule=rule)
    if weights is None and by is None:
        return Merge(*nodes, weights=None, seed=seed, stop=stop)
    shares = checked_weights([1] * len(nodes) if weights is None else weights, len(nodes), "nodes")
    used = [node for node, share in zip(nodes, shares, strict=True) if share]
    shares = shares[shares > 0] / shares.sum()
    if by is not None:
        return SizedMerge(*used, weights=shares, stop=stop, by=by)
    return Merge(*used, weights=shares, seed=seed, stop=stop)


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
        drawn = {"weights": self._shares(), "seed": self._seed} if self._draws else {}
        return {**super()._arguments(), **drawn, "stop": self._stop}

    def _shares(self) -> list[float]:
        return [round(share, 12) for share in self._weights.tolist()]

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

    def _mapping(self, epoch: Epoch) -> IndexMap:
        sizes, quotas = np.array([node._size() for node in self.inputs]), np.array(self._quotas())
        strides = sizes * np.maximum(-(-quotas // np.maximum(sizes, 1)), 1)
        return partial(scheduled, self._jitter_key(epoch), self._weights, quotas, strides)

    def _gather(self, epoch: Epoch, cursor: Cursor, indices: Indices) -> Iterator[Chunk]:
        if not (origin := cursor.get(f"{self._key}.origin")):
            return super()._gather(epoch, cursor, indices)
        schedule = self._jitter_key(epoch), self._weights, np.array(self._quotas(origin))
        mapping = partial(rescheduled, *schedule, self._place_of(origin), np.array(origin))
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
            counts_before(key, self._weights, quotas, place) + (origin or 0)
        ).tolist()
        return counts

    def _turns(
        self, lanes: list[Lane], epoch: Epoch, origin: list[int] | None = None
    ) -> Iterator[int]:
        quotas, key = None if origin else self._quotas(), self._jitter_key(epoch)
        counts = [lane.count - (origin[n] if origin else 0) for n, lane in enumerate(lanes)]
        times = [
            due_times(key, self._weights, number, count) for number, count in enumerate(counts)
        ]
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


class SizedMerge(Merge[T]):
    """Its entry "sizes" has each input's total. After a handover they begin anew."""

    _needs_order = True

    def __init__(self, *nodes: Node[T], weights: Floats, stop: str, by: Any) -> None:
        super().__init__(*nodes, weights=weights, seed=0, stop=stop)
        self._size_of = measuring("by", by)
        self._indexed = self._draws = False
        self._count_varies = stop != "all"

    def _arguments(self) -> dict[str, Any]:
        return {**super()._arguments(), "weights": self._shares(), "by": True}

    def _length(self) -> int | None:
        if (all if self._stop == "first" else any)(node._is_endless() for node in self.inputs):
            return ENDLESS
        return super()._length() if self._stop == "all" else None

    def _bind(self, run: Run) -> None:
        """Sizes come from items, so their reads cannot wait."""

    def _over_stream(self, epoch: Epoch, cursor: Cursor) -> Iterator[Chunk]:
        key, lanes = f"{self._key}.sizes", self._lanes(epoch, cursor)
        totals = list(cursor.get(key, [0] * len(lanes)))
        mixed = self._take_turns(lanes, self._furthest_behind(lanes, totals))
        return chunked((item, at, marked(mark, key, totals.copy())) for item, at, mark in mixed)

    def _furthest_behind(self, lanes: list[Lane], totals: list[float]) -> Iterator[int]:
        weights = self._weights.tolist()
        queue = sorted((total / weights[number], number) for number, total in enumerate(totals))
        first_passes = [lane.passes for lane in lanes]
        while queue:
            number = queue[0][1]
            lane = lanes[number]
            if (has_item := self._has_item(lanes, lane)) is None:
                return
            if not has_item or (head := lane.peek()) is None:
                heapq.heappop(queue)
                continue
            if not totals[number] and lane.passes > first_passes[number] + 1:
                raise ValueError(f"merge cannot mix in input {number}: all its items have size 0")
            totals[number] += call_user(self._kind, head[1], self._size_of, head[0])
            yield number
            heapq.heapreplace(queue, (totals[number] / weights[number], number))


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
            except Exception as error:
                raise noted(error, "Raised in the rule of stage 'merge'.")  # noqa: B904
            yield choice
