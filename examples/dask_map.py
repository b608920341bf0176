"""Run a graph's CPU work on a Dask cluster, while the order and the state stay with the trainer.

    python examples/dask_map.py [SCHEDULER_ADDRESS]

Without an address it starts a small cluster on this machine. Workers need spdl_nodes installed.
"""

import sys
from contextlib import ExitStack

import numpy as np
from distributed import Client, LocalCluster

import spdl_nodes as sn


def spectrum(pitch, rng):
    """Stands for costly work. Send workers a small key, and let them read the data."""
    wave = np.sin(2 * np.pi * pitch * np.linspace(0, 1, 1 << 16)) + rng.normal(size=1 << 16)
    return np.abs(np.fft.rfft(wave))[:1000].astype(np.float32), pitch


def run(client):
    train = (
        sn.source(range(100, 356))
        .shuffle(seed=0)
        .random_map(spectrum, backend=client.get_executor())
        .batch(32)
        .collate()
        .prefetch(2)
    )
    with train:
        found = sum((spectra.argmax(1) == pitches).sum().item() for spectra, pitches in train)
    print(f"found the pitch of {found} of 256 waves")


def main():
    with ExitStack() as stack:
        cluster = sys.argv[1] if sys.argv[1:] else None
        if cluster is None:
            local = LocalCluster(n_workers=2, host="127.0.0.1", dashboard_address=None)
            cluster = stack.enter_context(local)
        run(stack.enter_context(Client(cluster)))


if __name__ == "__main__":
    main()
