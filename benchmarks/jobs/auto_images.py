"""`workers="auto"` beside fixed counts, on the image job. The ratio is to the best of those."""

import os
from dataclasses import replace

from benchmarks.jobs import images

job = replace(images.job, title=f"{images.job.title}, workers='auto'", workers=[1], loaders={})


def add(name, workers):
    register = job.loader(name, imports=("torch", "spdl_nodes.vision"))
    register(lambda root, _: images.ours(root, workers))


add("spdl_nodes-auto", "auto")
cores = os.cpu_count() or 1
for count in sorted({max(cores // 2, 1), cores, cores + cores // 2, 2 * cores}):
    add(f"fixed-{count}", count)
