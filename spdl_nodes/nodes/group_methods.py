"""The chaining methods that put items together, and take them apart again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from spdl_nodes.engine.options import Options
from spdl_nodes.nodes.root import Root

if TYPE_CHECKING:
    import torch

    from spdl_nodes.nodes.aggregate import Aggregator
    from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)


class GroupMethods(Root[T]):
    """Part of `Node`."""

    def batch(
        self, size: int, drop_last: bool = False, by: Callable[[Any], Any] | None = None
    ) -> Node[list[T]]:
        """Give lists of `size` items; with `by`, of items for which `by(item)` is equal.

        With `by`, a list goes out as it fills, and a resume reads again from the oldest item held.

        >>> list(sn.source(range(3)).batch(2))
        [[0, 1], [2]]
        """
        from spdl_nodes.nodes.batch import Batch
        from spdl_nodes.nodes.grouping import BatchBy

        if by is None:
            return Batch(self._as_operation(), size, drop_last)
        return BatchBy(self._as_operation(), by, size, None, drop_last)

    def collate(
        self, fn: Callable[[Any], Any] | None = None, **options: Unpack[Options]
    ) -> Node[Any]:
        """Turn each list into tensors, by `fn` or else by torch's `default_collate`.

        >>> next(sn.source(range(2)).batch(2).collate())
        tensor([0, 1])
        """
        from spdl_nodes.nodes.transform import Collate

        return Collate(self._as_operation(), fn, options)

    def unbatch(self) -> Node[Any]:
        """Give the members of each list, the rows of each tensor, or of each dict of those.

        Straight after `collate()` or a torch loader, it gives the samples that they stacked. A
        resume reads one batch again.

        >>> list(sn.source([{"x": [1, 2]}]).unbatch())
        [{'x': 1}, {'x': 2}]
        """
        from spdl_nodes.nodes.unbatch import Unbatch

        return Unbatch(self._as_operation())

    def aggregate(self, aggregator: Aggregator) -> Node[Any]:
        """Give what `aggregator.accumulate(item)` returns, then what `.flush()` does, unless None.

        Each epoch uses a fresh deep copy of `aggregator`. A resume replays the input from the last
        output after which its attributes equalled the original's.

        >>> class Lines:
        ...     text = ""
        ...     def accumulate(self, word):
        ...         self.text += word
        ...         return self.flush() if word.endswith(".") else None
        ...     def flush(self):
        ...         return vars(self).pop("text", None)
        >>> list(sn.source(["a", "b.", "c"]).aggregate(Lines()))
        ['ab.', 'c']
        """
        from spdl_nodes.nodes.aggregate import Aggregate

        return Aggregate(self._as_operation(), aggregator)

    def group_by(self, key: Any, *, size: int | None = None, buffer: int = 10_000) -> Node[list[T]]:
        """Give lists of the items with equal `key`, a function or the name of a field.

        A group goes out when it has `size` items, when it is the oldest and over `buffer` items
        are held, or at the epoch's end. So `buffer=1` groups only neighbours. A resume reads again
        from the oldest item held.

        >>> list(sn.source(range(5)).group_by(lambda x: x % 2))
        [[0, 2, 4], [1, 3]]
        """
        from spdl_nodes.nodes.grouping import GroupBy

        return GroupBy(self._as_operation(), key, size, buffer)

    def bucket(
        self,
        length: Callable[[Any], float] | str | int,
        max_tokens: float | None = None,
        boundaries: Sequence[float] | None = None,
        *,
        batch_size: int | None = None,
        cost: Callable[[list[Any]], float] | None = None,
        max_cost: float | None = None,
        buffer: int | None = None,
        too_long: Literal["raise", "alone"] = "raise",
    ) -> Node[list[T]]:
        """Give lists of items of similar `length`, which is a function or the name of a field.

        A list grows while it is within every limit given: `max_tokens` for its size times its
        longest length, `batch_size`, and `max_cost` for `cost(lengths)`. An item that exceeds one
        by itself is an error, or with `too_long="alone"` a list of one.

        Each `buffer` items (1,000) are sorted by length and cut into lists. With `boundaries`, the
        longest length of each bucket, a list instead waits until it is full, or until `buffer`
        items (10,000) have passed. A resume reads at most that many again. It draws nothing at
        random, so shuffle before it.

        >>> list(sn.source(["a", "bbb", "c", "ddd"]).bucket(len, max_tokens=6))
        [['a', 'c'], ['bbb', 'ddd']]
        """
        from spdl_nodes.nodes.bucket import Bucket, Limits

        limits = Limits(max_tokens, batch_size, cost, max_cost, too_long)
        return Bucket(self._as_operation(), length, limits, boundaries, buffer)

    def pack(
        self,
        length: int,
        mode: Literal["split", "fit"] = "split",
        eos: int | None = None,
        *,
        pad: int = 0,
        drop_last: bool = False,
        key: str | int | None = None,
        fields: Mapping[str, float] | None = None,
        buffer: int = 1024,
        too_long: Literal["split", "raise"] = "split",
    ) -> Node[dict[str, torch.Tensor]]:
        """Put documents of token ids, each followed by `eos`, into rows of `length` tokens.

        A row is a dict of int64 tensors: "tokens", "positions", which count from 0 in each piece
        of a document, and "document_ids", which count the pieces from 1 and are 0 for padding.

        "split" keeps the order and cuts wherever a row ends. Only the epoch's last row is padded,
        or under `drop_last` left out. "fit" keeps documents whole and chooses among up to `buffer`
        rows' worth; one longer than a row is cut, or with `too_long="raise"` an error. A resume
        reads one document, or for "fit" one buffer, again.

        Of a dict it packs `key`, by default "tokens" or "input_ids", and beside it "labels",
        "loss_mask" and the `fields`, which are given with their padding: `{"weights": 0.0}`.

        >>> rows = sn.source([[5, 6], [7, 8, 9]]).pack(4, eos=1)
        >>> [(row["tokens"].tolist(), row["document_ids"].tolist()) for row in rows]
        [([5, 6, 1, 7], [1, 1, 1, 2]), ([8, 9, 1, 0], [1, 1, 1, 0])]
        """
        from spdl_nodes.nodes.pack import Pack
        from spdl_nodes.nodes.pack_rows import Layout

        layout = Layout(length, eos, pad, key, fields)
        return Pack(self._as_operation(), layout, mode, drop_last, buffer, too_long)
