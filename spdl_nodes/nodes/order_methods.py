"""The chaining methods that choose items, and their order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from spdl_nodes.nodes.root import Root

if TYPE_CHECKING:
    from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)


class OrderMethods(Root[T]):
    """Part of `Node`."""

    def shuffle(
        self,
        seed: int = 0,
        buffer: int | None = None,
        *,
        window: int | None = None,
        salt: str | None = None,
    ) -> Node[T]:
        """Give the items in another order each epoch, which `seed`, `salt` and the epoch decide.

        An indexed input is permuted as a whole, in constant memory. A stream needs `buffer`, and
        is shuffled in blocks of that many items; a resume reads one block again. A stream of
        many files also gets them in another order.

        `window` is for data larger than memory: only that many pages of a `.beton`, or indexed
        shards, are being read at a time. If the world size divides it, each rank has its own.

        >>> sorted(sn.source(range(5)).shuffle(seed=1))
        [0, 1, 2, 3, 4]
        """
        from spdl_nodes.nodes.order import shuffle

        return shuffle(self._as_operation(), seed, buffer, window, salt)

    def shard(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        tail: Literal["pad", "drop", "exact", "mask"] = "pad",
    ) -> Node[T]:
        """Keep every `world_size`-th item, from `rank`.

        By default both come from `torch.distributed` (of `group`, if given) or from torchrun's
        environment, when an epoch starts. Where the items do not divide evenly, "pad" repeats a
        few, "drop" leaves a few out, and "exact" gives each once, so that lengths differ by one.
        "mask" pads, and the graph then gives `(item, valid)`, where `valid` is False for padding;
        for a batch it is a bool tensor. A stream of many files is split by files.

        An indexed, one-to-one graph saves one position for all ranks, and resumes on any number of
        them. Any other needs each rank's own state, which `Checkpoint` keeps.

        >>> list(sn.source(range(5)).shard(rank=1, world_size=2))
        [1, 3, 0]
        >>> list(sn.source(range(3)).shard(1, 2, tail="mask").batch(2).collate())
        [(tensor([1, 0]), tensor([ True, False]))]
        """
        from spdl_nodes.nodes.shard import shard

        return shard(self._as_operation(), rank, world_size, group, tail)

    def sync_ranks(self, group: Any = None) -> Node[T]:
        """End each epoch on all ranks as soon as one has nothing left, and share their errors.

        It runs last, on the consumer's thread, wherever it stands. `group` is by default that of
        the graph's `shard`. In a single process it does nothing.

        >>> list(sn.source(range(4)).shard().filter(bool).sync_ranks())
        [1, 2, 3]
        """
        from spdl_nodes.nodes.sync import SyncRanks

        return SyncRanks(self._as_operation(), group)

    def select(self, indices: Iterable[int]) -> Node[T]:
        """Give the items of an indexed input at `indices`, in that order.

        >>> list(sn.source("abc").select([2, 0]))
        ['c', 'a']
        """
        from spdl_nodes.nodes.order import Select

        return Select(self._as_operation(), indices)

    def sample(
        self,
        n: int,
        weights: Any = None,
        replacement: bool = True,
        seed: int = 0,
        *,
        salt: str | None = None,
    ) -> Node[T]:
        """Draw `n` items of an indexed input each epoch, with chances in proportion to `weights`.

        The draws depend only on `seed`, `salt` and the epoch, so a resume is a seek.

        >>> list(sn.source("ab").sample(3, weights=[0, 1]))
        ['b', 'b', 'b']
        """
        from spdl_nodes.nodes.order import Sample

        return Sample(self._as_operation(), n, weights, replacement, seed, salt)

    def split(self, fractions: Sequence[float], seed: int = 0) -> tuple[Node[T], ...]:
        """Divide the items at random into graphs that never share one.

        The parts of an indexed input have exact sizes; those of a filtered one, about those sizes.
        Only `seed` decides the parts, so it must come before anything that changes with the epoch.

        >>> [len(part) for part in sn.source(range(10)).split([0.8, 0.2])]
        [8, 2]
        """
        from spdl_nodes.nodes.order import Split

        return tuple(
            Split(self._as_operation(), low, high, seed) for low, high in Split.bounds(fractions)
        )

    def take(self, n: int) -> Node[T]:
        """End each epoch after `n` items.

        >>> list(sn.source(range(9)).take(2))
        [0, 1]
        """
        from spdl_nodes.nodes.length import Take

        return Take(self._as_operation(), n)

    def skip(self, n: int) -> Node[T]:
        """Leave out the first `n` items of each epoch.

        >>> list(sn.source(range(4)).skip(2))
        [2, 3]
        """
        from spdl_nodes.nodes.length import Skip
        from spdl_nodes.nodes.mistakes import check_choice

        check_choice("skip", graph := self._as_operation())
        return Skip(graph, n)

    def repeat(self, times: int | None = None) -> Node[T]:
        """Make an epoch of `times` passes, or of no end. Each pass has its own random draws.

        >>> list(sn.source("ab").repeat(2))
        ['a', 'b', 'a', 'b']
        """
        from spdl_nodes.nodes.length import Repeat

        return Repeat(self._as_operation(), times)

    def repeat_each(self, k: int) -> Node[T]:
        """Give each item `k` times in a row. Later random operations draw anew for each copy.

        >>> list(sn.source("ab").repeat_each(2))
        ['a', 'a', 'b', 'b']
        """
        from spdl_nodes.nodes.length import RepeatEach

        return RepeatEach(self._as_operation(), k)

    def epoch_length(self, n: int) -> Node[T]:
        """Cut the input, repeated for ever, into epochs of `n` items.

        >>> node = sn.source(range(5)).epoch_length(3)
        >>> list(node), list(node)
        ([0, 1, 2], [3, 4, 0])
        """
        from spdl_nodes.nodes.epoch_length import EpochLength

        return EpochLength(self._as_operation(), n)

    def enumerate(self) -> Node[tuple[int, T]]:
        """Give `(number, item)`. After `shard`, the ranks' numbers interleave and never clash.

        >>> list(sn.source("ab").enumerate())
        [(0, 'a'), (1, 'b')]
        """
        from spdl_nodes.nodes.length import Enumerate

        return Enumerate(self._as_operation())
