from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes import beton
from spdl_nodes.ffcv.fields.base import Decoder, Field
from spdl_nodes.ffcv.pipeline.operation import AllocationQuery, Code, Declaration, Operation, State


class BytesDecoder(Decoder):
    """Gives uint8 rows, padded with zeros to the longest value in the file."""

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        shape, dtype = (int(self.metadata["size"].max()),), np.dtype(np.uint8)
        state = replace(previous_state, jit_mode=True, shape=shape, dtype=dtype)
        return state, AllocationQuery(shape, dtype)

    def generate_code(self) -> Code:
        def decode(
            ids: NDArray[Any], out: NDArray[Any], entries: NDArray[Any], storage: Any
        ) -> Any:
            out.fill(0)
            spans = zip(entries["ptr"][ids].tolist(), entries["size"][ids].tolist(), strict=True)
            for row, (pointer, size) in zip(out, spans, strict=True):
                row[:size] = storage.data[pointer : pointer + size]
            return out

        return decode


class BytesField(beton.BytesField, Field):
    """Bytes of any length, which `BytesDecoder` reads."""

    _type_id = beton.BytesField._type_id

    def get_decoder_class(self) -> type[Operation]:
        return BytesDecoder
