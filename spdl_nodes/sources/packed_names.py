"""Many names in two arrays, as indexes hold them."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from spdl_nodes.sources.file_format import Arrays


def pack_names(names: Iterable[str], under: str) -> Arrays:
    encoded = [name.encode("utf-8", "surrogateescape") for name in names]
    bounds = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return {under: np.frombuffer(b"".join(encoded), np.uint8), f"{under}_bounds": bounds}


class PackedNames:
    """Name `i` is `text[bounds[i] : bounds[i + 1]]`, in UTF-8 as far as it is valid."""

    def __init__(self, arrays: Arrays, under: str) -> None:
        self._text, self._bounds = arrays[under].data, arrays[f"{under}_bounds"]

    def __getitem__(self, number: int) -> str:
        start, end = self._bounds[number : number + 2].tolist()
        return str(self._text[start:end], "utf-8", "surrogateescape")

    def __iter__(self) -> Iterator[str]:
        for start, end in pairwise(self._bounds.tolist()):
            yield str(self._text[start:end], "utf-8", "surrogateescape")
