"""Saves the demo's images, also where torchcodec does not load."""

from importlib.util import find_spec
from pathlib import Path

import torch

from spdl_nodes.io._extras import require_pillow, require_torchcodec

JPEG_QUALITY = 92


def save(pixels: torch.Tensor, path: Path) -> None:
    """Write uint8 `(3, H, W)` pixels as a `.png` or a `.jpg`."""
    if find_spec("PIL"):
        image = require_pillow("the demo").fromarray(pixels.permute(1, 2, 0).numpy())
        image.save(path, quality=JPEG_QUALITY)
        return
    encoders = require_torchcodec().encoders
    if path.suffix == ".png":
        encoded = encoders.PngEncoder(pixels).to_tensor()
    else:
        encoded = encoders.JpegEncoder(pixels).to_tensor(quality=JPEG_QUALITY)
    path.write_bytes(encoded.numpy().tobytes())
