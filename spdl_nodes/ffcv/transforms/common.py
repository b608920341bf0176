from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, Operation, State


class Squeeze(Operation):
    """Removes these dimensions of the batch, or else all of size 1 but the batch's own."""

    def __init__(self, *dims: int) -> None:
        self.dims = dims

    def _axes(self, shape: Sequence[int]) -> tuple[int, ...]:
        named = {dim % len(shape) for dim in self.dims} or range(1, len(shape))
        return tuple(axis for axis in named if shape[axis] == 1)

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        gone = self._axes((0, *previous_state.shape))
        kept = (side for axis, side in enumerate(previous_state.shape, 1) if axis not in gone)
        return replace(previous_state, shape=tuple(kept)), None

    def generate_code(self) -> Code:
        def squeeze(batch: Any, _: None) -> Any:
            return batch.squeeze(axes) if (axes := self._axes(batch.shape)) else batch

        return squeeze
