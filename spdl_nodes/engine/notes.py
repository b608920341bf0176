"""Notes that tell where in a graph an error was raised."""

from collections.abc import Callable
from typing import Any, TypeVar

from spdl_nodes.engine.errors import describe, escaped_stop
from spdl_nodes.engine.seeds import first_position

R = TypeVar("R")


def locate(error: BaseException, stage: str, position: Any, item: str) -> None:
    error.add_note(f"Raised in stage {stage!r}, at position {first_position(position)}, on {item}.")


def call_user(stage: str, position: Any, function: Callable[[Any], R], item: Any) -> R:
    """Return `function(item)`, for the operations that have no workers or error policy."""
    try:
        return function(item)
    except Exception as raised:
        error = escaped_stop(raised)
        locate(error, stage, position, describe(item))
        if error is raised:
            raise
        raise error from raised
