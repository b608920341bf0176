"""Images for a demo without a folder: four kinds of pattern, with a photo's size and grain."""

import math
from pathlib import Path

import torch

from spdl_nodes.cli.demo.saving import save

HEIGHT, WIDTH = 375, 500
IMAGES_PER_CLASS = 32

#: Each is positive on the pattern and negative off it, and has a period of 2 pi.
PATTERNS = {
    "checks": lambda x, y: x.sin() * y.sin(),
    "dots": lambda x, y: x.cos() + y.cos() - 1.2,
    "stripes": lambda x, y: x.sin(),
    "waves": lambda x, y: (x + 2 * y.sin()).sin(),
}


def write_patterns(root: Path) -> None:
    """Write JPEGs of random colours, scale and angle, in one sub-folder a pattern."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = torch.arange(HEIGHT)[:, None], torch.arange(WIDTH)
    grain = 0.04 * torch.randn(HEIGHT, WIDTH, generator=generator)
    for name, pattern in PATTERNS.items():
        (root / name).mkdir()
        for index in range(IMAGES_PER_CLASS):
            turn, scale = torch.rand(2, generator=generator).tolist()
            angle, step = turn * math.pi, 2 * math.pi / (50 + 30 * scale)
            x = (columns * math.cos(angle) + rows * math.sin(angle)) * step
            y = (rows * math.cos(angle) - columns * math.sin(angle)) * step
            dark, light = 0.45 * torch.rand(2, 3, 1, 1, generator=generator)
            image = torch.lerp(dark, 1 - light, (12 * pattern(x, y)).sigmoid()) + grain
            pixels = (image.clamp(0, 1) * 255).to(torch.uint8)
            save(pixels, root / name / f"{index}.jpg")
