"""The chaining methods that work on each item, or send items down branches."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.engine.options import Options
from spdl_nodes.nodes.root import Root

if TYPE_CHECKING:
    from numpy.random import Generator

    from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)
U = TypeVar("U")


class TransformMethods(Root[T]):
    """Part of `Node`."""

    @overload
    def map(self, fn: Callable[[Any], Awaitable[U]], **options: Unpack[Options]) -> Node[U]: ...
    @overload
    def map(self, fn: Callable[[Any], U], **options: Unpack[Options]) -> Node[U]: ...
    @overload
    def map(self, fn: Any, **options: Unpack[Options]) -> Node[Any]: ...
    def map(self, fn: Any, **options: Unpack[Options]) -> Node[Any]:
        """Give `fn(item)`, or `fn[item]` if `fn` is a dataset or a table. `fn` may be async.

        It takes the options that `Node` lists. An indexed input stays indexed, unless items are
        skipped.

        >>> list(sn.source([-1, 2]).map(abs, workers=2))
        [1, 2]
        """
        from spdl_nodes.nodes.transform import Map

        return Map(self._as_operation(), fn, options)

    def random_map(
        self,
        fn: Callable[[Any, Generator], Any],
        seed: int = 0,
        *,
        salt: str | None = None,
        **options: Unpack[Options],
    ) -> Node[Any]:
        """Give `fn(item, rng)`, where `rng` depends only on the seed, the epoch and the position.

        `rng` is a NumPy `Generator`. So the draws are the same on any workers and after a resume.
        Like operations in parallel inputs draw alike, unless their `seed` or `salt` differs.

        >>> list(sn.source([5]).random_map(lambda x, rng: x <= x + rng.random()))
        [True]
        """
        from spdl_nodes.nodes.transform import RandomMap

        return RandomMap(self._as_operation(), fn, seed, salt, options)

    def filter(self, fn: Callable[[Any], Any], **options: Unpack[Options]) -> Node[T]:
        """Keep the items for which `fn(item)` is true. The result is a stream of unknown length.

        >>> list(sn.source(range(4)).filter(lambda x: x % 2))
        [1, 3]
        """
        from spdl_nodes.nodes.transform import Filter

        return Filter(self._as_operation(), fn, options)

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

        return FlatMap(self._as_operation(), fn, options)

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
        from spdl_nodes.nodes.fields.node import Fields

        batching = {"batch_size": batch_size, "drop_last": drop_last, "stack": stack}
        return Fields(self._as_operation(), seed, salt, {**fields_and_options, **batching})

    def tokenize(
        self, tokenizer: Any, *, into: str = "tokens", **options: Unpack[Options]
    ) -> Node[Any]:
        """Turn each text into an int64 array of token ids, many at a time and without the GIL.

        `tokenizer` is an `sn.text.Tokenizer`, or anything that makes one. In a dict, the field
        `key`, by default "text", is replaced with the field `into`. It is a `map` and takes its
        options, but unless the tokenizer needs the GIL, `workers` is by default one for each CPU.

        >>> list(sn.source(["hi", {"text": "a", "id": 7}]).tokenize("bytes"))
        [array([104, 105]), {'id': 7, 'tokens': array([97])}]
        """
        from spdl_nodes.text._tokenize import Tokenize

        return Tokenize(self._as_operation(), tokenizer, into, options)

    def interleave(self, fn: Callable[[Any], Any], cycle: int = 2) -> Node[Any]:
        """Open `fn(item)`, a node or anything `source` takes, and read `cycle` of them in turn.

        It saves each open stream's own position, and a resume opens those again.

        >>> list(sn.source(["ab", "xyz"]).interleave(list))
        ['a', 'x', 'b', 'y', 'z']
        """
        from spdl_nodes.nodes.interleave import Interleave

        return Interleave(self._as_operation(), fn, cycle)

    def route(
        self, router: Callable[[T], Any], branches: Mapping[Any, Callable[[Node[T]], Node[U]]]
    ) -> Node[U]:
        """Send each item through `branches[router(item)]`, and rejoin them in the input's order.

        A branch holds only `map`, `random_map`, `filter`, `flat_map` and `route`, each with its
        own workers. A resume sends one item through again.

        >>> by_parity = {0: lambda even: even.map(str), 1: lambda odd: odd}
        >>> list(sn.source(range(3)).route(lambda x: x % 2, by_parity))
        ['0', 1, '2']
        """
        from spdl_nodes.nodes.route import Route

        return Route(self._as_operation(), router, branches)

    def fork(self, n: int, buffer: int = 10_000) -> tuple[Node[T], ...]:
        """Return `n` nodes that, joined again in one graph, share one run of this one.

        They get the same objects. One that falls over `buffer` items behind raises `BufferError`.
        A resume reads from where the one furthest behind was.

        >>> first, second = sn.source([1, 2]).fork(2)
        >>> list(sn.zip(first, second.map(str)))
        [(1, '1'), (2, '2')]
        """
        from spdl_nodes.nodes.fork import Fork

        token = object()
        return tuple(
            Fork(self._as_operation(), token, buffer) for _ in range(whole_number("n", n, least=1))
        )
