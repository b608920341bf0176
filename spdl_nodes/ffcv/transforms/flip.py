from typing import Any

import numpy as np
from numpy.typing import NDArray

from spdl_nodes import vision as V
from spdl_nodes.ffcv.pipeline._built_in import InPlace
from spdl_nodes.ffcv.pipeline._draws import numpy_draws
from spdl_nodes.ffcv.pipeline.operation import Code, State
from spdl_nodes.nodes.fields.protocol import SampleOperation


class RandomHorizontalFlip(InPlace):
    """Mirrors each image with probability `flip_prob`."""

    def __init__(self, flip_prob: float = 0.5) -> None:
        self.flip_prob = flip_prob

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [V.RandomHorizontalFlip(self.flip_prob)]

    def generate_code(self) -> Code:
        chance = self.flip_prob

        def flip(images: NDArray[Any], _: None) -> NDArray[Any]:
            for row in np.flatnonzero(numpy_draws().random_sample(len(images)) < chance):
                images[row] = images[row].take(range(images.shape[2] - 1, -1, -1), axis=1)
            return images

        return flip
