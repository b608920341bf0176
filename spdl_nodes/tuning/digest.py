"""Hashes items by their content, alike in every process."""

import dataclasses
import os
import pickle
from collections.abc import Mapping, Set
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

_SCALARS = (bool, int, float, complex, str, type(None))
_DEEPEST = 32


class Digest:
    """Without `values`, only the structure, types and shapes count."""

    def __init__(self, values: bool = True) -> None:
        self._values, self._hash = values, blake2b(digest_size=16)

    def __str__(self) -> str:
        return self._hash.hexdigest()

    def note(self, *facts: object) -> None:
        self._hash.update(repr(facts).encode(errors="backslashreplace"))

    def add(self, item: Any, depth: int = 0) -> None:
        if depth > _DEEPEST:
            raise TypeError("an item is nested too deeply to be compared, or contains itself")
        if isinstance(item, _SCALARS):
            self.note(type(item).__name__, item if self._values else None)
        elif isinstance(item, bytes | bytearray | memoryview):
            self._bytes(("bytes",), np.frombuffer(bytes(item), np.uint8))
        elif isinstance(item, torch.Tensor) and not item.is_nested:
            flat = item.detach().to_dense().cpu().resolve_conj().flatten()
            flat = flat.clone(memory_format=torch.contiguous_format)
            self._bytes((item.dtype, item.device.type, *item.shape), flat.view(torch.uint8).numpy())
        elif isinstance(item, np.ndarray | np.generic) and not item.dtype.hasobject:
            self._bytes((item.dtype, *item.shape), np.frombuffer(item.tobytes(), np.uint8))
        elif (parts := _parts(item)) is not None:
            self.note("parts", len(parts))
            for part in parts:
                self.add(part, depth + 1)
        else:
            self._bytes((type(item).__name__,), np.frombuffer(pickle.dumps(item), np.uint8))

    def _bytes(self, kind: tuple[object, ...], data: Any) -> None:
        self.note(*kind)
        if self._values:
            self.note(len(data))
            self._hash.update(data)


def _parts(item: Any) -> list[Any] | None:
    """Return what a container holds, after a word for its kind."""
    if isinstance(item, Mapping):
        keys = sorted(item, key=repr)
        return ["mapping", *map(repr, keys), *(item[key] for key in keys)]
    if isinstance(item, list | tuple):
        return ["sequence", *item]
    if isinstance(item, Set):
        return ["set", *sorted(item, key=repr)]
    if isinstance(item, os.PathLike):
        return ["path", os.fspath(item)]
    name = type(item).__name__
    if isinstance(item, torch.Tensor):
        return [name, *item.unbind()]
    if dataclasses.is_dataclass(item):
        return [name, *(getattr(item, field.name) for field in dataclasses.fields(item))]
    for method in ("to_pylist", "tolist"):  # Arrow's data, and arrays of objects.
        if hasattr(item, method):
            return [name, getattr(item, method)()]
    if hasattr(item, "__array_interface__"):  # A PIL image.
        return ["image", np.asarray(item)]
    # Its attributes are all that it has, unless a base class keeps state of another kind.
    bases = type(item).__mro__[:-1]
    plain = not any({"__reduce__", "__reduce_ex__", "__slots__"} & vars(b).keys() for b in bases)
    return [name, vars(item)] if plain and getattr(item, "__dict__", None) else None
