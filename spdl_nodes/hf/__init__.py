"""Graphs and `sn.DataLoader` under accelerate and transformers. See docs/huggingface.md."""

from typing import TYPE_CHECKING, Any

from spdl_nodes.io._extras import require

require("accelerate", extra="hf")

from spdl_nodes.hf._prepare import prepare  # noqa: E402

if TYPE_CHECKING:
    from spdl_nodes.hf._trainer import Trainer

__all__ = ["Trainer", "prepare"]


def __getattr__(name: str) -> Any:
    """Importing transformers takes seconds, and accelerate's users may not have it."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("transformers", extra="hf")
    from spdl_nodes.hf._trainer import Trainer

    return Trainer
