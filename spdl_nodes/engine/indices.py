"""Lazy sequences of indices, which the order operations hand up to an indexed source.

An index may pass the length of the node that it is given to: `divmod(index, length)` is a pass
and a place in that pass. That is how `repeat` reshuffles without a stream of its own.
"""

from collections.abc import Callable, Iterator

import numpy as np

from spdl_nodes.engine.chunk import MAX_CHUNK
from spdl_nodes.engine.seeds import Ints, position_array

#: The length given to a node that never ends. Anything above half of it counts as endless.
ENDLESS = 2**48

_CACHED_BLOCKS = 4


def is_endless(length: int) -> bool:
    return length > ENDLESS // 2


class Indices:
    """A range, or other indices put through `step`, computed a block at a time."""

    def __init__(self, base: "range | Indices", step: Callable[[Ints], Ints] | None = None) -> None:
        self._base, self._step = base, step
        self._blocks: int = -(-len(base) // MAX_CHUNK) if isinstance(base, range) else base._blocks
        self._recent: dict[int, Ints] = {}  # The source and the nodes after it all read a block.

    def _block(self, number: int) -> Ints:
        block = self._recent.get(number)
        if block is None:
            if isinstance(self._base, range):
                block = position_array(self._base[number * MAX_CHUNK : (number + 1) * MAX_CHUNK])
            else:
                block = self._base._block(number)
            if self._step is not None and block.size:
                block = self._step(block)
            self._recent = dict([*self._recent.items(), (number, block)][-_CACHED_BLOCKS:])
        return block

    def __iter__(self) -> Iterator[Ints]:
        for number in range(self._blocks):
            if (block := self._block(number)).size:
                yield block


class IndexReader:
    """Reads `Indices` in runs of any length."""

    def __init__(self, indices: Indices) -> None:
        self._blocks = iter(indices)
        self._held: Ints = np.empty(0, np.int64)

    def take(self, count: int) -> Ints:
        held = self._held
        while len(held) < count:
            held = np.concatenate([held, next(self._blocks)])
        self._held = held[count:]
        return held[:count]
