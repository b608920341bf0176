"""Fast, exactly resumable data loading for PyTorch.

Names are imported on first use, so that `import spdl_nodes.io` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # These two need extras, so `import *` leaves them out.
    import spdl_nodes.hf as hf  # noqa: F401
    import spdl_nodes.lightning as lightning  # noqa: F401
    import spdl_nodes.testing as testing
    from spdl_nodes import beton, ffcv, io, vision
    from spdl_nodes.beton._reader import read_beton
    from spdl_nodes.beton._writer import write_beton
    from spdl_nodes.dataloader.compact_list import CompactList
    from spdl_nodes.dataloader.loader import DataLoader
    from spdl_nodes.engine.errors import PipelineFailure, StateMismatch
    from spdl_nodes.engine.executors import PriorityExecutor
    from spdl_nodes.engine.seeded import seeded
    from spdl_nodes.io import File, FormatError
    from spdl_nodes.nodes.checkpoint import Checkpoint
    from spdl_nodes.nodes.combine import concat, zip
    from spdl_nodes.nodes.field_operation import FieldOperation, Rows, SampleSpec
    from spdl_nodes.nodes.grouping import join
    from spdl_nodes.nodes.merge import merge
    from spdl_nodes.nodes.node import Node
    from spdl_nodes.nodes.source import source
    from spdl_nodes.sources.archives import read_tar, read_zip
    from spdl_nodes.sources.folder import image_folder, list_files
    from spdl_nodes.sources.tfrecord import read_tfrecord
    from spdl_nodes.sources.webdataset import read_webdataset
    from spdl_nodes.sources.webdataset_writer import write_webdataset

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "CompactList",
    "DataLoader",
    "FieldOperation",
    "File",
    "FormatError",
    "Node",
    "PipelineFailure",
    "PriorityExecutor",
    "Rows",
    "SampleSpec",
    "StateMismatch",
    "beton",
    "concat",
    "ffcv",
    "image_folder",
    "io",
    "join",
    "list_files",
    "merge",
    "read_beton",
    "read_tar",
    "read_tfrecord",
    "read_webdataset",
    "read_zip",
    "seeded",
    "source",
    "testing",
    "vision",
    "write_beton",
    "write_webdataset",
    "zip",
]

_SUBMODULES = ("beton", "ffcv", "hf", "io", "lightning", "testing", "vision")
_HOMES = {
    "Checkpoint": "nodes.checkpoint",
    "CompactList": "dataloader.compact_list",
    "DataLoader": "dataloader.loader",
    "read_beton": "beton._reader",
    "write_beton": "beton._writer",
    "read_tar": "sources.archives",
    "read_zip": "sources.archives",
    "read_tfrecord": "sources.tfrecord",
    "read_webdataset": "sources.webdataset",
    "write_webdataset": "sources.webdataset_writer",
    "FieldOperation": "nodes.field_operation",
    "Rows": "nodes.field_operation",
    "SampleSpec": "nodes.field_operation",
    "File": "io",
    "FormatError": "io",
    "Node": "nodes.node",
    "PipelineFailure": "engine.errors",
    "PriorityExecutor": "engine.executors",
    "StateMismatch": "engine.errors",
    "concat": "nodes.combine",
    "image_folder": "sources.folder",
    "join": "nodes.grouping",
    "list_files": "sources.folder",
    "merge": "nodes.merge",
    "seeded": "engine.seeded",
    "source": "nodes.source",
    "zip": "nodes.combine",
}

if not TYPE_CHECKING:  # Hidden from type checkers, so that they report a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
