"""Picks the images that the demo uses, so that it is brief on a folder of any size."""

import os
import random
from contextlib import suppress
from pathlib import Path
from typing import Any

import spdl_nodes as sn
from spdl_nodes.cli.demo.graph import BATCH, WORKERS
from spdl_nodes.cli.errors import CommandError
from spdl_nodes.io._image import is_image

Sample = dict[str, Any]

#: A few seconds of training teach a small network nothing about a thousand classes.
MAX_CLASSES = 10
MAX_IMAGES = 512
#: Bounds the time that checking large photos takes.
MAX_BYTES = 200_000_000
MAX_NAMED_FAILURES = 3


def _list_samples(root: Path) -> list[Sample]:
    with suppress(FileNotFoundError):  # No images in sub-folders.
        samples = list(sn.image_folder(root))
        if samples[0]["label"] != samples[-1]["label"]:
            return samples
    with suppress(FileNotFoundError):  # No files at all.
        return [{"image": file, "label": 0} for file in sn.list_files(root) if is_image(file)]
    return []


def _pick(samples: list[Sample]) -> list[Sample]:
    labels = sorted({sample["label"] for sample in samples})[:MAX_CLASSES]
    candidates = [sample for sample in samples if sample["label"] in labels]
    picked, size = [], 0
    for sample in random.Random(0).sample(candidates, min(MAX_IMAGES, len(candidates))):
        picked.append(sample)
        size += os.path.getsize(sample["image"]) if os.path.isfile(sample["image"]) else 0
        if size > MAX_BYTES:
            break
    return picked


def _decoding_error(sample: Sample) -> str | None:
    try:
        sn.io.decode_image(sample["image"])
    except (sn.FormatError, OSError) as error:
        return str(error)
    return None


def _without_damaged(samples: list[Sample]) -> list[Sample]:
    with sn.source(samples).map(_decoding_error, workers=WORKERS) as check:
        errors = list(check)
    if failures := [error for error in errors if error]:
        print(f"Leaving out {len(failures)} file(s) that cannot be decoded:")
        for failure in failures[:MAX_NAMED_FAILURES]:
            print(f"  {failure}")
        if len(failures) > MAX_NAMED_FAILURES:
            print("  ...")
    return [sample for sample, error in zip(samples, errors, strict=True) if not error]


def choose_samples(root: Path) -> tuple[list[Sample], int]:
    """Return several whole batches of sound samples, and their number of classes."""
    advice = "Give a folder of images, or none to have some drawn."
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise CommandError(f"{root} {problem}. {advice}")
    try:
        found = _list_samples(root)
    except OSError as error:
        raise CommandError(f"cannot list {root}: {error}") from error
    samples = _without_damaged(_pick(found))
    if not samples:
        raise CommandError(f"{root} holds no image that can be decoded. {advice}")

    labels = sorted({sample["label"] for sample in samples})
    print(f"Using {len(samples)} of the {len(found):,} image(s) found, in {len(labels)} class(es).")
    samples = [{**sample, "label": labels.index(sample["label"])} for sample in samples]
    # Repeats get crops of their own, so even one image fills an epoch with a middle to stop in.
    batches = max(4, -(-len(samples) // BATCH))
    return [samples[index % len(samples)] for index in range(batches * BATCH)], len(labels)
