"""The demo graph's speed, beside torch's DataLoader doing the same work."""

import time
from collections.abc import Iterable
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from spdl_nodes.cli.demo.graph import BATCH, SIZE, WORKERS, build_graph
from spdl_nodes.cli.demo.samples import Sample
from spdl_nodes.io._extras import require_torchcodec

TIMED_SECONDS = 2
#: One long epoch, so that neither loader pays for the short epochs of a small folder.
EPOCH_IMAGES = 200_000


class TorchvisionDataset(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, samples: list[Sample]) -> None:
        from torchvision.transforms import v2

        self.samples = samples
        self.decode = require_torchcodec().decoders.decode_image
        self.transform = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return EPOCH_IMAGES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        sample = self.samples[index % len(self.samples)]
        image = self.decode(sample["image"].path)
        # An animation comes as a stack of frames.
        return self.transform(image[0] if image.ndim == 4 else image), sample["label"]


def images_per_second(loader: Iterable[Any]) -> float:
    batches = iter(loader)

    def take_round() -> int:
        # DataLoader's workers each finish a batch at about the same moment.
        return BATCH * sum(1 for _ in islice(batches, WORKERS))

    for _ in range(2):  # Start-up is not timed.
        take_round()
    start, images = time.perf_counter(), 0
    while time.perf_counter() - start < TIMED_SECONDS and (taken := take_round()):
        images += taken
    return images / (time.perf_counter() - start)


def compare_speed(samples: list[Sample]) -> None:
    """Print the speed of decoding, cropping, flipping and batching, with no training."""
    with build_graph(samples * (EPOCH_IMAGES // len(samples))) as graph:
        ours = images_per_second(graph)
    print(f"spdl_nodes        {ours:7,.0f} images/s", flush=True)
    try:
        require_torchcodec()
    except ImportError as error:
        print(f"No comparison with torch's DataLoader: {error}")
        return
    try:
        dataset = TorchvisionDataset(samples)
    except (ImportError, RuntimeError) as error:  # The latter: it was built for another torch.
        print(f"To compare with torch's DataLoader, pip install torchvision ({error}).")
        return
    loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=WORKERS, persistent_workers=True)
    try:
        theirs = images_per_second(loader)
    except (OSError, RuntimeError, ValueError) as error:  # A format, or a small /dev/shm.
        print(f"torch's DataLoader failed on these images: {str(error).strip().splitlines()[-1]}")
        return
    setup = "persistent workers, torchcodec, torchvision v2"
    print(f"torch DataLoader  {theirs:7,.0f} images/s ({setup})")
    print(f"spdl_nodes ran at {ours / theirs:.1f}x its speed, in one short run.")
