"""Lists of files. Worker processes import this module, so it does not import torch."""

import os
from array import array
from typing import Any

from spdl_nodes.io import File


class Paths:
    """Paths in one buffer: a list of strings costs several times more, and again in each fork."""

    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, "")
        self._names, self._ends = bytearray(), array("q", [0])

    def append(self, path: str) -> None:
        self._names += os.fsencode(path)
        self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        name = self._names[self._ends[index] : self._ends[index + 1]]
        return File(self.root + os.fsdecode(bytes(name)))


class LabelledPaths(Paths):
    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.labels = array("i")

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"image": super().__getitem__(index), "label": self.labels[index]}
