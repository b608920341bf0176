"""Functions and datasets for worker processes, which start quickly when they import no torch."""

import os
import time


def double(x):
    return 2 * x


def is_odd(x):
    return x % 2


def jitter(x):
    time.sleep(x * 7 % 5 / 2000)
    return x


def draw(x, rng):
    return x, int(rng.integers(10**9))


def copies(x):
    for index in range(x % 4):
        yield x * 10 + index


def fail_on_fives(x):
    if x % 5 == 0:
        raise ValueError(f"bad item {x}")
    return x


def pid(_):
    return os.getpid()


class Squares:
    def __init__(self, length, bad=()):
        self.length, self.bad, self.reads = length, bad, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.bad:
            raise OSError(f"cannot read {index}")
        return index * index


class Detailed(Exception):
    """Its arguments are not its `args`, which defeats plain pickling."""

    def __init__(self, code, *, where):
        super().__init__(f"code {code} at {where}")
        self.code, self.where = code, where


def raise_detailed(x):
    if x == 5:
        raise Detailed(42, where="here") from KeyError("inner")
    return x


class Totals:
    """An aggregator that closes a list once its sum has reached `limit`."""

    def __init__(self, limit):
        self.limit, self.held = limit, []

    def accumulate(self, item):
        self.held.append(item)
        return self.flush() if sum(self.held) >= self.limit else None

    def flush(self):
        held, self.held = self.held, []
        return held or None


class NeverOver(Totals):
    """It keeps the item that would pass `limit`, so it is never empty."""

    def accumulate(self, item):
        full = self.flush() if sum(self.held) + item > self.limit else None
        self.held.append(item)
        return full
