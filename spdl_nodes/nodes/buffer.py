"""`prefetch`: run everything upstream ahead of the consumer."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Self, TypeVar

from spdl_nodes.engine.chunk import Chunk, Cursor
from spdl_nodes.engine.epoch import Epoch
from spdl_nodes.engine.errors import one_of, whole_number
from spdl_nodes.engine.indices import Indices
from spdl_nodes.engine.pool import Pool, Worker
from spdl_nodes.engine.prefetch import Feed, Prefetcher
from spdl_nodes.engine.run import Run
from spdl_nodes.engine.stats import BufferStats
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation

T = TypeVar("T", covariant=True)

_TRANSFERS = ("pin_memory", "to_device")


class Prefetch(Operation[T]):
    _kind = "prefetch"
    _transparent = _divisible = _keeps_positions = True

    def __init__(self, node: Node[T], depth: int, backend: str, across_epochs: bool) -> None:
        super().__init__(node)
        one_of("backend", backend, ("thread", "process"))
        self._depth = whole_number("depth", depth, least=1)
        self._backend, self._across_epochs = backend, across_epochs
        transfers = [node for node in self.input._walk() if _is_transfer(node)]
        if backend == "process" and transfers:
            raise ValueError(
                f"the effect of {transfers[0]._label()} would be lost on the way from the "
                "subprocess; put it after prefetch(backend='process')"
            )

    def _label(self) -> str:
        backend = "" if self._backend == "thread" else f", backend={self._backend!r}"
        return f"prefetch({self._depth}{backend})"

    def _runs_ahead(self) -> bool:
        return self._across_epochs and super()._runs_ahead()

    def _plan_input(self, node: Operation[Any], run: Run) -> Operation[Any]:
        if self._backend == "thread":
            return node._plan(run)
        from spdl_nodes.nodes.remote import Remote

        return Remote(node, run)

    def _plan(self, run: Run) -> Self:
        first_id, plan = run.next_id, super()._plan(run)
        plan._prefetcher.stats._first_id = first_id
        return plan

    def _bind(self, run: Run) -> None:
        # The thread runs the inline stages upstream, so a warning about it has to name them.
        name = f"prefetch of {'.'.join(node._label() for node in self.input._walk())}"
        worker = getattr(self.input, "worker", None) or Worker()
        stats = run.buffers[self._id] = BufferStats(self._label(), self._depth, self._id)
        pool = run.own(Pool(name, 1, lambda: worker))
        self._prefetcher = Prefetcher(run, pool, self._depth, stats)
        self._latest: Feed | None = None

    def _stream(self, epoch: Epoch, cursor: Cursor, indices: Indices | None) -> Iterator[Chunk]:
        whole = indices is None and not epoch.passes
        feed = self._latest and self._latest.hand_over(epoch if whole and not cursor else None)
        if feed is None:
            open_next = partial(_open, self.input, {}, None)
            feed = Feed(
                self._prefetcher,
                epoch,
                partial(_open, self.input, cursor, indices),
                open_next if whole and self._runs_ahead() else None,
            )
        self._latest = feed
        return feed.deliver(epoch)


def _is_transfer(node: Operation[Any]) -> bool:
    return node._kind in _TRANSFERS or getattr(node, "_transfers", False)


def _open(
    node: Operation[Any], cursor: Cursor, indices: Indices | None, epoch: Epoch
) -> Iterator[Chunk]:
    return node._open(epoch, cursor, indices)
