"""`shuffle(window=)`: a random order that has only so many pages of storage open at a time.

The pages are shuffled, as are the items in each, and laid end to end. That is cut into `window`
lanes of equal length, and the order takes one item from each lane in turn. So a rank of a job whose
size divides `window` has lanes, and pages, of its own, though the order does not know of ranks.

Users' saved states depend on the order: a change is a change of format.
"""

from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import numpy as np

from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.seeds import Hashes, Ints, hashes, make_key
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation, checked_seed
from spdl_nodes.nodes.rearranging import IndexMap, Rearranging

T = TypeVar("T", covariant=True)

_ROUNDS = 8
_LEAST_SIDE = 4  # A smaller Feistel network favours some orders.


@dataclass(frozen=True)
class Pages:
    """Which items are stored together, in a page of a file or in a shard."""

    #: Where each page's items begin in `members`, and then the total.
    starts: Ints
    #: The items, page by page. None if that is their own order.
    members: Ints | None = None

    @classmethod
    def numbered(cls, numbers: Ints) -> "Pages":
        """Group the items by their pages' `numbers`."""
        members = None
        if (numbers[1:] < numbers[:-1]).any():
            members = np.argsort(numbers, kind="stable")
            numbers = numbers[members]
        changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        return cls(np.concatenate([[0], changes, [len(numbers)]]), members)

    def numbers(self, items: Ints) -> Ints:
        """Return the page of each of `items`."""
        if self.members is not None:
            places = np.empty_like(self.members)
            places[self.members] = np.arange(len(places))
            items = places[items]
        return np.searchsorted(self.starts, items, side="right") - 1


@runtime_checkable
class Paged(Protocol):
    """An indexed source that knows how its items are stored."""

    #: Set on a plan if it is going to be asked for most of each page, from this many at a time.
    _open_pages: int | None

    def _pages(self) -> Pages: ...


class QuasiRandom(Rearranging[T]):
    _kind = "shuffle"
    _draws = _divisible = True
    _input_pages: Pages

    def __init__(self, node: Node[T], seed: int, window: int, salt: str | None) -> None:
        super().__init__(node)
        self._seed, self._salt = checked_seed(seed), salt
        self._window = whole_number("window", window, least=1)
        self._require_indexed("for a stream of files, give its reader interleave= instead")
        if self.input._is_endless():
            raise ValueError("shuffle cannot permute an endless input; put it before .repeat()")
        _require_pages(self.input)

    def _arguments(self) -> dict[str, Any]:
        return {**self._seed_arguments(), "window": self._window}

    def _plan(self, run: Run) -> Self:
        plan = super()._plan(run)
        plan._input_pages = _pages_of(self.input)  # A plan's input may be in another process.
        return plan

    def _bind(self, run: Run) -> None:
        super()._bind(run)
        sources = [node for node in self.input._walk() if isinstance(node, Paged)]
        if 2 * self._size() > sum(node._size() for node in sources):
            for node in sources:
                node._open_pages = self._window

    def _mapping(self, epoch: Epoch) -> IndexMap:
        return _Lanes(self._random_key(epoch), self._input_pages, self._window)


def _require_pages(node: Operation[Any]) -> None:
    if isinstance(node, Paged):
        return
    if not node.inputs:
        raise TypeError(
            f"shuffle(window=) needs to know how the items are stored, and {node._label()} does "
            "not say. It is for sn.read_beton and for indexed shards; else leave window= out."
        )
    rearranges = isinstance(node, Rearranging)
    if node._kind == "zip" or (node._draws if rearranges else not node._keeps_positions):
        raise TypeError(
            f"shuffle(window=) cannot tell where the items of {node._label()} are stored; "
            "put the shuffle before it"
        )
    for each in node.inputs:
        _require_pages(each)


def _pages_of(node: Operation[Any]) -> Pages:
    if isinstance(node, Paged):
        return node._pages()
    inputs = [_pages_of(each) for each in node.inputs]
    if not isinstance(node, Rearranging):
        return inputs[0]
    places = np.arange(node._size())
    if not len(places):
        return Pages.numbered(places)
    *which, chosen = np.atleast_2d(node._mapping(Epoch(0))(np.zeros_like(places), places))
    numbers = np.empty_like(places)
    for number, (pages, each) in enumerate(zip(inputs, node.inputs, strict=True)):
        own = which[0] == number if which else slice(None)
        numbers[own] = pages.numbers(chosen[own] % max(each._size(), 1)) * len(inputs) + number
    return Pages.numbered(numbers)


class _Lanes:
    """An `IndexMap`. It stores a few numbers for each page and lane, and none for an item."""

    def __init__(self, key: int, pages: Pages, window: int) -> None:
        self._key, self._pages, self._length = key, pages, int(pages.starts[-1])
        self._sizes, self._window = np.diff(pages.starts), min(window, self._length)
        self._latest: tuple[int, tuple[Ints, Ints, Ints]] | None = None

    def __call__(self, passes: Ints, places: Ints) -> Ints:
        result = passes * self._length
        for number in np.unique(passes).tolist():
            result[passes == number] += self._items(number, places[passes == number])
        return result

    def _items(self, number: int, places: Ints) -> Ints:
        latest = self._latest
        if latest is None or latest[0] != number:
            latest = self._latest = number, self._lay_out(number)
        order, page_starts, lane_starts = latest[1]
        steps, lanes = np.divmod(places, self._window)
        spots = lane_starts[lanes] + steps
        turns = np.searchsorted(page_starts, spots, side="right") - 1
        pages = order[turns]
        keys = hashes(make_key(self._key, number, "items"), pages)
        within = _permute_each(keys, self._sizes[pages], spots - page_starts[turns])
        stored = self._pages.starts[pages] + within
        return stored if self._pages.members is None else self._pages.members[stored]

    def _lay_out(self, number: int) -> tuple[Ints, Ints, Ints]:
        """Return the order of the pages, where each then begins, and where each lane does."""
        order = _shuffled(make_key(self._key, number, "pages"), len(self._sizes))
        # Lanes that share a page must not be neighbours, or so would its items be.
        lanes = _shuffled(make_key(self._key, number, "lanes"), self._window)
        lengths = self._length // self._window + (lanes < self._length % self._window)
        lane_starts = np.empty_like(lanes)
        lane_starts[lanes] = lengths.cumsum() - lengths
        return order, self._sizes[order].cumsum() - self._sizes[order], lane_starts


def _shuffled(key: int, count: int) -> Ints:
    return np.argsort(hashes(key, np.arange(count)), kind="stable")


def _permute_each(keys: Hashes, lengths: Ints, places: Ints) -> Ints:
    """Like `seeds.permute`, where each place has a key and a length of its own."""
    sides = np.maximum(np.ceil(np.sqrt(lengths)).astype(np.int64), _LEAST_SIDE)
    result, outside = places.copy(), np.arange(len(places))
    while len(outside):
        side, key = sides[outside], keys[outside]
        left, right = np.divmod(result[outside], side)
        for round_number in range(_ROUNDS):
            shift = (hashes(key, right * _ROUNDS + round_number) >> np.uint64(2)).view(np.int64)
            left, right = right, (left + shift) % side
        result[outside] = left * side + right
        outside = outside[result[outside] >= lengths[outside]]
    return result
