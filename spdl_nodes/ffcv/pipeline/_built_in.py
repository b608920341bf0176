"""What the built-in operations have in common."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from spdl_nodes import vision as V
from spdl_nodes.ffcv.pipeline._draws import sample_seeds
from spdl_nodes.ffcv.pipeline.allocation_query import AllocationQuery
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, Operation
from spdl_nodes.ffcv.pipeline.state import State
from spdl_nodes.nodes.fields.protocol import SampleOperation


class Fusing(Operation):
    """Straight after an image decoder, it becomes part of that one's native call."""

    @abstractmethod
    def _native(self, given: State) -> list[SampleOperation] | None:
        """Return the same for uint8 `(H, W, 3)` images, if there is such a thing."""


class InPlace(Fusing):
    """Elsewhere in a pipeline, it changes `(H, W, C)` arrays of any type in place."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_array(self, previous_state)
        require_images(self, previous_state)
        return replace(previous_state, jit_mode=True), None


class NativeTransform(Fusing):
    """Elsewhere in a pipeline, it makes a native call of its own."""

    _given: State

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        require_array(self, previous_state)
        if not is_rgb(previous_state):
            raise TypeError(
                f"{type(self).__name__} takes uint8 (H, W, 3) images, not {previous_state.dtype} "
                f"{previous_state.shape}; move it before the operation that gives those"
            )
        self._given = previous_state
        state = replace(previous_state, jit_mode=True, shape=self._shape(previous_state))
        return state, AllocationQuery(state.shape, np.dtype(np.uint8))

    def _shape(self, given: State) -> tuple[int, ...]:
        return tuple(given.shape)

    def generate_code(self) -> Code:
        decoder = V.Decode._fuse(self._native(self._given) or [])

        def transform(images: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
            for error in decoder.decode_into(list(images), sample_seeds(len(out)), out).values():
                raise error
            return out

        return transform


def is_built_in(kind: type) -> bool:
    """Whether its work is ours: a subclass may change only the arguments."""
    own = [each for each in kind.__mro__ if not each.__module__.startswith(_PACKAGE)]
    return not any(_WORK & vars(each).keys() for each in own)


_PACKAGE = "spdl_nodes.ffcv."
_WORK = {
    "generate_code",
    "declare_state_and_memory",
    "generate_code_for_shared_state",
    "get_crop_generator",
}


def is_tensor(state: State) -> bool:
    return isinstance(state.dtype, torch.dtype)


def is_rgb(state: State) -> bool:
    is_bytes = not is_tensor(state) and np.dtype(state.dtype) == np.uint8
    return is_bytes and tuple(state.shape)[2:] == (3,)


def require_array(operation: Operation, given: State) -> None:
    if is_tensor(given):
        raise TypeError(
            f"{type(operation).__name__} takes arrays on the CPU, but would get tensors on "
            f"{given.device}; move it before ToTensor()"
        )


def require_tensor(name: str, given: State) -> None:
    if given.jit_mode and not is_tensor(given):
        raise TypeError(f"{name} takes tensors, but would get arrays; put ToTensor() before it")


def require_images(operation: Operation, given: State) -> None:
    if len(given.shape) != 3:
        raise TypeError(
            f"{type(operation).__name__} takes (H, W, C) images, not samples of the shape "
            f"{tuple(given.shape)}; check which field's pipeline it is in"
        )


def torch_dtype(dtype: Any) -> torch.dtype:
    return dtype if isinstance(dtype, torch.dtype) else torch.from_numpy(np.empty(0, dtype)).dtype


def colour(fill: Any) -> tuple[int, ...]:
    return tuple(map(int, np.broadcast_to(fill, 3)))


def with_indices(code: Code) -> Code:
    vars(code)["with_indices"] = True
    return code
