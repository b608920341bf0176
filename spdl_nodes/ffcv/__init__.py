"""FFCV's interface on our nodes: a script runs once `ffcv` becomes `spdl_nodes.ffcv`.

docs/ffcv.md lists every difference.
"""

from spdl_nodes.ffcv import fields, pipeline, transforms
from spdl_nodes.ffcv.loader import Loader, OrderOption
from spdl_nodes.ffcv.pipeline import PipelineSpec
from spdl_nodes.ffcv.writer import DatasetWriter

#: The release of FFCV whose interface this is.
__version__ = "1.0.2"

__all__ = [
    "DatasetWriter",
    "Loader",
    "OrderOption",
    "PipelineSpec",
    "fields",
    "pipeline",
    "transforms",
]
