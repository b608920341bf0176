"""Runs the ImageNet example under torchrun, on two ranks, which are forked to save the imports."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import torch.distributed.run
import torchvision
from PIL import Image
from torch import nn

import spdl_nodes.nodes.fields.node  # noqa: F401

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = ["--workers=1", "--global-batch=4", "--train-size=40", "--val-size=56"]


def small_model(name, num_classes):
    """Unlike a deep model after two steps, it gives each image its own scores."""
    layers = [nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveMaxPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, num_classes))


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
    torchvision.models.get_model = small_model
    gc.freeze()
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    options += ["--run-path", "--start-method=fork", str(EXAMPLES / "imagenet.py")]
    torch.distributed.run.main([*options, sys.argv[1], *SIZES, "--epochs=1"])
    os._exit(0)
