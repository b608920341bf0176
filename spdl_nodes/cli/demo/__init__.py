"""`spdl-nodes demo`: one graph that is looked at, trained on, resumed and timed."""

import json
import tempfile
from itertools import chain, islice, starmap, zip_longest
from pathlib import Path

import torch

from spdl_nodes.cli.demo.graph import WORKERS, build_graph
from spdl_nodes.cli.demo.patterns import write_patterns
from spdl_nodes.cli.demo.samples import Sample, choose_samples
from spdl_nodes.cli.demo.saving import save
from spdl_nodes.cli.demo.speed import compare_speed
from spdl_nodes.cli.demo.training import train
from spdl_nodes.cli.errors import CommandError

PICTURE_NAME = "spdl_nodes_demo.png"
PICTURE_COLUMNS = 8


def save_picture(samples: list[Sample]) -> None:
    with build_graph(samples) as graph:
        images = next(iter(graph))["image"]
    rows = [torch.cat(list(row), dim=2) for row in images.split(PICTURE_COLUMNS)]
    print(f"A batch is {images.dtype} {tuple(images.shape)}: random crops and flips.")
    path = Path(PICTURE_NAME).absolute()
    try:
        save(torch.cat(rows, dim=1), path)
    except OSError as error:
        print(f"Could not save it as {path}: {error.strerror}. Run from a writable folder.")
    else:
        print(f"Saved it as {path}")


def same_batch(a: dict[str, torch.Tensor] | None, b: dict[str, torch.Tensor] | None) -> bool:
    return a is not None and b is not None and all(torch.equal(a[field], b[field]) for field in a)


def check_resume(samples: list[Sample]) -> None:
    with build_graph(samples) as graph:
        length, batches = len(graph), iter(graph)
        stop = len(list(islice(batches, length // 2)))
        saved = json.dumps(graph.state_dict())
    print(f"Stopped after batch {stop} of {length}. The state is {len(saved)} bytes of JSON.")

    with build_graph(samples) as uninterrupted, build_graph(samples) as resumed:
        resumed.load_state_dict(json.loads(saved))
        # Into the next epoch too, which has another order and other crops.
        expected = islice(chain(uninterrupted, uninterrupted), stop, None)
        matches = list(starmap(same_batch, zip_longest(expected, chain(resumed, resumed))))
    if not all(matches):
        raise CommandError(
            f"batch {matches.index(False) + 1} after the resume differs from the uninterrupted "
            "run's. Unless the files changed meanwhile, this is a bug in spdl_nodes."
        )
    print(f"A new graph resumed from it: all {len(matches)} batches equal the uninterrupted run's.")


def run_demo(folder: str | None) -> None:
    """Run the demo on `folder`, or on generated images."""
    with tempfile.TemporaryDirectory(prefix="spdl_nodes_demo") as scratch:
        print("1. Images", flush=True)
        if folder is None:
            print("No FOLDER was given, so the demo draws its own images.", flush=True)
            write_patterns(Path(scratch))
        samples, classes = choose_samples(Path(scratch if folder is None else folder).expanduser())
        save_picture(samples)
        print("\n2. Training", flush=True)
        train(samples, classes)
        print("\n3. Resuming", flush=True)
        check_resume(samples)
        print(f"\n4. Speed with {WORKERS} worker(s)", flush=True)
        compare_speed(samples)
