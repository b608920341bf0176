"""A `grammar` is the tuple `sources.text_scan.Grammar`."""

from collections.abc import Callable, Sequence
from typing import Any

def split_blocks(
    data: bytes, grammar: tuple[int, ...], sequel: int, block_bytes: int, longest: int, /
) -> tuple[bytes, int, int, int]:
    """Cut `data` into blocks of whole records, without the GIL. See `split` in records.h.

    Return `(start, end, count, line)` for each as int64, the offset and line from which to go on,
    and why it has stopped.
    """

def pick_texts(
    parts: Sequence[bytes],
    wanted: Sequence[Sequence[int]],
    grammar: tuple[int, ...],
    encoding: str,
    /,
) -> list[str]:
    """Decode, of each block in `parts`, the records with the ascending numbers in `wanted`."""

def join_records(
    data: bytes, grammar: tuple[int, ...], start: int, stop: int, /
) -> tuple[bytes, bool]:
    """Return some records of a block, each with an LF, and whether the quoting is regular."""

def csv_fields(text: str, grammar: tuple[int, ...], /) -> tuple[list[str], int]:
    """Return a record's fields, and 0; or 1 if the last is never closed, 2 if text follows it."""

def csv_rows(
    texts: Sequence[str],
    grammar: tuple[int, ...],
    widths: tuple[int, int, int],
    columns: tuple[tuple[int, str, Callable[[str], Any] | None, str], ...],
    /,
) -> list[dict[str, Any]]:
    """Return the rows up to the first bad one.

    `widths` says how many fields may hold text, and the least and most that a row may have. A
    column is its place, its name, what converts its text, and "i" or "f" if plain digits need not
    go through that. An empty field that would be converted is None.
    """

def int64_bytes(numbers: Sequence[int], /) -> bytearray:
    """Return `numbers` as the memory of an int64 array."""
