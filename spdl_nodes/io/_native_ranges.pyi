from collections.abc import Sequence
from typing import Any

def read_ranges(
    requests: Sequence[tuple[str, Sequence[Sequence[int]]]], /
) -> list[tuple[tuple[int, int, int] | int | None, Any]]:
    """Read each `(path, [(offset, size), ...])`, giving up the GIL once for all of them.

    Each answer is the file's `(size, mtime_ns, ctime_ns)` after the reading and a list of bytes;
    or `(errno, None)`; or `(None, None)` if the file ends before one of its ranges does.
    """
