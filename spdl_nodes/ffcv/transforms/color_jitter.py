from spdl_nodes import vision as V
from spdl_nodes.ffcv.pipeline._built_in import NativeTransform
from spdl_nodes.ffcv.pipeline.operation import State
from spdl_nodes.nodes.fields.protocol import SampleOperation


class _Jitter(NativeTransform):
    """With probability `p`, changes by a factor from `max(0, 1 - magnitude)` to `1 + magnitude`."""

    _aspect: str

    def __init__(self, magnitude: float, p: float = 0.5) -> None:
        self.magnitude, self.p = magnitude, p

    def _native(self, given: State) -> list[SampleOperation] | None:
        return [V.RandomApply([V.ColorJitter(**{self._aspect: self.magnitude})], self.p)]


class RandomBrightness(_Jitter):
    """With probability `p`, scales the brightness by a factor within `magnitude` of 1."""

    _aspect = "brightness"


class RandomContrast(_Jitter):
    """With probability `p`, scales the contrast by a factor within `magnitude` of 1."""

    _aspect = "contrast"


class RandomSaturation(_Jitter):
    """With probability `p`, scales the saturation by a factor within `magnitude` of 1."""

    _aspect = "saturation"
