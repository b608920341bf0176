"""Notes that tell where in a graph an error was raised."""

from collections.abc import Callable
from typing import Any, TypeVar

from spdl_nodes.engine.errors import describe, noted
from spdl_nodes.engine.seeds import first_position
from spdl_nodes.engine.stats import StageStats

R = TypeVar("R")

_RAISED, _ADDED = "Raised in stage ", "That stage was added at "


def place_note(stage: str, position: Any, item: str) -> str:
    return f"{_RAISED}{stage!r}, at position {first_position(position)}, on {item}."


def locate(error: BaseException, stage: str, position: Any, item: str) -> None:
    error.add_note(place_note(stage, position, item))


def say_where_added(error: BaseException, *stages: StageStats) -> None:
    """Add the source location of the one of `stages` that the error's last such note names."""
    notes = [n for n in getattr(error, "__notes__", ()) if n.startswith((_RAISED, _ADDED))]
    for stage in stages if notes else ():
        names = (stage.name, stage.name.partition("(")[0])
        if stage.location and notes[-1].startswith(tuple(f"{_RAISED}{n!r}" for n in names)):
            error.add_note(f"{_ADDED}{stage.location}.")
            return


def call_user(stage: str, position: Any, function: Callable[[Any], R], item: Any) -> R:
    """Return `function(item)`, for the operations that have no workers or error policy."""
    try:
        return function(item)
    except Exception as error:
        raise noted(error, place_note(stage, position, describe(item)))  # noqa: B904
