"""The stored form of all ranks' states. See docs/stored_formats.md."""

import base64
import binascii
import json
from collections.abc import Mapping, Sequence
from typing import Any

from spdl_nodes.engine.errors import StateMismatch, describe
from spdl_nodes.nodes import cache_format
from spdl_nodes.nodes.state import as_json, require_version

VERSION = 1

_KEYS = {"checkpoint_version", "world_size", "ranks"}


def pack(states: Sequence[Any]) -> dict[str, Any]:
    """Return the stored form of `states`, one for each rank."""
    return from_texts([to_text(state) for state in states])


def is_packed(saved: Any) -> bool:
    return isinstance(saved, Mapping) and "checkpoint_version" in saved


def unpack(saved: Any) -> list[Any]:
    """Return each rank's state. Equal ones are one object."""
    texts = texts_of(saved)
    states = {text: from_text(text) for text in set(texts)}
    return [states[text] for text in texts]


def from_texts(texts: list[str]) -> dict[str, Any]:
    # torch.distributed.checkpoint stores a list of strings whole, so it loads at any length.
    ranks = texts[:1] if len(set(texts)) == 1 else texts
    return {"checkpoint_version": VERSION, "world_size": len(texts), "ranks": ranks}


def texts_of(saved: Any) -> list[str]:
    if not is_packed(saved):
        raise StateMismatch(
            f"expected what Checkpoint.state_dict() returned, got {describe(saved)}; a node's own "
            "state goes to node.load_state_dict()"
        )
    require_version("the checkpoint", saved["checkpoint_version"], VERSION)
    if missing := _KEYS - saved.keys():
        raise StateMismatch(f"the checkpoint lacks {sorted(missing)}; store all of state_dict()")
    texts, world_size = list(saved["ranks"]), saved["world_size"]
    if len(texts) not in (1, world_size):
        raise StateMismatch(f"the checkpoint has {len(texts)} states for {world_size} ranks")
    return texts if len(texts) == world_size else texts * world_size


def to_text(state: Any) -> str:
    if (text := as_json(state)) is not None:
        return f"json:{text}"
    try:
        return f"binary:{base64.b64encode(cache_format.encode(_plain(state))).decode()}"
    except TypeError as error:
        raise TypeError(
            "Checkpoint holds numbers, text, bytes, arrays and CPU tensors, in lists, tuples and "
            f"dicts, and pickles nothing; this state has something else: {describe(state)}"
        ) from error


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def from_text(text: str) -> Any:
    form, _, body = str(text).partition(":")
    try:
        return json.loads(body) if form == "json" else cache_format.decode(base64.b64decode(body))
    except (json.JSONDecodeError, binascii.Error, cache_format.Damaged) as error:
        raise StateMismatch(f"a state in the checkpoint is damaged: {error}") from error
