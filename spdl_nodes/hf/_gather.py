"""`gather_for_metrics` for graphs.

accelerate's own takes each rank's batch for a block of consecutive samples, and all for equally
long. A shard deals samples out in turn, and filters make batches differ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply

from spdl_nodes.hf._graph_loaders import GraphLoader


def teach(accelerator: Accelerator) -> None:
    """Make `accelerator.gather_for_metrics` right for graphs too. Other loaders' is unchanged."""
    present = accelerator.gather_for_metrics
    if getattr(present, "func", None) is not _gather_for_metrics:
        accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator, present)


def _gather_for_metrics(
    accelerator: Accelerator,
    stock: Callable[..., Any],
    input_data: Any,
    use_gather_object: bool = False,
) -> Any:
    loader = accelerator.gradient_state.active_dataloader
    if not isinstance(loader, GraphLoader):
        return stock(input_data, use_gather_object)
    if not use_gather_object and _is_all_tensors(input_data):
        return recursively_apply(partial(_gather_rows, accelerator, loader), input_data)
    rows = list(input_data)
    parts = [rows[: loader.real_rows(len(rows))]]
    if accelerator.num_processes > 1:
        parts = gather_object(parts)
    return [part[i] for i in range(max(map(len, parts))) for part in parts if i < len(part)]


def _gather_rows(accelerator: Accelerator, loader: GraphLoader, rows: torch.Tensor) -> torch.Tensor:
    if accelerator.num_processes == 1:
        return rows[: loader.real_rows(len(rows))] if rows.dim() else rows
    rows = torch.atleast_1d(rows)
    counts = accelerator.gather(torch.tensor([loader.real_rows(len(rows))], device=rows.device))
    most = max(int(counts.max()), 1)
    block = rows.new_zeros(1, most, *rows.shape[1:])
    block[0, : len(rows)] = rows[:most]
    in_turn: torch.Tensor = accelerator.gather(block).transpose(0, 1)
    return in_turn[torch.arange(most, device=rows.device)[:, None] < counts]


def _is_all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda each: each, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
