"""Finds the graph and the training step that a command line names."""

import importlib
import inspect
import math
import os
import sys
import time
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from spdl_nodes.config import Definition
from spdl_nodes.nodes.node import Node
from spdl_nodes.nodes.operation import Operation
from spdl_nodes.tuning.copies import graph_of
from spdl_nodes.tuning.pace import Step
from spdl_nodes.tuning.records import TuningError, is_config


def load_graph(target: str) -> Operation[Any]:
    """Build a configuration file, or `module:name`, which is a graph or a function giving one."""
    if is_config(target):
        if not os.path.isfile(target):
            raise TuningError(f"there is no file {target}")
        return graph_of(Definition.load(target).build())
    found = find(target)
    if callable(found) and not isinstance(found, Node):
        _require_no_arguments(target, found)
        found = found()
    if isinstance(found, Definition):
        found = found.build()
    if not isinstance(found, Node | DataLoader):
        raise TuningError(f"{target} must give a node or a DataLoader, not {type(found).__name__}")
    return graph_of(found)


def _require_no_arguments(target: str, function: Any) -> None:
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise TuningError(f"{target} must be a function of no arguments ({error})") from None
    except ValueError:  # It has no signature, so the call has to tell.
        pass


def load_step(text: str | None) -> Step | None:
    """A number stands for a step that waits for that many seconds, as one on a GPU does."""
    if text is None:
        return None
    try:
        seconds = float(text)
    except ValueError:
        step: Step = find(text)
        if not callable(step):
            raise TuningError(f"--step {text} must be a function of one batch") from None
        return step
    if not 0 < seconds < math.inf:
        raise TuningError(f"--step must be above 0 seconds, got {text}")
    return lambda _: time.sleep(seconds)


def module_of(name: str) -> Any:
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise TuningError(
            f"expected module:function, file.py:function or a .yaml or .json file, got {name!r}"
        )
    if place.endswith(".py"):  # Imported by name, so that worker processes can do the same.
        if not os.path.isfile(place):
            raise TuningError(f"there is no file {place}")
        sys.path.insert(0, str(Path(place).resolve().parent))
        place = Path(place).stem
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        raise TuningError(f"there is no module {place!r} here or on Python's path") from None


def find(name: str) -> Any:
    module, attribute = module_of(name), name.rpartition(":")[2]
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        raise TuningError(f"{module.__file__} defines no {attribute!r}") from None
