"""Seeded random graphs against a model made of plain lists."""

import itertools
import random

import pytest
from graphs import check, indexed, stream

import spdl_nodes as sn


def workers(rng):
    return rng.choice([0, 0, 1, 3])


def drawn_order(node, rng):
    """A shuffle's order is its own, so the model asks it, and checks that it is a permutation."""
    seed, buffer = rng.randrange(9), rng.randint(1, 7)
    salt = f"salt {rng.random()}"

    def model(items, epoch):
        positions = (indexed if node._indexed else stream)(range(len(items)))
        shuffled = positions.shuffle(seed, buffer, salt=salt)
        shuffled.set_epoch(epoch)
        order = list(shuffled)
        assert sorted(order) == list(range(len(items)))
        return [items[place] for place in order]

    return node.shuffle(seed, buffer, salt=salt), model


def lists(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def steps(node, rng):
    n, size = rng.randint(0, 14), rng.randint(1, 4)

    def keep(x):
        return x % size == 0

    def expand(x):
        return [x + 100 * copy for copy in range(x % 3)]

    def fragile(x):
        return x + 1 // (x % 7 != 3)

    branches = {
        True: lambda branch: branch.flat_map(expand, workers=workers(rng)),
        False: lambda branch: branch.map(abs, workers=workers(rng)),
    }

    def tolerant(node):
        return node.map(fragile, workers=workers(rng), on_error="skip")

    def survivors(xs):
        return [x + 1 for x in [*xs, 0] if x % 7 != 3]

    first, second = node.fork(2)
    padded = sn.concat(node, indexed([0]))  # A stage may not fail on all of its items.
    return [
        (node.map(lambda x: x + n, workers=workers(rng)), lambda xs: [x + n for x in xs]),
        (node.filter(keep, workers=workers(rng)), lambda xs: list(filter(keep, xs))),
        (
            node.flat_map(expand, workers=workers(rng)),
            lambda xs: [y for x in xs for y in expand(x)],
        ),
        (node.take(n + 4), lambda xs: xs[: n + 4]),
        (node.skip(size), lambda xs: xs[size:]),
        (node.repeat_each(2), lambda xs: [x for x in xs for _ in range(2)]),
        (node.batch(size).map(sum), lambda xs: list(map(sum, lists(xs, size)))),
        (node.batch(size).unbatch(), lambda xs: xs),
        (node.enumerate().map(sum), lambda xs: list(map(sum, enumerate(xs)))),
        (node.prefetch(size), lambda xs: xs),
        (
            node.group_by(keep, buffer=1).map(len),
            lambda xs: [len(list(g)) for _, g in itertools.groupby(xs, keep)],
        ),
        (node.interleave(expand, cycle=1), lambda xs: [y for x in xs for y in expand(x)]),
        (
            node.route(keep, branches),
            lambda xs: [y for x in xs for y in (expand(x) if keep(x) else [abs(x)])],
        ),
        (sn.zip(first, second.skip(1)).map(sum), lambda xs: list(map(sum, itertools.pairwise(xs)))),
        (tolerant(padded), survivors),
        (padded.route(callable, {False: tolerant}), survivors),
    ]


def round_robin(*parts):
    return [x for turn in itertools.zip_longest(*parts) for x in turn if x is not None]


JOINS = [
    (sn.concat, lambda a, b: a + b),
    (sn.merge, round_robin),
    (lambda a, b: sn.zip(a, b).map(sum), lambda a, b: list(map(sum, zip(a, b, strict=False)))),
]


def grow(rng, depth):
    """Return a graph and its items in epochs 0 and 1."""
    if not depth:
        items = [rng.randrange(50) for _ in range(rng.randint(0, 14))]
        node = rng.choice([indexed, indexed, stream])(items)
        if rng.random() < 0.3:
            return node.repeat(2), [items * 2] * 2
        return node, [items] * 2
    node, epochs = grow(rng, depth - 1)
    kind = rng.random()
    if kind < 0.15:
        other, other_epochs = grow(rng, rng.randrange(min(depth, 3)))
        join, model = rng.choice(JOINS)
        return join(node, other), list(map(model, epochs, other_epochs))
    if kind < 0.35:
        node, model = drawn_order(node, rng)
        return node, [model(items, epoch) for epoch, items in enumerate(epochs)]
    node, model = rng.choice(steps(node, rng))
    return node, list(map(model, epochs))


@pytest.mark.parametrize("seed", range(120))
def test_a_random_graph_equals_its_model(seed):
    rng = random.Random(seed)
    node, epochs = grow(rng, rng.randint(1, 6))
    if rng.random() < 0.3:
        node, epochs = node.shard(1, 2, tail="exact"), [items[1::2] for items in epochs]
    assert check(node) == epochs, node
