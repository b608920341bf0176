"""`workers="auto"` beside fixed counts, on waiting work. Warm-up is a quarter of `--seconds`."""

import time
from dataclasses import replace

from benchmarks import peers, waiting
from benchmarks.job import epochs_of

title = "Waits of 20 ms on threads, workers='auto'"
job = replace(waiting.waiting_job(title), workers=[1], ideal=None)


def wait(item):
    time.sleep(waiting.SECONDS)
    return item


def add(name, workers):
    @job.loader(name, imports=peers.OURS)
    def build(*_):
        import spdl_nodes as sn

        return epochs_of(job.items, sn.source(range(peers.ENDLESS)).map(wait, workers=workers))


add("spdl_nodes-auto", "auto")
for count in (128, 256, 512, 1024):
    add(f"fixed-{count}", count)
