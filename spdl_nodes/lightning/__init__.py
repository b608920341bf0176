"""Graphs under Lightning's `Trainer`. See docs/lightning.md."""

from spdl_nodes.lightning._module import NodeDataModule

__all__ = ["NodeDataModule"]
