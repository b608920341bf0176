"""`Checkpoint`: the states of all ranks, as one value. See docs/distributed.md."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch.distributed as dist

from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.nodes import job_checks
from spdl_nodes.nodes.auto_shard import has_equal_lengths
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
        """Gather the states. Every rank must call it, and all get the same plain data.

        Raises `RuntimeError` if the ranks shard different inputs or are in different epochs.
        """
        return gather_states(self._node, self._node.state_dict, self._group)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool | None = None) -> Any:
        """Load this rank's state, and return what the node does. It waits for no other rank.

        On another world size, a graph goes on as `Node.load_state_dict` says, and anything else
        raises `StateMismatch`.
        """
        texts, (rank, world_size) = texts_of(state_dict), find_placement(self._group)
        node = self._node
        if isinstance(node, Node):
            strict = self._strict if strict is None else strict
            return node._driver.load(state_dict, True, strict, (rank, world_size))
        if len(texts) != world_size:
            raise StateMismatch(
                f"the checkpoint was saved by {len(texts)} ranks, and there are {world_size} now. "
                f"The state of a {type(node).__name__} says nothing of other ranks' items, so some "
                "would be lost. Keep the world size, or use a graph with .shard()."
            )
        return node.load_state_dict(from_text(texts[rank]))


def gather_states(owner: object, get_state: Callable[[], Any], group: Any) -> dict[str, Any]:
    """Return the stored form of each rank's `get_state()`, which is a state of its `owner`."""
    rank, world_size = find_placement(group)
    if world_size == 1:
        return pack([get_state()])
    if not has_process_group():
        raise RuntimeError(
            f"Checkpoint needs a process group, and rank {rank} of {world_size} has none; call "
            "torch.distributed.init_process_group() first"
        )
    gathered: list[Any] = [None] * world_size
    try:
        state = get_state()
        own = to_text(state), *_in_common(owner, state, world_size)
    except Exception as error:  # The others are waiting.
        dist.all_gather_object(gathered, [rank, repr(error)], group)
        raise
    dist.all_gather_object(gathered, own, group)
    if failed := next((each for each in gathered if isinstance(each, list)), None):
        raise RuntimeError("rank {} could not give its state: {}".format(*failed))
    texts, inputs, epochs = zip(*gathered, strict=True)
    job_checks.require_same_inputs(inputs)
    job_checks.require_same_epoch(epochs)
    return from_texts(list(texts))


def _in_common(owner: object, state: Any, world_size: int) -> tuple[list[str], int | None]:
    """Return the inputs and the epoch, as far as all ranks must have the same."""
    if not isinstance(owner, Node):
        return [], None
    inputs = job_checks.shared_inputs(owner._as_operation(), world_size)
    # A rank with a shorter epoch rightly comes to the next one sooner.
    return inputs, state["epoch"] if inputs and has_equal_lengths(owner) else None
