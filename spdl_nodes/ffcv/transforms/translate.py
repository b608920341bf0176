from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes import vision as V
from spdl_nodes.engine.errors import whole_number
from spdl_nodes.ffcv.pipeline._built_in import InPlace, colour
from spdl_nodes.ffcv.pipeline._draws import numpy_draws
from spdl_nodes.ffcv.pipeline.operation import Code, State
from spdl_nodes.nodes.fields.protocol import SampleOperation


class RandomTranslate(InPlace):
    """Moves each image by up to `padding` pixels along each axis, and fills what that bares."""

    def __init__(self, padding: int, fill: Sequence[float] = (0, 0, 0)) -> None:
        self.padding, self.fill = whole_number("padding", padding), np.array(fill)

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [V.RandomCrop(tuple(given.shape[:2]), self.padding, fill=colour(self.fill))]

    def generate_code(self) -> Code:
        margin, fill = self.padding, self.fill

        def translate(images: NDArray[Any], _: None) -> NDArray[Any]:
            count, height, width, channels = images.shape
            canvas = np.empty((height + 2 * margin, width + 2 * margin, channels), images.dtype)
            canvas[:] = fill
            corners = numpy_draws().randint(2 * margin + 1, size=(count, 2)).tolist()
            for image, (top, left) in zip(images, corners, strict=True):
                canvas[margin : margin + height, margin : margin + width] = image
                image[:] = canvas[top : top + height, left : left + width]
            return images

        return translate
