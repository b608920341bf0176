"""The mark of `shard(tail="mask")`.

Padding has a negative position. Positions travel beside the items, so the user's functions need
not know of the mark, and cannot lose it. The root turns it into `(item, valid)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from spdl_nodes.engine.chunk import Chunk
from spdl_nodes.io._upload import move_tensor

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation


def with_validity(chunks: Iterator[Chunk], plan: Operation[Any]) -> Iterator[Chunk]:
    """Pair the items of `plan` with their marks, if it has any."""
    if not plan._kinds["mask"]:
        return chunks
    devices = [vars(node)["_bound"] for node in plan._walk() if node._kind == "to_device"]
    return _paired(chunks, devices[-1] if devices else None)


def _paired(chunks: Iterator[Chunk], device: torch.device | None) -> Iterator[Chunk]:
    for chunk in chunks:
        marks = (_as_mark(_validity(position), device) for position in chunk.positions)
        yield chunk.holding(list(zip(chunk.items, marks, strict=True)))
        del chunk


def _validity(position: Any) -> Any:
    if isinstance(position, int | np.integer):
        return bool(position >= 0)
    return [_validity(member) for member in position]


def _as_mark(valid: Any, device: torch.device | None) -> Any:
    if isinstance(valid, bool):
        return valid
    if isinstance(valid[0], list):  # Batches of batches may differ in size.
        return [_as_mark(member, device) for member in valid]
    return move_tensor(torch.tensor(valid, device="cpu"), device or torch.device("cpu"))
