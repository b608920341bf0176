"""A CPU tensor's memory as bytes, and back. Torch is imported only when one is at hand."""

from contextlib import suppress
from typing import Any


def take_apart(tensor: Any) -> tuple[Any, list[int], list[int]]:
    """Return its bytes as an array, and its shape and dimensions in the order of its memory.

    So a channels-last tensor stays one, and a dense one is not copied.
    """
    import torch

    if tensor.is_contiguous() and tensor.numel():
        with suppress(TypeError, RuntimeError):  # NumPy lacks the type, or there is a flag on it.
            memory = tensor.numpy().reshape(-1).view("u1")
            return memory, list(tensor.shape), list(range(tensor.ndim))
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    dense = tensor.detach().resolve_conj().resolve_neg().permute(order).contiguous()
    memory = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    return memory, list(dense.shape), order


def put_together(memory: Any, dtype: Any, shape: list[int], order: list[int]) -> Any:
    import torch

    flat = torch.frombuffer(memory, dtype=dtype) if len(memory) else torch.empty(0, dtype=dtype)
    dense = flat if len(shape) == 1 else flat.view(shape)
    if order != sorted(order):
        dense = dense.permute(sorted(range(len(order)), key=order.__getitem__))
    return dense if dense is flat else dense.detach()  # Or `detach_` would refuse it, as a view.
