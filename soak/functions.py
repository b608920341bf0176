"""The user's code in the soak's graphs. Worker processes import it, so it stays clear of torch."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from soak import model


def square(number: int) -> dict[str, Any]:
    """Some arrays are large enough to travel through shared memory."""
    return {"number": number, "array": np.full(20_000 if number % 10 == 0 else 5, number**2)}


def square_or_fail(number: int) -> dict[str, Any]:
    if model.is_bad(number):
        raise ValueError(f"{number} is a bad sample")
    return square(number)


async def square_later(number: int) -> dict[str, Any]:
    await asyncio.sleep(number % 3 / 1000)
    return square_or_fail(number)


def add_noise(sample: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
    return sample | {"noise": rng.random()}


def ten_from(tens: int) -> Iterator[int]:
    yield from range(10 * tens, 10 * tens + 10)


def file_sample(field: str, file: Any) -> dict[str, Any]:
    return {"number": int(Path(file.path).stem), field: file}


def folder_sample(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | file_sample("image", sample["image"])


def shard_sample(sample: dict[str, Any]) -> dict[str, Any]:
    return {"number": int(sample["__key__"]), "label": int(sample["cls"]), "image": sample["jpg"]}
