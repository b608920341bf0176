from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from spdl_nodes.ffcv.pipeline.operation import Operation


@dataclass
class PipelineSpec:
    """One output of a loader.

    Args:
        source: A field's name, or the operation of another pipeline whose result this goes on from.
        decoder: By default the first of `transforms` if that is one, or else the field's own.
        transforms: Operations and `torch.nn.Module`s.
    """

    source: str | Operation
    decoder: Operation | None = None
    transforms: Sequence[Any] | None = None
