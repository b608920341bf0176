"""A name that the living ranks agree on, in a store that may hold dead ranks' keys.

torchrun keeps its store through a restart. Its restart count cannot name the attempt, since each
host counts for itself.
"""

import secrets
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_LONGEST_PAUSE = 0.25


def our_store(group: Any, name: str) -> Any:
    """Return the part of a process group's store that is ours and has this name."""
    return dist.PrefixStore(f"spdl_nodes/{name}", group.get_group_store())  # type: ignore[attr-defined]


def fresh_name(store: Any, rank: int, world_size: int, timeout: timedelta) -> str:
    """Return the same new name on all ranks, once all have come."""
    if rank == 0:
        name = secrets.token_hex(8)
        store.set("offer", name)
        store.wait([f"{name}/{other}" for other in range(1, world_size)], timeout)
        store.set(f"{name}/agreed", "")
        return name
    deadline, pause = time.monotonic() + timeout.total_seconds(), 0.001
    name, is_first = "", False
    while time.monotonic() < deadline:
        # An old offer was either taken by this rank's predecessor, or never agreed.
        if is_first and store.check([f"{name}/agreed"]):
            return name
        if store.check(["offer"]) and (offer := store.get("offer").decode()) != name:
            name, is_first = offer, store.add(f"{offer}/{rank}/taken", 1) == 1
            store.set(f"{name}/{rank}", "")  # In some stores, `add` does not end a `wait`.
        time.sleep(pause := min(pause * 1.2, _LONGEST_PAUSE))
    raise RuntimeError(f"not all of the {world_size} ranks came within {timeout}")
