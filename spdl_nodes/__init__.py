"""Fast, exactly resumable data loading for PyTorch.

Public, and kept from release to release, are the names in `__all__` of this package and of its
modules `beton`, `config`, `hf`, `io`, `lightning`, `media`, `tables`, `testing`, `text`, `tuning`
and `vision`, with their classes' members that have no underscore. `ffcv` follows FFCV's own module
paths. Every other module is private, with or without an underscore, and so is the constructor of a
class that you only receive, such as `Stats`.

Names are imported on first use, so that `import spdl_nodes.io` does not load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    # These need extras, so `import *` leaves them out.
    import spdl_nodes.hf as hf  # noqa: F401
    import spdl_nodes.lightning as lightning  # noqa: F401
    import spdl_nodes.tables as tables  # noqa: F401
    import spdl_nodes.testing as testing
    from spdl_nodes import beton, config, ffcv, io, media, text, tuning, vision
    from spdl_nodes.beton._reader import read_beton
    from spdl_nodes.beton._writer import write_beton
    from spdl_nodes.dataloader.compact_list import CompactList
    from spdl_nodes.dataloader.loader import DataLoader
    from spdl_nodes.engine.background import RunningGraph, StatsReporter
    from spdl_nodes.engine.epoch import Failure
    from spdl_nodes.engine.errors import PipelineFailure, StateMismatch, WorkerDied
    from spdl_nodes.engine.executors import PriorityExecutor
    from spdl_nodes.engine.hooks import Hook, StageInfo
    from spdl_nodes.engine.monitor import ProcessMonitor, Usage
    from spdl_nodes.engine.seeded import seeded
    from spdl_nodes.engine.stalls import StallWarning
    from spdl_nodes.engine.stats import BufferStats, StageStats, Stats
    from spdl_nodes.engine.tracing import trace
    from spdl_nodes.io import File, FormatError
    from spdl_nodes.nodes.checkpoint import Checkpoint
    from spdl_nodes.nodes.combine import concat, zip
    from spdl_nodes.nodes.fields.operation import FieldOperation, Rows, SampleSpec
    from spdl_nodes.nodes.handover import Resumed
    from spdl_nodes.nodes.join import join
    from spdl_nodes.nodes.merge import merge
    from spdl_nodes.nodes.node import Node
    from spdl_nodes.nodes.source import source
    from spdl_nodes.nodes.watching import on_build
    from spdl_nodes.sources.archives import read_tar, read_zip
    from spdl_nodes.sources.arrow_ipc import read_arrow
    from spdl_nodes.sources.csv_files import read_csv
    from spdl_nodes.sources.folder import image_folder, list_files, video_folder
    from spdl_nodes.sources.json_files import read_json, read_jsonl
    from spdl_nodes.sources.lines import read_lines
    from spdl_nodes.sources.parquet import read_parquet
    from spdl_nodes.sources.tfrecord import read_tfrecord
    from spdl_nodes.sources.tokens import read_tokens
    from spdl_nodes.sources.webdataset import read_webdataset
    from spdl_nodes.sources.webdataset_writer import write_webdataset
    from spdl_nodes.tuning.profiling import profile

__version__ = "0.1.0"

__all__ = [
    "BufferStats",
    "Checkpoint",
    "CompactList",
    "DataLoader",
    "Failure",
    "FieldOperation",
    "File",
    "FormatError",
    "Hook",
    "Node",
    "PipelineFailure",
    "PriorityExecutor",
    "ProcessMonitor",
    "Resumed",
    "Rows",
    "RunningGraph",
    "SampleSpec",
    "StageInfo",
    "StageStats",
    "StallWarning",
    "StateMismatch",
    "Stats",
    "StatsReporter",
    "Usage",
    "WorkerDied",
    "beton",
    "concat",
    "config",
    "ffcv",
    "image_folder",
    "io",
    "join",
    "list_files",
    "media",
    "merge",
    "on_build",
    "profile",
    "read_arrow",
    "read_beton",
    "read_csv",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
    "read_webdataset",
    "read_zip",
    "seeded",
    "source",
    "testing",
    "text",
    "trace",
    "tuning",
    "video_folder",
    "vision",
    "write_beton",
    "write_webdataset",
    "zip",
]

_SUBMODULES = (
    "beton",
    "config",
    "ffcv",
    "hf",
    "io",
    "lightning",
    "media",
    "tables",
    "testing",
    "text",
    "tuning",
    "vision",
)
_HOMES = {
    "BufferStats": "engine.stats",
    "Checkpoint": "nodes.checkpoint",
    "CompactList": "dataloader.compact_list",
    "DataLoader": "dataloader.loader",
    "Failure": "engine.epoch",
    "FieldOperation": "nodes.fields.operation",
    "File": "io",
    "FormatError": "io",
    "Hook": "engine.hooks",
    "Node": "nodes.node",
    "PipelineFailure": "engine.errors",
    "PriorityExecutor": "engine.executors",
    "ProcessMonitor": "engine.monitor",
    "Resumed": "nodes.handover",
    "Rows": "nodes.fields.operation",
    "RunningGraph": "engine.background",
    "SampleSpec": "nodes.fields.operation",
    "StageInfo": "engine.hooks",
    "StageStats": "engine.stats",
    "StallWarning": "engine.stalls",
    "StateMismatch": "engine.errors",
    "Stats": "engine.stats",
    "StatsReporter": "engine.background",
    "Usage": "engine.monitor",
    "WorkerDied": "engine.errors",
    "concat": "nodes.combine",
    "image_folder": "sources.folder",
    "join": "nodes.join",
    "list_files": "sources.folder",
    "merge": "nodes.merge",
    "on_build": "nodes.watching",
    "profile": "tuning.profiling",
    "read_arrow": "sources.arrow_ipc",
    "read_beton": "beton._reader",
    "read_csv": "sources.csv_files",
    "read_json": "sources.json_files",
    "read_jsonl": "sources.json_files",
    "read_lines": "sources.lines",
    "read_parquet": "sources.parquet",
    "read_tar": "sources.archives",
    "read_tfrecord": "sources.tfrecord",
    "read_tokens": "sources.tokens",
    "read_webdataset": "sources.webdataset",
    "read_zip": "sources.archives",
    "seeded": "engine.seeded",
    "source": "nodes.source",
    "trace": "engine.tracing",
    "video_folder": "sources.folder",
    "write_beton": "beton._writer",
    "write_webdataset": "sources.webdataset_writer",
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
    return sorted({*__all__, *_SUBMODULES})
