"""Three graphs whose default arguments are wrong, each in its own way."""

import os
import threading
import time

import spdl_nodes as sn

PHOTOS = "SPDL_NODES_BENCH_PHOTOS"
_connections = threading.Semaphore(16)


def fetch(number):
    with _connections:  # A service that answers 16 requests at a time.
        time.sleep(0.01)
    return number


def parse(number):
    return sum(number * factor % 7 for factor in range(10_000))


def relabel(sample):
    return {**sample, "label": sample["label"] % 2}


def _buffered(node, prefetch):
    return node if prefetch is None else node.prefetch(*prefetch)


def waiting(workers=2, prefetch=None):
    """Too few threads for waiting work."""
    return _buffered(sn.source(range(10**6)).map(fetch, workers=workers).batch(8), prefetch)


def python(workers=8, backend="thread", prefetch=None):
    """Threads for work that holds the GIL."""
    node = sn.source(range(10**6)).map(parse, workers=workers, backend=backend)
    return _buffered(node.batch(8), prefetch)


def images(label_workers=8, workers=0, prefetch=None):
    """Workers on the cheap stage, none on the decoder, and no overlap with the trainer."""
    from spdl_nodes import vision as V

    samples = sn.image_folder(os.environ[PHOTOS]).shuffle().repeat(100)
    batches = samples.map(relabel, workers=label_workers).batch(16)
    operations = [V.RandomResizedCrop(224), V.RandomHorizontalFlip()]
    return _buffered(batches.fields(image=operations, workers=workers), prefetch)
