"""A short training run that any processor can manage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat
from statistics import mean

import torch
from torch import nn
from tqdm import tqdm

from spdl_nodes.cli.demo.graph import build_graph
from spdl_nodes.cli.demo.samples import Sample

STEPS = 120
#: Large photos on few cores stop early, though not before the loss has had time to move.
TIME_LIMIT_SECONDS = 30
#: The first and the last this many steps are compared.
WINDOW = 10


def small_network(classes: int) -> nn.Module:
    layers: list[nn.Module] = [nn.AvgPool2d(4), nn.GroupNorm(1, 3)]
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def with_negatives(images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Invert every other image, which gives labels to images that have none."""
    labels = torch.arange(len(images), device=images.device) % 2
    return torch.where(labels[:, None, None, None] == 1, 255 - images, images), labels


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """torch's threads spin while they wait for each other, which is slow on cores that are busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_torch_thread()
def train(samples: list[Sample], classes: int) -> None:
    """Train a classifier, and print how its loss moved."""
    task = f"{classes} classes apart" if classes > 1 else "an image from its negative"
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"A small network learns to tell {task}, on {device}.", flush=True)
    torch.manual_seed(0)
    network = small_network(max(classes, 2)).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    losses: list[float] = []
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    with build_graph(samples).to_device(device) as graph, tqdm(total=STEPS, unit="batch") as bar:
        for batch in islice(chain.from_iterable(repeat(graph)), STEPS):
            images, labels = batch["image"], batch["label"]
            if classes == 1:
                images, labels = with_negatives(images)
            loss = nn.functional.cross_entropy(network(images / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            bar.set_postfix(loss=f"{mean(losses[-WINDOW:]):.3f}", refresh=False)
            bar.update()
            if len(losses) >= 2 * WINDOW and time.monotonic() > deadline:
                break
    first, last = mean(losses[:WINDOW]), mean(losses[-WINDOW:])
    print(f"The loss went from {first:.3f} to {last:.3f} in {len(losses)} steps.")
