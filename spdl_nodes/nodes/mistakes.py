"""Graphs that would run, but most likely not as their author means."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spdl_nodes.nodes.operation import Operation

FOR_FILES = "for files, use sn.list_files, sn.image_folder or a reader such as sn.read_lines"
_LONGEST_PATH = 4096
_REORDERING = ("shuffle", "sample", "merge")


def warn(message: str) -> None:
    """Warn at the user's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("spdl_nodes."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def check_source(obj: Any) -> None:
    if isinstance(obj, Mapping):
        warn(
            f"source({type(obj).__name__}) gives only its keys. Pass list() of its keys, values "
            "or items; or for columns, sn.zip their sources."
        )
    elif isinstance(obj, str) and _looks_like_path(obj):
        warn(f"source({obj!r}) gives that string's characters; {FOR_FILES}")


def _looks_like_path(text: str) -> bool:
    if len(text) > _LONGEST_PATH:
        return False
    return ("/" in text and not re.search(r"\s", text)) or os.path.exists(text)


def reordering(graph: Operation[Any]) -> Operation[Any] | None:
    """Return a node that puts other items at the graph's positions in each epoch."""
    return next((n for n in graph._walk() if n._draws and n._kind in _REORDERING), None)


def check_choice(kind: str, graph: Operation[Any]) -> None:
    """Other libraries' shuffles are fixed, and their users split data by choosing after one."""
    if node := reordering(graph):
        warn(
            f"{kind} comes after {node._label()}, so it chooses other items in each epoch. For a "
            "fixed part, such as a validation set, use .split() before it."
        )
