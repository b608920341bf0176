from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes import beton
from spdl_nodes.ffcv.fields.base import Decoder, Field
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Code, Declaration, Operation, State


class BasicDecoder(Decoder):
    """Gives a field's entries as an `(N, 1)` array of `dtype`."""

    dtype: np.dtype[Any]

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        state = replace(previous_state, jit_mode=True, shape=(1,), dtype=self.dtype)
        return state, AllocationQuery((1,), self.dtype)

    def generate_code(self) -> Code:
        def decode(ids: NDArray[Any], out: NDArray[Any], entries: NDArray[Any], _: Any) -> Any:
            out[:, 0] = entries[ids]
            return out

        return decode


class IntDecoder(BasicDecoder):
    """Gives int64 `(N, 1)`."""

    dtype = np.dtype(np.int64)


class FloatDecoder(BasicDecoder):
    """Gives float64 `(N, 1)`."""

    dtype = np.dtype(np.float64)


class IntField(beton.IntField, Field):
    """A signed 64-bit integer, which `IntDecoder` reads."""

    _type_id = beton.IntField._type_id

    def get_decoder_class(self) -> type[Operation]:
        return IntDecoder


class FloatField(beton.FloatField, Field):
    """A 64-bit float, which `FloatDecoder` reads."""

    _type_id = beton.FloatField._type_id

    def get_decoder_class(self) -> type[Operation]:
        return FloatDecoder
