"""How well `shuffle(window=)` mixes class-sorted data: `python -m benchmarks.mixing`.

The layout is that of ImageNet in a `.beton`. Only the order is computed, so no file is needed.
"""

import numpy as np

from spdl_nodes.nodes.quasi_random import Pages
from spdl_nodes.nodes.source import IndexedSource

CLASSES, PER_CLASS, PER_PAGE, PAGE_MIB = 1000, 1281, 75, 8
BATCH, RANKS, STEPS = 256, 8, 100


class Layout(IndexedSource):
    _open_pages = None

    def _pages(self):
        return Pages.numbered(np.arange(len(self)) // PER_PAGE)


def distinct(rows):
    return np.mean([len(np.unique(row)) for row in rows])


def main():
    count = CLASSES * PER_CLASS
    labels = np.arange(count) // PER_CLASS
    premixed = np.random.default_rng(0).permutation(labels)
    print(
        f"| Order | Open pages, GiB | Classes in a batch of {BATCH} | In {STEPS} batches "
        f"| In a batch, if written shuffled | Pages that one of {RANKS} ranks reads |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for window in (8, 64, 256, 1024, 4096, None):
        order = np.array(list(Layout(range(count)).shuffle(window=window)))
        batches = order[: count // (BATCH * STEPS) * BATCH * STEPS].reshape(-1, BATCH)
        pages = -(-count // PER_PAGE)
        figures = [
            f"`window={window}`" if window else "Full shuffle",
            f"{(window or pages) * PAGE_MIB / 1024:.2f}",
            f"{distinct(labels[batches]):.0f}",
            f"{distinct(labels[batches].reshape(-1, BATCH * STEPS)):.0f}",
            f"{distinct(premixed[batches]):.0f}",
            f"{distinct(order[rank::RANKS] // PER_PAGE for rank in range(RANKS)) / pages:.0%}",
        ]
        print(f"| {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
