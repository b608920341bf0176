"""A list that forked workers can read without each getting a copy."""

import operator
import pickle
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, overload

from spdl_nodes.dataloader import wire

T = TypeVar("T", covariant=True)

_TEXT, _PICKLE = b"t", b"p"


class CompactList(Sequence[T]):
    """A read-only list of paths, annotations or anything that pickles, kept in one buffer.

    Reading a Python object writes to its reference count, so over an epoch each forked worker
    copies an ordinary list whole. Here, each read makes a new object instead.

    >>> samples = CompactList([("cat/1.jpg", 0), ("dog/1.jpg", 1)])
    >>> len(samples), samples[-1]
    (2, ('dog/1.jpg', 1))
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._data, self._ends = bytearray(), array("q", [0])
        item: Any
        for item in items:
            if type(item) is str:
                self._data += _TEXT + item.encode(errors="surrogatepass")
            else:
                self._data += _PICKLE + _pickled(item, len(self))
            self._ends.append(len(self._data))

    def __len__(self) -> int:
        return len(self._ends) - 1

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "CompactList[T]": ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return CompactList(map(self.__getitem__, range(len(self))[index]))
        place, length = operator.index(index), len(self._ends) - 1
        if not -length <= place < length:
            raise IndexError(f"index {place} is out of range for a CompactList of {length} items")
        place %= length
        start, end = self._ends[place], self._ends[place + 1]
        body = self._data[start + 1 : end]
        if self._data[start] == _TEXT[0]:
            return body.decode(errors="surrogatepass")
        return pickle.loads(body)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, CompactList | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return f"<CompactList of {len(self):,} items in {len(self._data):,} bytes>"


def _pickled(item: Any, place: int) -> bytes:
    try:
        return wire.dumps(item)
    except Exception as error:
        error.add_note(f"Item {place} cannot be kept in a CompactList, which pickles its items.")
        raise
