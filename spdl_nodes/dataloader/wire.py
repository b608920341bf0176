"""How batches are pickled: classes by name, as torch's loader does, and with no descriptors."""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from spdl_nodes.engine import pickling


def dumps(value: Any, on_buffer: pickling.OnBuffer | None = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=on_buffer).dump(value)
    return file.getvalue()


# Where libraries, and torch for CUDA tensors, say how their objects go between processes.
_REGISTERED: dict[type, Callable[[Any], Any]] = vars(ForkingPickler)["_extra_reducers"]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                return _reduce_tensor(value)
        elif kind is np.ndarray:
            if not value.flags.writeable:  # From torch's workers, it arrives writable.
                return value.copy("K").__reduce_ex__(5)
            return pickling.reduce_array(value)
        elif isinstance(value, BaseException):
            return pickling.reduce_error(value, dumps)
        elif torch.is_storage(value) and value.device.type == "cpu":
            return NotImplemented
        return _REGISTERED[kind](value) if kind in _REGISTERED else NotImplemented


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Torch's own way would send the whole storage of which a sample is a small view."""
    kind: Any = type(tensor)
    if kind is torch.Tensor and (reduced := pickling.reduce_tensor(tensor)) is not NotImplemented:
        return reduced
    stock = ("__reduce_ex__", "__torch_dispatch__", "__getstate__", "__setstate__")
    ordinary = all(getattr(kind, name, None) == getattr(torch.Tensor, name, None) for name in stock)
    if not ordinary or tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return NotImplemented
    with torch._C.DisableTorchFunctionSubclass():
        return _as_kind, (tensor.detach(), kind, tensor.requires_grad, vars(tensor))


def _as_kind(data: torch.Tensor, kind: Any, requires_grad: bool, attributes: Any) -> Any:
    tensor = torch.Tensor._make_subclass(kind, data, requires_grad)
    vars(tensor).update(attributes)
    return tensor
