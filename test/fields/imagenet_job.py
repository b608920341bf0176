"""Runs the ImageNet example under torchrun, on two ranks, which are forked to save the imports."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed.run
import torchvision  # noqa: F401
from PIL import Image

import spdl_nodes.nodes.fields  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = ["--model=shufflenet_v2_x0_5", "--workers=1"]
SIZES = ["--global-batch=4", "--train-size=40", "--val-size=56"]


def write_images(folder):
    rng = np.random.default_rng(0)
    for split, count in ("train", 3), ("val", 3):
        for label in range(3):
            (folder / split / str(label)).mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(0, 80, (60 + number, 70, 3), np.uint8) + 80 * label
                Image.fromarray(pixels).save(folder / split / str(label) / f"{number}.jpg")
    (folder / "train" / "0" / "damaged.jpg").write_bytes(b"garbage")


if __name__ == "__main__":
    write_images(Path(sys.argv[1]))
    gc.freeze()
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    options += ["--run-path", "--start-method=fork", str(EXAMPLES / "imagenet.py")]
    torch.distributed.run.main([*options, sys.argv[1], *SMALL, *SIZES, "--epochs=1"])
    os._exit(0)
