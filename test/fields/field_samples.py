"""Inputs and small operations for the tests of `fields`."""

import io

import numpy as np
import torch
from PIL import Image

import spdl_nodes as sn


def picture(number, size=(12, 16)):
    """Seeded `(H, W, 3)` noise."""
    return np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)


def as_tensor(pixels):
    return torch.from_numpy(pixels).permute(2, 0, 1)


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures(count, size=(12, 16)):
    return [{"image": png(picture(n, size)), "label": n} for n in range(count)]


def column(batches, name="image"):
    return torch.cat([batch[name] for batch in batches])


class Numbered:
    """A map-style dataset, so that its samples are read in the workers."""

    def __init__(self, length, first=0):
        self.length, self.first = length, first

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"number": self.first + index, "id": -1}


class WriteId(sn.FieldOperation):
    needs_ids, draws = True, False

    def __init__(self, per_sample=False):
        self.per_sample = per_sample

    def apply(self, batch, out, rows):
        out.copy_(rows.ids)


class Noise(sn.FieldOperation):
    """A number from each sample's generator."""

    def __init__(self, per_sample=False):
        self.per_sample = per_sample

    def declare(self, given):
        return sn.SampleSpec((), torch.float64)

    def apply(self, batch, out, rows):
        out.numpy()[:] = [rng.random() for rng in rows.rngs]


def fail_on(bad, value):
    if value in bad:
        raise ValueError(f"bad sample {value}")
    return value
