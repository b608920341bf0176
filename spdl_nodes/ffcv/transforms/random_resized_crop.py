from collections.abc import Sequence

from spdl_nodes import vision as V
from spdl_nodes.ffcv.pipeline._built_in import NativeTransform
from spdl_nodes.ffcv.pipeline.operation import State
from spdl_nodes.nodes.fields.protocol import SampleOperation


class RandomResizedCrop(NativeTransform):
    """Resizes a random box of each image to a square of side `size`."""

    def __init__(self, scale: Sequence[float], ratio: Sequence[float], size: int) -> None:
        self.scale, self.ratio, self.size = scale, ratio, size

    def _shape(self, given: State) -> tuple[int, ...]:
        return self.size, self.size, 3

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [V.RandomResizedCrop(self.size, tuple(self.scale), tuple(self.ratio))]
