"""Preprocessing of Arrow record batches, and their way to tensors. See docs/tables.md.

Each step is a function of one batch, for `.map`:

    from spdl_nodes import tables as T

    steps = T.Compose(T.FillNull(["age"], 0), T.Hash("city", 1000), T.ToTensors())
    sn.read_parquet("people/", batch_size=4096).shuffle().shard().map(steps)
"""

from spdl_nodes.io._extras import require

require("pyarrow", "tables")

from spdl_nodes.tables._frames import (  # noqa: E402
    Compose,
    Derive,
    Drop,
    Filter,
    Pandas,
    Polars,
    Select,
    rebatch,
)
from spdl_nodes.tables._tensors import Dense, Jagged, Padded, ToTensors, Valid  # noqa: E402
from spdl_nodes.tables._values import (  # noqa: E402
    Bucketize,
    Cast,
    Clip,
    FillNull,
    FirstN,
    Hash,
    Log,
)

__all__ = [
    "Bucketize",
    "Cast",
    "Clip",
    "Compose",
    "Dense",
    "Derive",
    "Drop",
    "FillNull",
    "Filter",
    "FirstN",
    "Hash",
    "Jagged",
    "Log",
    "Padded",
    "Pandas",
    "Polars",
    "Select",
    "ToTensors",
    "Valid",
    "rebatch",
]
