from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from spdl_nodes import beton
from spdl_nodes.ffcv.fields.base import Decoder, Field
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Code, Declaration, Operation, State


class NDArrayDecoder(Decoder):
    """Gives `(N, *shape)` in the field's type."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        shape, dtype = self.field.shape, self.field.dtype
        state = replace(previous_state, jit_mode=True, shape=shape, dtype=dtype)
        return state, AllocationQuery(shape, dtype)

    def generate_code(self) -> Code:
        def decode(
            ids: NDArray[Any], out: NDArray[Any], entries: NDArray[Any], storage: Any
        ) -> Any:
            rows = storage.gather(entries[ids], out[0].nbytes)
            return rows.view(out.dtype).reshape(out.shape)

        return decode


class NDArrayField(beton.NDArrayField, Field):
    """An array of one type and shape, which `NDArrayDecoder` reads."""

    _type_id = beton.NDArrayField._type_id

    def get_decoder_class(self) -> type[Operation]:
        return NDArrayDecoder


class TorchTensorField(beton.TorchTensorField, NDArrayField):
    """A tensor of one type and shape, which `NDArrayDecoder` reads as an array."""

    _type_id = beton.TorchTensorField._type_id
