"""Graphs under Lightning's `Trainer`. See docs/lightning.md."""

from spdl_nodes.lightning._module import NodeDataModule
from spdl_nodes.lightning._stats import StatsLogger

__all__ = ["NodeDataModule", "StatsLogger"]
