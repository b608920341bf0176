"""`Node` and its chaining methods. Each method imports its operation when it is called."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, TypeVar, Unpack, overload

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.options import Options
from spdl_nodes.nodes.file_methods import FileMethods

if TYPE_CHECKING:
    import torch
    from numpy.random import Generator

    from spdl_nodes.nodes.grouping import Aggregator
    from spdl_nodes.nodes.operation import Operation

T = TypeVar("T", covariant=True)
U = TypeVar("U")
P = ParamSpec("P")


class Node(FileMethods[T]):
    """A graph of operations, and its root: `for item in node` is one epoch.

    Chaining returns a new graph and leaves this one as it is. Transforms take the `Options` that
    docs/nodes.md lists, keep the order, and raise on failure unless told otherwise.

    For a node of your own, subclass this, pass the inputs to `__init__`, and define `next`. With
    `reset` and `get_state` for its own state it resumes at once, and without them by replaying
    its epoch. The inputs' positions are saved for you.

    >>> class RunningSum(Node):
    ...     def reset(self, initial_state=None):
    ...         self.total = initial_state["total"] if initial_state else 0
    ...     def next(self):
    ...         self.total += next(self.input)
    ...         return self.total
    ...     def get_state(self):
    ...         return {"total": self.total}
    >>> list(sn.source([1, 2, 3]).apply(RunningSum))
    [1, 3, 6]
    """

    inputs: tuple[Node[Any], ...] = ()

    def __init__(self, *inputs: Node[Any]) -> None:
        self.inputs = inputs
        if inputs:
            #: The first input.
            self.input = inputs[0]

    def _as_operation(self) -> Operation[T]:
        from spdl_nodes.nodes.user_node import UserNode

        return UserNode(self)

    def apply(
        self, factory: Callable[Concatenate[Node[T], P], U], *args: P.args, **kwargs: P.kwargs
    ) -> U:
        """Return `factory(self, *args, **kwargs)`, to chain a node or a function of your own."""
        return factory(self._as_operation(), *args, **kwargs)

    # Order

    def shuffle(
        self,
        seed: int = 0,
        buffer: int | None = None,
        *,
        window: int | None = None,
        salt: str | None = None,
    ) -> Node[T]:
        """Give the items in another order each epoch.

        An indexed input is permuted as a whole, in constant memory. A stream needs `buffer`, and
        is shuffled in blocks of that many items; a resume reads one block again. A stream of
        many files also gets them in another order.

        `window` is for data larger than memory: only that many pages of a `.beton`, or indexed
        shards, are being read at a time. If the world size divides it, each rank has its own.

        >>> sorted(sn.source(range(5)).shuffle(seed=1))
        [0, 1, 2, 3, 4]
        """
        from spdl_nodes.nodes.order import shuffle

        return shuffle(self, seed, buffer, window, salt)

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

        >>> list(sn.source(range(5)).shard(rank=1, world_size=2))
        [1, 3, 0]
        >>> list(sn.source(range(3)).shard(1, 2, tail="mask").batch(2).collate())
        [(tensor([1, 0]), tensor([ True, False]))]
        """
        from spdl_nodes.nodes.shard import shard

        return shard(self, rank, world_size, group, tail)

    def sync_ranks(self, group: Any = None) -> Node[T]:
        """End each epoch on all ranks as soon as one has nothing left, and share their errors.

        It runs last, on the consumer's thread, wherever it stands. `group` is by default that of
        the graph's `shard`. In a single process it does nothing.

        >>> list(sn.source(range(4)).shard().filter(bool).sync_ranks())
        [1, 2, 3]
        """
        from spdl_nodes.nodes.sync import SyncRanks

        return SyncRanks(self, group)

    def select(self, indices: Iterable[int]) -> Node[T]:
        """Give the items of an indexed input at `indices`, in that order.

        >>> list(sn.source("abc").select([2, 0]))
        ['c', 'a']
        """
        from spdl_nodes.nodes.order import Select

        return Select(self, indices)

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

        >>> list(sn.source("ab").sample(3, weights=[0, 1]))
        ['b', 'b', 'b']
        """
        from spdl_nodes.nodes.order import Sample

        return Sample(self, n, weights, replacement, seed, salt)

    def split(self, fractions: Sequence[float], seed: int = 0) -> tuple[Node[T], ...]:
        """Divide the items at random into graphs that never share one.

        The parts of an indexed input have exact sizes; those of a filtered one, about those sizes.

        >>> [len(part) for part in sn.source(range(10)).split([0.8, 0.2])]
        [8, 2]
        """
        from spdl_nodes.nodes.order import Split

        return tuple(Split(self, low, high, seed) for low, high in Split.bounds(fractions))

    def take(self, n: int) -> Node[T]:
        """End each epoch after `n` items.

        >>> list(sn.source(range(9)).take(2))
        [0, 1]
        """
        from spdl_nodes.nodes.length import Take

        return Take(self, n)

    def skip(self, n: int) -> Node[T]:
        """Leave out the first `n` items of each epoch.

        >>> list(sn.source(range(4)).skip(2))
        [2, 3]
        """
        from spdl_nodes.nodes.length import Skip

        return Skip(self, n)

    def repeat(self, times: int | None = None) -> Node[T]:
        """Make an epoch of `times` passes, or of no end. Each pass has its own random draws.

        >>> list(sn.source("ab").repeat(2))
        ['a', 'b', 'a', 'b']
        """
        from spdl_nodes.nodes.length import Repeat

        return Repeat(self, times)

    def repeat_each(self, k: int) -> Node[T]:
        """Give each item `k` times in a row. Later random operations draw anew for each copy.

        >>> list(sn.source("ab").repeat_each(2))
        ['a', 'a', 'b', 'b']
        """
        from spdl_nodes.nodes.length import RepeatEach

        return RepeatEach(self, k)

    def epoch_length(self, n: int) -> Node[T]:
        """Cut the input, repeated for ever, into epochs of `n` items.

        >>> node = sn.source(range(5)).epoch_length(3)
        >>> list(node), list(node)
        ([0, 1, 2], [3, 4, 0])
        """
        from spdl_nodes.nodes.epoch_length import EpochLength

        return EpochLength(self, n)

    def enumerate(self) -> Node[tuple[int, T]]:
        """Give `(number, item)`. After `shard`, the ranks' numbers interleave and never clash.

        >>> list(sn.source("ab").enumerate())
        [(0, 'a'), (1, 'b')]
        """
        from spdl_nodes.nodes.length import Enumerate

        return Enumerate(self)

    # Transform

    @overload
    def map(self, fn: Callable[[Any], Awaitable[U]], **options: Unpack[Options]) -> Node[U]: ...
    @overload
    def map(self, fn: Callable[[Any], U], **options: Unpack[Options]) -> Node[U]: ...
    @overload
    def map(self, fn: Any, **options: Unpack[Options]) -> Node[Any]: ...
    def map(self, fn: Any, **options: Unpack[Options]) -> Node[Any]:
        """Give `fn(item)`, or `fn[item]` if `fn` is a dataset or a table. `fn` may be async.

        >>> list(sn.source([-1, 2]).map(abs, workers=2))
        [1, 2]
        """
        from spdl_nodes.nodes.transform import Map

        return Map(self, fn, options)

    def random_map(
        self,
        fn: Callable[[Any, Generator], Any],
        seed: int = 0,
        *,
        salt: str | None = None,
        **options: Unpack[Options],
    ) -> Node[Any]:
        """Give `fn(item, rng)`, where `rng` depends only on the seed, the epoch and the position.

        >>> list(sn.source([5]).random_map(lambda x, rng: x <= x + rng.random()))
        [True]
        """
        from spdl_nodes.nodes.transform import RandomMap

        return RandomMap(self, fn, seed, salt, options)

    def filter(self, fn: Callable[[Any], Any], **options: Unpack[Options]) -> Node[T]:
        """Keep the items for which `fn(item)` is true. The result is a stream of unknown length.

        >>> list(sn.source(range(4)).filter(lambda x: x % 2))
        [1, 3]
        """
        from spdl_nodes.nodes.transform import Filter

        return Filter(self, fn, options)

    def flat_map(
        self,
        fn: Callable[[Any], Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U]]],
        **options: Unpack[Options],
    ) -> Node[U]:
        """Give everything that `fn(item)` returns or yields. A resume calls it again on one item.

        Inline, a generator is read as needed; a worker reads it to its end.

        >>> list(sn.source(["a b", "c"]).flat_map(str.split))
        ['a', 'b', 'c']
        """
        from spdl_nodes.nodes.transform import FlatMap

        return FlatMap(self, fn, options)

    def fields(
        self,
        /,
        *,
        seed: int = 0,
        salt: str | None = None,
        batch_size: int | None = None,
        drop_last: bool = False,
        stack: bool | Mapping[str, bool] = True,
        **fields_and_options: Any,
    ) -> Node[dict[str, Any]]:
        """Turn lists of dict samples into dicts of batched tensors.

        Each keyword that is not an option names a field and gives its list: per-sample operations,
        which fuse into one native call, then any steps on the batch. None drops a field unread. A
        field that is not named is decoded if it is an image, and stacked.

        With `batch_size` it takes single samples, and keeps batches full under `on_error="skip"`.
        `stack=False`, or `stack={"image": False}`, gives lists of tensors, whose sizes may vary.

        >>> next(sn.source([{"x": 1, "y": 2}] * 2).batch(2).fields(y=None))
        {'x': tensor([1, 1])}
        """
        from spdl_nodes.nodes.fields import Fields

        batching = {"batch_size": batch_size, "drop_last": drop_last, "stack": stack}
        return Fields(self, seed, salt, {**fields_and_options, **batching})

    # Group

    def batch(
        self, size: int, drop_last: bool = False, by: Callable[[Any], Any] | None = None
    ) -> Node[list[T]]:
        """Give lists of `size` items; with `by`, of items for which `by(item)` is equal.

        >>> list(sn.source(range(3)).batch(2))
        [[0, 1], [2]]
        """
        from spdl_nodes.nodes.batch import Batch
        from spdl_nodes.nodes.grouping import BatchBy

        if by is None:
            return Batch(self, size, drop_last)
        return BatchBy(self, by, size, None, drop_last)

    def collate(
        self, fn: Callable[[Any], Any] | None = None, **options: Unpack[Options]
    ) -> Node[Any]:
        """Turn each list into tensors, by `fn` or else by torch's `default_collate`.

        >>> next(sn.source(range(2)).batch(2).collate())
        tensor([0, 1])
        """
        from spdl_nodes.nodes.transform import Collate

        return Collate(self, fn, options)

    def unbatch(self) -> Node[Any]:
        """Give the members of each list, the rows of each tensor, or of each dict of those.

        >>> list(sn.source([{"x": [1, 2]}]).unbatch())
        [{'x': 1}, {'x': 2}]
        """
        from spdl_nodes.nodes.transform import Unbatch

        return Unbatch(self)

    def aggregate(self, aggregator: Aggregator) -> Node[Any]:
        """Give what `aggregator.accumulate(item)` returns, then what `.flush()` does, unless None.

        Each epoch uses a fresh deep copy of `aggregator`. A resume replays the input from the last
        output after which its attributes equalled the original's.
        """
        from spdl_nodes.nodes.grouping import Aggregate

        return Aggregate(self, aggregator)

    def group_by(self, key: Any, *, size: int | None = None, buffer: int = 10_000) -> Node[list[T]]:
        """Give lists of the items with equal `key`, a function or the name of a field.

        A group goes out when it has `size` items, when it is the oldest and over `buffer` items
        are held, or at the epoch's end. So `buffer=1` groups only neighbours.

        >>> list(sn.source(range(5)).group_by(lambda x: x % 2))
        [[0, 2, 4], [1, 3]]
        """
        from spdl_nodes.nodes.grouping import GroupBy

        return GroupBy(self, key, size, buffer)

    def interleave(self, fn: Callable[[Any], Any], cycle: int = 2) -> Node[Any]:
        """Open `fn(item)`, a node or anything `source` takes, and read `cycle` of them in turn.

        >>> list(sn.source(["ab", "xyz"]).interleave(list))
        ['a', 'x', 'b', 'y', 'z']
        """
        from spdl_nodes.nodes.interleave import Interleave

        return Interleave(self, fn, cycle)

    # Branch

    def route(
        self, router: Callable[[T], Any], branches: Mapping[Any, Callable[[Node[T]], Node[U]]]
    ) -> Node[U]:
        """Send each item through `branches[router(item)]`, and rejoin them in the input's order.

        A branch holds only `map`, `random_map`, `filter`, `flat_map` and `route`.

        >>> by_parity = {0: lambda even: even.map(str), 1: lambda odd: odd}
        >>> list(sn.source(range(3)).route(lambda x: x % 2, by_parity))
        ['0', 1, '2']
        """
        from spdl_nodes.nodes.route import Route

        return Route(self, router, branches)

    def fork(self, n: int, buffer: int = 10_000) -> tuple[Node[T], ...]:
        """Return `n` nodes that, joined again in one graph, share one run of this one.

        They get the same objects. One that falls over `buffer` items behind raises `BufferError`.

        >>> first, second = sn.source([1, 2]).fork(2)
        >>> list(sn.zip(first, second.map(str)))
        [(1, '1'), (2, '2')]
        """
        from spdl_nodes.nodes.fork import Fork

        token = object()
        return tuple(Fork(self, token, buffer) for _ in range(whole_number("n", n, least=1)))

    # Buffer

    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        key: str | None = None,
        max_bytes: int | None = None,
    ) -> Node[T]:
        """Keep the items, in memory or in the folder `path`, and compute only those it lacks.

        It stops growing at `max_bytes`. It cannot see that a function or a file has changed:
        change `key` when one does.

        >>> list(sn.source(range(3)).map(str).cache().take(2))
        ['0', '1']
        """
        from spdl_nodes.nodes.cache import Cache

        return Cache(self, path, key, max_bytes)

    def prefetch(
        self,
        depth: int = 2,
        backend: Literal["thread", "process"] = "thread",
        across_epochs: bool = True,
    ) -> Node[T]:
        """Run everything upstream on one thread or in one subprocess, `depth` items ahead.

        Over indexed sources it runs on into the next epoch. Pass `across_epochs=False` if you
        change the dataset or a function between epochs.

        >>> list(sn.source(range(3)).prefetch(2))
        [0, 1, 2]
        """
        from spdl_nodes.nodes.buffer import Prefetch

        return Prefetch(self, depth, backend, across_epochs)

    def pin_memory(self) -> Node[T]:
        """Copy each item's tensors to page-locked memory, from which `to_device` need not wait."""
        from spdl_nodes.nodes.device import PinMemory

        return PinMemory(self)

    def to_device(self, device: torch.device | str | int) -> Node[T]:
        """Move the tensors in each item, however nested, on the current stream.

        >>> next(sn.source(range(2)).batch(2).collate().to_device("cpu"))
        tensor([0, 1])
        """
        from spdl_nodes.nodes.device import ToDevice

        return ToDevice(self, device)
