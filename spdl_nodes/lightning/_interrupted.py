"""The state in a checkpoint that is saved on an exception, which may be on one rank only.

A collective would wait for the others until the timeout, and then nothing would be written. So the
ranks that come leave their states in the store, and rank 0 waits a moment for them.
"""

import time
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from spdl_nodes.adapters import place
from spdl_nodes.adapters.graphs import has_own_data
from spdl_nodes.adapters.place import TrainerPlace
from spdl_nodes.nodes.meeting import our_store
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.rank_states import from_texts, pack, to_text
from spdl_nodes.nodes.ranks import data_group, find_placement, has_process_group

PATIENCE_SECONDS = 5.0


def save(now: TrainerPlace, node: Node[Any], run_name: str) -> dict[str, Any]:
    """Return what `place.save` would, or else this rank's state, marked as `partial`."""
    group = data_group(node._as_operation())
    if not has_process_group() or find_placement(group)[1] == 1:
        return place.save(now, node)
    alone = place.stored(now, node, pack([now.state]))
    if now.state["rank"] is None and not has_own_data(node):  # It is good for every rank.
        return alone
    with suppress(RuntimeError):  # The store may have ended with another rank.
        if texts := _exchange(now, dist.group.WORLD if group is None else group, run_name):
            return place.stored(now, node, from_texts(texts))
    return {**alone, "partial": True}


def _exchange(now: TrainerPlace, group: Any, run_name: str) -> list[str] | None:
    """Return all ranks' states on rank 0, which writes the file, if all stopped at this place."""
    rank, world_size = find_placement(group)
    store = our_store(group, f"{run_name}/{now.epoch}/{now.batches}")
    store.set(str(rank), to_text(now.state))
    keys, deadline = list(map(str, range(world_size))), time.monotonic() + PATIENCE_SECONDS
    while rank == 0 and time.monotonic() < deadline:
        if store.check(keys):
            return [store.get(key).decode() for key in keys]
        time.sleep(0.02)
    return None
