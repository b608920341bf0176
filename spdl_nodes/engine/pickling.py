"""Pickling between our own processes: closures, tensors and errors all arrive whole.

Sub-interpreters import this module, so it may not import NumPy or torch when loaded.
"""

import io
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
from cloudpickle import cloudpickle as _tracking

from spdl_nodes.engine.errors import describe, traceback_text
from spdl_nodes.engine.tensor_bytes import put_together, take_apart

OnBuffer = Callable[[pickle.PickleBuffer], bool]


def dumps(value: Any, on_buffer: OnBuffer | None = None, *, for_parent: bool = False) -> bytes:
    """Pickle `value`. `on_buffer` sees array memory, and returns False to carry it elsewhere."""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5, buffer_callback=on_buffer)
    pickler.for_parent = for_parent
    pickler.dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    for_parent = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ == "torch" and kind.__name__ == "Tensor":
            return reduce_tensor(value)
        if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
            return reduce_array(value)
        if kind.__module__ == "pyarrow.lib":
            from spdl_nodes.io._arrow import reduce_arrow

            return reduce_arrow(value)
        if isinstance(value, BaseException):
            return reduce_error(value, dumps)
        if self.for_parent and isinstance(value, type):
            known = _tracking._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(value)
            if known in _RECEIVED_CLASSES:
                return _sent_class, (known,)
        return super().reducer_override(value)


# A class from a script or notebook travels by value. Sent back so, it would overwrite the methods
# of the original with copies that have other globals; so it goes back by cloudpickle's id for it.
_RECEIVED_CLASSES: set[str] = set()


def loads_from_parent(payload: Any, buffers: Any = ()) -> Any:
    before = set(_tracking._DYNAMIC_CLASS_TRACKER_BY_ID)
    value = pickle.loads(payload, buffers=buffers)
    _RECEIVED_CLASSES.update(set(_tracking._DYNAMIC_CLASS_TRACKER_BY_ID) - before)
    return value


def _sent_class(known: str) -> Any:
    return _tracking._DYNAMIC_CLASS_TRACKER_BY_ID[known]


def reduce_array(array: Any) -> Any:
    return NotImplemented if array.flags.forc else array.copy("K").__reduce_ex__(5)


def reduce_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not plain or tensor.requires_grad or tensor.is_quantized or vars(tensor):
        return NotImplemented
    memory, shape, order = take_apart(tensor)
    return put_together, (pickle.PickleBuffer(memory), tensor.dtype, shape, order)


def reduce_error(error: Any, dumps: Callable[[Any], bytes]) -> Any:
    """Go round the class's own `__init__`, whose parameters are often not its `args`.

    An attribute that `dumps` cannot pickle is replaced with its description.
    """
    portable = partial(_portable, dumps)
    kind = type(error)
    built_in: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    attributes = {name: portable(value) for name, value in vars(error).items()}
    if error.__traceback__ is not None:
        frames = traceback_text(error)
        notes = [*getattr(error, "__notes__", ()), f"Traceback in the worker:\n{frames}"]
        attributes["__notes__"] = notes
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    if kind.__reduce__ is not built_in.__reduce__:
        make, arguments, *state = error.__reduce__()
    else:
        reduce: Any = built_in.__reduce__
        _, arguments, *state = reduce(error)
        make, arguments = _new_error, (kind, built_in, tuple(map(portable, arguments)))
    if state and isinstance(state[0], dict):
        attributes = {**{name: portable(value) for name, value in state[0].items()}, **attributes}
    return make, arguments, (attributes, cause), None, None, _restore_error


def _new_error(kind: Any, built_in: Any, arguments: tuple[Any, ...]) -> Any:
    error = built_in.__new__(kind, *arguments)
    built_in.__init__(error, *arguments)
    return error


def _restore_error(error: BaseException, state: tuple[dict[str, Any], Any]) -> None:
    for name, value in state[0].items():
        object.__setattr__(error, name, value)
    error.__cause__ = state[1]


def _portable(dumps: Callable[[Any], bytes], value: Any) -> Any:
    try:
        if not isinstance(value, BaseException):
            dumps(value)
    except Exception:
        return describe(value)
    return value
