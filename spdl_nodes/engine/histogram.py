"""Durations counted in buckets that are 4% wide, in constant memory."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

_PER_DOUBLING = 16
_SHORTEST = 1e-9


def bucket(seconds: float) -> int:
    return round(math.log2(max(seconds, _SHORTEST)) * _PER_DOUBLING)


def counted(durations: Sequence[float]) -> dict[int, int]:
    if len(durations) < 32:
        return Counter(map(bucket, durations))
    buckets = np.rint(np.log2(np.maximum(durations, _SHORTEST)) * _PER_DOUBLING).astype(np.int64)
    numbers, counts = np.unique(buckets, return_counts=True)
    return dict(zip(numbers.tolist(), counts.tolist(), strict=True))


def quantile(counts: Counter[int], share: float) -> float | None:
    left = share * counts.total()
    for number in sorted(counts):
        left -= counts[number]
        if left <= 1e-9:
            return float(2 ** (number / _PER_DOUBLING))
    return None
