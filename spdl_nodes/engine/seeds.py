"""Randomness as a pure function of a key and a position.

Users' saved states depend on every value computed here: a change is a change of format.
"""

from hashlib import blake2b
from math import isqrt
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int64]
Hashes: TypeAlias = NDArray[np.uint64]

_SORTED_UP_TO = 256
_FEISTEL_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def make_key(*parts: int | str) -> int:
    """Hash `parts` to 64 bits."""
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest(), "little")


def _scramble(values: Hashes) -> Hashes:
    """SplitMix64's finaliser, in place."""
    values ^= values >> np.uint64(30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def hashes(key: int | Hashes, values: NDArray[Any]) -> Hashes:
    """Return 64 random bits for each of `values`. `key` is one key, or one for each."""
    spread = _scramble(values.astype(np.uint64) * _GOLDEN + _GOLDEN)
    return _scramble(spread ^ np.asarray(key, np.uint64))


def uniform(key: int | Hashes, values: NDArray[Any]) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each of `values`."""
    return (hashes(key, values) >> np.uint64(11)) * 2.0**-53


def first_position(position: Any) -> int:
    """Return an item's position, or for a batch that of its first member."""
    while not isinstance(position, int | np.integer):
        position = position[0]
    return int(position)


def position_array(positions: Any) -> Ints:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int64)
    if isinstance(positions, np.ndarray):
        return positions
    return np.array([first_position(position) for position in positions], np.int64)


class Slotted(NamedTuple):
    """A position inside a branch of `route`, with the input that the item descends from."""

    position: Any
    slot: int


def child_position(position: Any, index: int) -> Any:
    """Return the position of the `index`-th item made from the one at `position`."""
    if isinstance(position, Slotted):
        return Slotted(child_position(position.position, index), position.slot)
    mixed = (first_position(position) + 1) * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF
    return ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 + index) & 0x7FFFFFFFFFFFFFFF


def permute(key: int, length: int, passes: Ints, places: Ints) -> Ints:
    """Return where each of `places` goes in a permutation of `range(length)`.

    Each pass has its own permutation. None is stored, so any length costs the same.
    """
    if length <= _SORTED_UP_TO:  # A Feistel network mixes poorly on so few bits.
        distinct, rows = np.unique(passes, return_inverse=True)
        draws = hashes(hashes(key, distinct)[:, None], np.arange(length)[None, :])
        return np.argsort(draws, axis=1, kind="stable")[rows, places].astype(np.int64)
    keys = hashes(key, passes)
    result = _feistel(keys, length, places.astype(np.uint64))
    # The network's grid is a little larger than `length`: walk on until we are back inside.
    while len(outside := np.flatnonzero(result >= length)):
        result[outside] = _feistel(keys[outside], length, result[outside])
    return result.astype(np.int64)


def _feistel(keys: Hashes, length: int, values: Hashes) -> Hashes:
    side = np.uint64(isqrt(length - 1) + 1)
    left, right = np.divmod(values, side)
    for _ in range(_FEISTEL_ROUNDS):
        keys = keys + _GOLDEN
        shift = (_scramble(right * _GOLDEN ^ keys) >> np.uint64(32)) * side >> np.uint64(32)
        moved = left + shift
        left, right = right, np.minimum(moved, moved - side)  # Modulo, by unsigned wrap-around.
    return left * side + right
