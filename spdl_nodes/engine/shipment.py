"""Functions and datasets on their way to workers that do not share our memory.

Sub-interpreters import this module, so it may not import NumPy or torch when loaded.
"""

import pickle
import threading
import uuid
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from spdl_nodes.engine import pickling
from spdl_nodes.engine.work import Outcome, measured, placed

P = TypeVar("P")

_KEPT_BY_A_WORKER = 16
#: The reply of a worker that was sent only the token of a task that it does not hold.
LACKS_TASK = b""


def pack(cargo: Any, on_buffer: pickling.OnBuffer | None = None) -> bytes:
    try:
        return pickling.dumps(cargo, on_buffer)
    except Exception as error:
        error.add_note(
            "This stage's function or data could not be pickled for its workers. Open files, "
            "locks and connections inside the function, or use backend='thread'."
        )
        raise


_packing = threading.Lock()
_packed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def once(cargo: Any, prepare: Callable[[Any], P]) -> P:
    """Return `prepare(cargo)`, computed once for all the workers of a stage."""
    with _packing:
        if cargo not in _packed:
            _packed[cargo] = prepare(cargo)
        prepared: P = _packed[cargo]
        return prepared


def as_bytes(task: Any) -> tuple[str, bytes]:
    return uuid.uuid4().hex, pack(task)


_unpacked: OrderedDict[str, Any] = OrderedDict()


def run_packed(
    token: str, task: bytes | None, keys: bytes, seconds: float, nonce: str = ""
) -> bytes:
    """Run a task in a sub-interpreter, or in a worker of somebody else's executor.

    `nonce` keeps an executor that caches equal calls from doing so.
    """
    try:
        if (unpacked := _unpack(token, task)) is None:
            return LACKS_TASK
        outcome = measured(unpacked, pickling.loads_from_parent(keys), seconds)
        return pickling.dumps(placed(outcome), for_parent=True)
    except BaseException as error:  # The caller's own way of passing it on would lose its type.
        return pickling.dumps(error, for_parent=True)


def _unpack(token: str, task: bytes | None) -> Any:
    if (unpacked := _unpacked.pop(token, None)) is None:
        if task is None:
            return None
        unpacked = pickling.loads_from_parent(task)
    _unpacked[token] = unpacked
    while len(_unpacked) > _KEPT_BY_A_WORKER:
        _unpacked.popitem(last=False)
    return unpacked


def read_reply(reply: bytes) -> Outcome:
    """Return the outcome that `run_packed` sent, or raise its error."""
    outcome: Outcome | BaseException = pickle.loads(reply)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome
