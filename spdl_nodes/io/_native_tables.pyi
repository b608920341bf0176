from typing import Any

def hash_values(data: Any, offsets: Any, seed: int, buckets: int, out: Any, /) -> None:
    """Write each value's XXH64, modulo `buckets`, to the int64 array `out`, without the GIL.

    `offsets` has one more 32-bit or 64-bit entry than `out`. If it is empty, values have 8 bytes.
    """

def take_values(
    values: Any, valid: Any, offset: int, order: Any, out: Any, out_valid: Any, /
) -> None:
    """Write the values of 1, 2, 4 or 8 bytes at the int64 places in `order`.

    Unless the bitmap `valid` is empty, do the same for its bits, which start at bit `offset`.
    """

def fill_values(values: Any, valid: Any, offset: int, fill: Any, /) -> None:
    """Overwrite with `fill` each value whose bit is not set. The bits start at bit `offset`."""

def copy_runs(values: Any, width: int, starts: Any, lengths: Any, out: Any, /) -> None:
    """Write `lengths[i]` values of `width` bytes from each `starts[i]`. Both are int64 arrays."""
