"""Faults made on purpose, to show that the soak's checks can fail."""

import mmap
import os
import subprocess
import threading
from pathlib import Path
from typing import Any

KINDS = ["lose", "repeat", "corrupt", "overwrite", "leak", "hang", "raise", "crash"]


def shared_memory_path(folder: Path) -> Path:
    return Path("/dev/shm", folder.name)


class Saboteur:
    def __init__(self, kinds: list[str], folder: Path) -> None:
        self.kinds, self.folder = list(kinds), folder
        self.leaked: list[object] = []

    def spoil(self, lines: list[str], step: int) -> list[str]:
        """Return a batch's samples as a faulty loader would have given them."""
        if "lose" in self.kinds and step == 1:
            return lines[1:]
        if "repeat" in self.kinds and step == 2:
            return [*lines, lines[0]]
        if "corrupt" in self.kinds and step == 3:
            return [*lines[:-1], lines[-1] + "0"]
        if "hang" in self.kinds and step == 4:
            threading.Event().wait()
        if "raise" in self.kinds and step == 4:
            self.kinds.remove("raise")
            raise RuntimeError("sabotage")
        if "crash" in self.kinds and step == 4:
            os._exit(7)
        return lines

    def touch(self, batch: Any) -> None:
        if "overwrite" in self.kinds and isinstance(batch, dict):
            next(iter(batch.values())).add_(1)

    def after_round(self) -> None:
        """Leak some of everything. The process and the file also outlast the trainer."""
        if "leak" not in self.kinds:
            return
        self.leaked += [b"x" * (48 << 20), *(subprocess.Popen(["sleep", "600"]) for _ in range(4))]
        with shared_memory_path(self.folder).open("a+b", buffering=0) as file:
            file.write(b"x")
            for _ in range(60):
                self.leaked.append(mmap.mmap(file.fileno(), 1))  # It holds a descriptor too.
                threading.Thread(target=threading.Event().wait, daemon=True).start()
