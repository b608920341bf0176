"""`Checkpoint`: the states of all ranks, as one value. See docs/distributed.md."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch.distributed as dist

from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.rank_states import from_text, from_texts, pack, texts_of, to_text
from spdl_nodes.nodes.ranks import data_group, find_placement, has_process_group


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpoint:
    """Saves the state of `node` on every data rank, and gives each rank its own back.

    Put it in the dict for `torch.distributed.checkpoint`, or pass its `state_dict()` to
    `torch.save`. `node` may also be a loader, or anything else with `state_dict` and
    `load_state_dict`. `group` is the data-parallel group; by default, that of the node's `shard`.
    `strict` is for `load_state_dict`, which `torch.distributed.checkpoint` calls without it.

    >>> node, again = sn.source("abc").shard(), sn.source("abc").shard()
    >>> next(node)
    'a'
    >>> _ = Checkpoint(again).load_state_dict(Checkpoint(node).state_dict())
    >>> list(again)
    ['b', 'c']
    """

    def __init__(self, node: Stateful, group: Any = None, *, strict: bool = True) -> None:
        if not all(hasattr(node, name) for name in ("state_dict", "load_state_dict")):
            raise TypeError(
                "Checkpoint takes a node, or another object with state_dict() and "
                f"load_state_dict(), got {describe(node)}"
            )
        # An sn.DataLoader over a graph has that graph's state.
        if not isinstance(node, Node) and isinstance(inner := getattr(node, "_node", None), Node):
            node = inner
        self._node, self._strict = node, strict
        if group is None and isinstance(node, Node):
            group = data_group(node._as_operation())
        self._group = group

    def state_dict(self) -> dict[str, Any]:
        """Gather the states. Every rank must call it, and all get the same plain data."""
        rank, world_size = find_placement(self._group)
        if world_size == 1:
            return pack([self._node.state_dict()])
        if not has_process_group():
            raise RuntimeError(
                f"Checkpoint needs a process group, and rank {rank} of {world_size} has none; call "
                "torch.distributed.init_process_group() first"
            )
        gathered: list[Any] = [None] * world_size
        try:
            text = to_text(self._node.state_dict())
        except Exception as error:  # The others are waiting.
            dist.all_gather_object(gathered, [rank, repr(error)], self._group)
            raise
        dist.all_gather_object(gathered, text, self._group)
        if failed := next((each for each in gathered if isinstance(each, list)), None):
            raise RuntimeError("rank {} could not give its state: {}".format(*failed))
        return from_texts(gathered)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool | None = None) -> Any:
        """Load this rank's state, and return what the node does. It waits for no other rank.

        On another world size, a graph goes on as `Node.load_state_dict` says, and anything else
        raises `StateMismatch`.
        """
        texts, (rank, world_size) = texts_of(state), find_placement(self._group)
        node = self._node
        if isinstance(node, Node):
            strict = self._strict if strict is None else strict
            return node._driver.load(state, True, strict, (rank, world_size))
        if len(texts) != world_size:
            raise StateMismatch(
                f"the checkpoint was saved by {len(texts)} ranks, and there are {world_size} now. "
                f"The state of a {type(node).__name__} says nothing of other ranks' items, so some "
                "would be lost. Keep the world size, or use a graph with .shard()."
            )
        return node.load_state_dict(from_text(texts[rank]))
