"""Makes `default_collate` stack a worker's tensors in the outbox instead of in `/dev/shm`."""

from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from spdl_nodes.engine import outbox

_LARGE = 1 << 16


def install() -> None:
    """Threads that have no outbox go on as before, and a handler of the user's own stays."""
    if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
        default_collate_fn_map[torch.Tensor] = _stack


def _stack(batch: Any, *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    plain = first.is_cpu and first.layout == torch.strided
    if not outbox.installed() or not plain or first.is_nested or first.is_quantized:
        return collate_tensor_fn(batch, collate_fn_map=collate_fn_map)
    # As in torch's workers, the result is contiguous and has the first sample's type.
    shape, size = (len(batch), *first.shape), len(batch) * first.nbytes
    if size < _LARGE:
        out = torch.empty(shape, dtype=first.dtype, device="cpu")
    else:
        out = torch.frombuffer(outbox.empty((size,), np.uint8).data, dtype=first.dtype)
        out = out.view(shape).detach()
    return torch.stack(batch, 0, out=out)
