from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes.engine.errors import whole_number
from spdl_nodes.ffcv.pipeline._built_in import InPlace, colour
from spdl_nodes.ffcv.pipeline._draws import numpy_draws
from spdl_nodes.ffcv.pipeline.operation import Code, Declaration, State
from spdl_nodes.nodes.fields.protocol import SampleOperation
from spdl_nodes.vision._erasing import Cutout as NativeCutout


class Cutout(InPlace):
    """Fills a square of side `crop_size`, at a random place wholly inside each image."""

    def __init__(self, crop_size: int, fill: Sequence[float] = (0, 0, 0)) -> None:
        self.crop_size, self.fill = whole_number("crop_size", crop_size), np.array(fill)

    def declare_state_and_memory(self, previous_state: State) -> Declaration:
        declaration = super().declare_state_and_memory(previous_state)
        if self.crop_size > min(previous_state.shape[:2]):
            raise ValueError(
                f"Cutout({self.crop_size}) does not fit in images of {previous_state.shape[:2]}"
            )
        return declaration

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [NativeCutout(self.crop_size, colour(self.fill))] if self.crop_size else []

    def generate_code(self) -> Code:
        side, fill = self.crop_size, self.fill

        def cut(images: NDArray[Any], _: None) -> NDArray[Any]:
            corners = numpy_draws().randint(
                np.array(images.shape[1:3]) - side + 1, size=(len(images), 2)
            )
            for image, (top, left) in zip(images, corners.tolist(), strict=True):
                image[top : top + side, left : left + side] = fill
            return images

        return cut
