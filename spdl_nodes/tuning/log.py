"""The run on disk: a header, then one line of JSON for each trial and each round of the agent.

The search depends on nothing but these results. So to resume, it is simply run again, and is
answered from the log for as long as that lasts.
"""

import fcntl
import itertools
import json
import os
from collections import defaultdict, deque
from pathlib import Path
from typing import Any, Self

from spdl_nodes.tuning.records import VERSION, TuningError


class Log:
    def __init__(self, folder: Path) -> None:
        if not folder.exists():
            folder.mkdir(parents=True)
            (folder / ".gitignore").write_text("*\n")
        self.path = folder / "log.jsonl"
        if not self.path.exists() and any(p.name != ".gitignore" for p in folder.iterdir()):
            raise TuningError(f"{folder} holds other files; give --log a new or an empty folder")
        self._file = self.path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            lines = self._read()
        except BlockingIOError:
            self._file.close()
            raise TuningError(f"another run is using {folder}; wait, or give --log") from None
        except TuningError:
            self._file.close()
            raise
        #: The options that the entries were measured under.
        self.options = lines[0]["options"] if lines else None
        self.entries: list[dict[str, Any]] = lines[1:]
        self._unused: dict[str, deque[Any]] = defaultdict(deque)
        for entry in self.entries:
            self._unused[_key(entry["asked"])].append(entry["found"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def restart(self, options: dict[str, Any]) -> Path | None:
        """Begin anew, and return where the earlier entries are kept, if there were any."""
        kept = None
        if self.entries:
            names = (self.path.with_name(f"log.{number}.jsonl") for number in itertools.count(1))
            kept = next(name for name in names if not name.exists())
            kept.write_bytes(self.path.read_bytes())
        self._file.truncate(0)
        self._write({"version": VERSION, "options": options})
        self.options, self.entries = options, []
        self._unused.clear()
        return kept

    def recall(self, asked: dict[str, Any]) -> Any:
        """Return the next answer to `asked` that an earlier run found, or None."""
        answers = self._unused[_key(asked)]
        return answers.popleft() if answers else None

    def add(self, asked: dict[str, Any], found: Any) -> None:
        self.entries.append({"asked": asked, "found": found})
        self._write(self.entries[-1])

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        self._file.flush()
        os.fsync(self._file.fileno())

    def _read(self) -> list[dict[str, Any]]:
        self._file.seek(0)
        data = self._file.read()
        whole = data[: data.rfind(b"\n") + 1]  # A kill can cut the last line short.
        lines: list[dict[str, Any]] = []
        for number, text in enumerate(whole.splitlines(), 1):
            try:
                line = json.loads(text)
                if number == 1 and line["version"] != VERSION:
                    raise TuningError(
                        f"{self.path} has version {line['version']}, and this spdl_nodes reads "
                        f"{VERSION}; upgrade, or give --log another folder"
                    )
                lines.append({k: line[k] for k in (["asked", "found"] if lines else ["options"])})
            except (ValueError, KeyError, TypeError):
                raise TuningError(
                    f"line {number} of {self.path} is damaged; delete its folder to begin again"
                ) from None
        self._file.truncate(len(whole))
        return lines


def _key(asked: dict[str, Any]) -> str:
    return json.dumps(asked, sort_keys=True)
