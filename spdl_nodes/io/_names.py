"""Many names in two arrays, as indexes hold them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class PackedNames:
    """Names in order, packed so that they cost no Python objects."""

    #: All the names, in UTF-8.
    names: NDArray[np.uint8]
    #: Name `i` is `names[name_offsets[i] : name_offsets[i + 1]]`.
    name_offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.name_offsets) - 1

    def name(self, index: int) -> str:
        """Return a name. Bytes that are not UTF-8 become surrogates, as in `os.fsdecode`."""
        start, end = self.name_offsets[index : index + 2].tolist()
        return self.names[start:end].tobytes().decode("utf-8", "surrogateescape")

    def all_names(self) -> list[str]:
        text, bounds = self.names.tobytes(), pairwise(self.name_offsets.tolist())
        return [text[start:end].decode("utf-8", "surrogateescape") for start, end in bounds]


def pack_names(names: Iterable[str], under: str) -> dict[str, NDArray[Any]]:
    """Return the arrays that an index stores."""
    encoded = [name.encode("utf-8", "surrogateescape") for name in names]
    bounds = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    return {under: np.frombuffer(b"".join(encoded), np.uint8), f"{under}_bounds": bounds}


def unpack_names(arrays: Mapping[str, NDArray[Any]], under: str) -> PackedNames:
    return PackedNames(arrays[under], arrays[f"{under}_bounds"])
