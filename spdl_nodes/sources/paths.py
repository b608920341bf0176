"""Lists of files. Worker processes import this module, so it does not import torch."""

import os
from array import array
from typing import Any

from spdl_nodes.io import File
from spdl_nodes.storage import Location


class PackedPaths:
    """Paths in one buffer: a list of strings costs several times more, and again in each fork."""

    def __init__(self, folder: Location) -> None:
        self._folder, self.root = folder, os.path.join(folder.name, "")
        self._names, self._ends = bytearray(), array("q", [0])

    def append(self, path: str) -> None:
        self._names += os.fsencode(path)
        self._ends.append(len(self._names))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        name = os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))
        return File(self.root + name) if self._folder.is_local else self._folder.below(name).file()


class LabelledPaths(PackedPaths):
    def __init__(self, folder: Location, field: str = "image") -> None:
        super().__init__(folder)
        self.field = field
        self.labels = array("i")

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {self.field: super().__getitem__(index), "label": self.labels[index]}
