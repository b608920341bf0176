from typing import Any

def hash_values(data: Any, offsets: Any, seed: int, buckets: int, out: Any, /) -> None:
    """Write each value's XXH64, modulo `buckets`, to the int64 array `out`, without the GIL.

    `offsets` has one more 32-bit or 64-bit entry than `out`. If it is empty, values have 8 bytes.
    """
