"""Which input a weighted `merge` takes each item from.

Item `m` of input `j` is due at the time `(m + jitter) / weight[j]`, and items go in order of time.
So any stretch of the mix has the asked proportions, and any place in it can be computed.
"""

from collections.abc import Iterator
from itertools import count as count_up

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.seeds import Ints, hashes, uniform

Floats = NDArray[np.float64]

_TIMES_AT_ONCE = 256


def _times(key: int | None, weights: Floats, passes: Ints, inputs: Ints, counts: Ints) -> Floats:
    jitter = 0.0 if key is None else uniform(hashes(hashes(key, passes), inputs), counts)
    return (counts + jitter) / weights[inputs]


def due_times(key: int | None, weights: Floats, number: int, start: int) -> Iterator[float]:
    for first in count_up(start, _TIMES_AT_ONCE):
        counts = np.arange(first, first + _TIMES_AT_ONCE)
        yield from _times(key, weights, np.array([0]), np.array([number]), counts).tolist()


def scheduled(
    key: int | None, weights: Floats, quotas: Ints, strides: Ints, passes: Ints, places: Ints
) -> Ints:
    """Return the input and the index of each place, by sorting the items due around it."""
    inputs = len(weights)
    tile, margin = max(32, 4 * inputs), 2 * inputs  # A count is within `inputs` of its expectation.
    per_pass = int(quotas.sum()) // tile + 1
    tiles, tile_of = np.unique(passes * per_pass + places // tile, return_inverse=True)
    tile_passes, starts = tiles // per_pass, tiles % per_pass * tile

    bends = np.concatenate([[0], np.unique(quotas[quotas > 0] / weights[quotas > 0])])
    expected = np.minimum(bends[:, None] * weights, quotas).sum(axis=1)
    early = np.interp(starts - margin, expected, bends)[:, None]
    late = np.interp(starts + tile + margin, expected, bends)[:, None]
    low = np.minimum((early * weights).astype(np.int64), quotas)
    spans = (np.minimum((late * weights).astype(np.int64) + 2, quotas) - low).ravel()

    cell = np.repeat(np.arange(len(spans)), spans)
    firsts = np.cumsum(spans) - spans
    counts = low.ravel()[cell] + np.arange(len(cell)) - firsts[cell]
    owner, which = np.divmod(cell, inputs)
    order = np.lexsort((_times(key, weights, tile_passes[owner], which, counts), owner))
    chosen = order[firsts[::inputs][tile_of] + places - low.sum(axis=1)[tile_of]]
    return np.stack([which[chosen], passes * strides[which[chosen]] + counts[chosen]])


def rescheduled(
    key: int | None,
    weights: Floats,
    quotas: Ints,
    start: int,
    origin: Ints,
    passes: Ints,
    places: Ints,
) -> Ints:
    # Padding asks for places before `start`.
    located = scheduled(key, weights, quotas, quotas, passes, (places - start) % quotas.sum())
    located[1] += origin[located[0]]
    return located


def counts_before(key: int | None, weights: Floats, quotas: Ints, place: int) -> Ints:
    if place >= quotas.sum():
        return quotas
    first, inputs = np.array([0]), np.arange(len(weights))[:, None]
    which, count = scheduled(key, weights, quotas, quotas, first, np.array([place]))
    time = _times(key, weights, first, which, count)
    low = np.maximum((time * weights).astype(np.int64) - 2, 0)
    near = _times(key, weights, first, inputs, low[:, None] + np.arange(5))
    earlier = (near < time) | ((near == time) & (inputs < which))
    counts: Ints = np.minimum(low + earlier.sum(axis=1), quotas)
    return counts
