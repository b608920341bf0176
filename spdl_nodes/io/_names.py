from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class NamedMembers:
    """An archive's member names in archive order, packed so that they cost no Python objects."""

    #: All the names, in UTF-8.
    names: NDArray[np.uint8]
    #: Name `i` is `names[name_offsets[i] : name_offsets[i + 1]]`.
    name_offsets: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.name_offsets) - 1

    def name(self, index: int) -> str:
        """Return a name. Bytes that are not UTF-8 become surrogates, as in `os.fsdecode`."""
        start, end = self.name_offsets[index : index + 2]
        return self.names[start:end].tobytes().decode("utf-8", "surrogateescape")
