"""Bin packing. Saved states depend on every choice made here: a change is a change of format."""

from collections import deque
from collections.abc import Sequence


def fit(sizes: Sequence[int], capacity: int) -> list[list[int]]:
    """Return the indices of `sizes`, which are from 1 to `capacity`, in few bins.

    A bin starts with the largest item left. It is closed by one item or by two that fill it
    exactly, and failing those takes the largest that fits. Where sizes are much alike, looking for
    pairs wastes a fraction of what best-fit-decreasing does.
    """
    stock, bins = _Stock(sizes, capacity), []
    while stock.present:
        members, room = [], capacity
        size = stock.largest(room)
        while size:
            members.append(stock.take(size))
            room -= size
            size = stock.largest(room)
            if 0 < size < room:
                size = stock.half_of_pair(room) or size
        bins.append(members)
    # In the order in which their largest items came, which is as random as the input's.
    return [sorted(members) for members in sorted(bins)]


class _Stock:
    """The items left, by size. Sets of sizes are the bits of integers, so a search is one step."""

    def __init__(self, sizes: Sequence[int], capacity: int) -> None:
        self._capacity = capacity
        self._by_size: dict[int, deque[int]] = {}
        for index, size in enumerate(sizes):
            self._by_size.setdefault(size, deque()).append(index)
        self.present = sum(1 << size for size in self._by_size)
        self._mirrored = sum(1 << capacity - size for size in self._by_size)

    def take(self, size: int) -> int:
        waiting = self._by_size[size]
        if len(waiting) == 1:
            self.present ^= 1 << size
            self._mirrored ^= 1 << self._capacity - size
        return waiting.popleft()

    def largest(self, most: int) -> int:
        return _highest_bit(self.present, most)

    def half_of_pair(self, total: int) -> int:
        """Return the smaller of the two most equal sizes that make `total`, or 0.

        Equal ones leave the smallest items for the gaps that nothing else can fill.
        """
        most = total // 2
        if total % 2 == 0 and len(self._by_size.get(most, ())) < 2:
            most -= 1
        return _highest_bit(self.present & self._mirrored >> self._capacity - total, most)


def _highest_bit(bits: int, most: int) -> int:
    return max((bits & (2 << most) - 1).bit_length() - 1, 0)
