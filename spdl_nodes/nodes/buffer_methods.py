"""The chaining methods that keep items, fetch them early or move them."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Literal, TypeVar

from spdl_nodes.nodes.root import Root

if TYPE_CHECKING:
    import torch

    from spdl_nodes.nodes.node import Node

T = TypeVar("T", covariant=True)


class BufferMethods(Root[T]):
    """Part of `Node`."""

    def cache(
        self,
        path: str | os.PathLike[str] | None = None,
        key: str | None = None,
        max_bytes: int | None = None,
    ) -> Node[T]:
        """Keep the items, in memory or in the folder `path`, and compute only those it lacks.

        It stops growing at `max_bytes`. It cannot see that a function or a file has changed:
        change `key` when one does. Its input must be the same in every epoch, so shuffle after it.

        >>> list(sn.source(range(3)).map(str).cache().take(2))
        ['0', '1']
        """
        from spdl_nodes.nodes.cache import Cache

        return Cache(self._as_operation(), path, key, max_bytes)

    def prefetch(
        self,
        depth: int = 2,
        backend: Literal["thread", "process"] = "thread",
        across_epochs: bool = True,
    ) -> Node[T]:
        """Run everything upstream on one thread or in one subprocess, `depth` items ahead.

        Over indexed sources it runs on into the next epoch. Pass `across_epochs=False` if you
        change the dataset or a function between epochs. The state counts only the items received.

        >>> list(sn.source(range(3)).prefetch(2))
        [0, 1, 2]
        """
        from spdl_nodes.nodes.buffer import Prefetch

        return Prefetch(self._as_operation(), depth, backend, across_epochs)

    def pin_memory(self) -> Node[T]:
        """Copy each item's tensors to page-locked memory. `to_device` does not need it."""
        from spdl_nodes.nodes.device import PinMemory

        return PinMemory(self._as_operation())

    def to_device(self, device: torch.device | str | int) -> Node[T]:
        """Move the tensors in each item, however nested; an object with a `to` method moves itself.

        To a CUDA GPU, a thread copies the next item through pinned memory on a side stream while
        the loop works on this one. The state counts only the items received.

        >>> next(sn.source(range(2)).batch(2).collate().to_device("cpu"))
        tensor([0, 1])
        """
        from spdl_nodes.nodes.device import ToDevice

        return ToDevice(self._as_operation(), device)
