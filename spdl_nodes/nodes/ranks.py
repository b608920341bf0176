"""Which rank of a job this process is."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

#: The rank and world size of a process that has all the data.
ALONE = (0, 1)


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def data_group(graph: Operation[Any]) -> Any:
    """Return the group that `graph` is sharded over, or None for the default one."""
    return next((node._group for node in graph._walk() if node._group is not None), None)


def find_placement(group: Any = None) -> tuple[int, int]:
    """Return the rank and world size, from `torch.distributed` or from torchrun's environment."""
    if has_process_group():
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError("this process is not a member of the group that was given as group=")
        return rank, dist.get_world_size(group)
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return ALONE
    given = os.environ["RANK"], os.environ["WORLD_SIZE"]
    if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
        raise ValueError(
            f"the environment has RANK={given[0]!r} and WORLD_SIZE={given[1]!r}, which is no rank "
            "of a job; correct or unset them, or give shard rank= and world_size="
        )
    return int(given[0]), int(given[1])
