"""Describes what a batch really holds, in the model's lines."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from soak.model import SHADE, line

#: The end of a document, for the tokenizer "bytes".
EOS = 256


def _value(array: Any) -> str:
    """Return the one value that fills the array, or else its range, which no model's line has."""
    low, high = int(array.min()), int(array.max())
    return str(low) if low == high else f"{low}..{high}"


def pictures(batch: dict[str, Any]) -> list[str]:
    samples = zip(*(batch[name].numpy() for name in ("number", "label", "image")), strict=True)
    return [line(n, label, *map(_value, image[:2] // SHADE)) for n, label, image in samples]


def packed_text(batch: dict[str, Any]) -> list[str]:
    """Return the text in one piece, a character a byte: a document may go on in the next batch."""
    tokens = batch["tokens"][batch["document_ids"] > 0]
    return ["".join(map(chr, tokens.tolist()))]


def documents(pieces: list[str]) -> list[str]:
    whole = "".join(pieces).removesuffix(chr(EOS))
    return [text.encode("latin-1").decode(errors="replace") for text in whole.split(chr(EOS))]


def rows(batch: Any) -> list[str]:
    return [line(*row.values()) for row in batch.to_pylist()]


def recordings(batch: dict[str, Any]) -> list[str]:
    samples = zip(batch["number"].tolist(), batch["audio"].numpy() * 2**15, strict=True)
    return [line(n, _value(left), _value(np.diff(right))) for n, (left, right) in samples]


def videos(batch: dict[str, Any]) -> list[str]:
    samples = zip(batch["number"].tolist(), batch["video"].numpy() // SHADE, strict=True)
    return [line(n, _value(clip[:, 0]), _value(np.diff(clip[:, 1], axis=0))) for n, clip in samples]


def numbers(batch: list[dict[str, Any]]) -> list[str]:
    return [line(sample["number"], _value(sample["array"])) for sample in batch]


def collated_numbers(batch: dict[str, Any]) -> list[str]:
    samples = zip(batch["number"].tolist(), batch["array"].numpy(), strict=True)
    return [line(number, _value(array)) for number, array in samples]


def checksum(value: Any, crc: int = 0) -> int:
    """Cover all of a batch, its random crops and draws too."""
    if isinstance(value, Mapping | list | tuple):
        for member in value.values() if isinstance(value, Mapping) else value:
            crc = checksum(member, crc)
        return crc
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, np.ndarray | memoryview):
        return zlib.crc32(value.tobytes(), crc)
    return zlib.crc32(
        repr(value.to_pydict() if hasattr(value, "to_pydict") else value).encode(), crc
    )
