"""Operations that hold other operations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from spdl_nodes.nodes.fields.protocol import Branching
from spdl_nodes.vision._arguments import check_probability
from spdl_nodes.vision._fusion import Fusion, ImageOperation


@dataclass(frozen=True)
class RandomApply(ImageOperation):
    """With probability `p`, run all of `transforms`, and otherwise none.

        V.RandomApply([V.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)

    Args:
        transforms: Native operations that keep the type and the number of channels.
        p: The probability.
    """

    draws = True

    transforms: Sequence[ImageOperation]
    p: float = 0.5

    def __post_init__(self) -> None:
        if not isinstance(self.transforms, list | tuple) or not self.transforms:
            raise TypeError(f"transforms must be a list of operations, got {self.transforms!r}")
        for transform in self.transforms:
            if not isinstance(transform, ImageOperation):
                raise TypeError(
                    f"RandomApply takes the native operations of spdl_nodes.vision, got "
                    f"{transform!r}; for others, put torchvision's RandomApply in V.PerSample"
                )
        self._store(transforms=tuple(self.transforms), p=check_probability(self.p))

    def _moves_pixels(self) -> bool:
        return any(transform._moves_pixels() for transform in self.transforms)

    def _extend(self, fusion: Fusion) -> Fusion:
        applied = replace(fusion, is_empty=False).extended(self.transforms)
        if (
            applied.channels != fusion.channels
            or applied.pipeline.table is not fusion.pipeline.table
        ):
            raise ValueError(
                f"{self!r} would give samples of different types or channel counts; move "
                "Normalize, ToDtype or Grayscale out of it, or use RandomGrayscale"
            )
        before = fusion.pipeline.operations
        inside = applied.pipeline.operations[len(before) :]
        operations = (*before, ("random_apply", self.p, len(inside)), *inside)
        size = fusion.size if applied.size == fusion.size else None
        return replace(applied.with_pipeline(operations=operations), size=size)


class Views(Branching):
    """Make several views from one decode. The field becomes a list with a batch for each.

    What comes before it runs once, and what comes after it is added to each view. Each view makes
    its own draws, so one list may be given several times.

        large, small = [V.RandomResizedCrop(224)], [V.RandomResizedCrop(96, (0.05, 0.4))]
        node.fields(image=[V.Views(*[large] * 2, *[small] * 8), V.Normalize(mean, std)])

    Args:
        views: A list of operations for each view.
    """

    def __init__(self, *views: Sequence[Any]) -> None:
        if not views or not all(isinstance(view, list | tuple) for view in views):
            raise TypeError(
                f"Views takes a list of operations for each view, like Views([...], [...]), "
                f"got {views!r}"
            )
        if any(isinstance(step, list | tuple) for view in views for step in view):
            raise TypeError("Views takes each view as an argument; unpack them, like Views(*views)")
        self._branches = tuple(map(tuple, views))

    def __repr__(self) -> str:
        return f"Views({', '.join(repr(list(view)) for view in self._branches)})"
