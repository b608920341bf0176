"""The plain data that passes between the tuner, its trials and its files."""

from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeAlias

VERSION = 1
#: The name of a prefetch that the graph does not have yet. It goes before any transfer at the end.
ADDED = "added prefetch"

#: Values by option, by the name of a stage or a prefetch.
Settings: TypeAlias = dict[str, dict[str, Any]]


class TuningError(Exception):
    """The run cannot go on. The message says why, and what to do."""


@dataclass(frozen=True)
class Candidate:
    """The user's graph, with a patch to its code and other settings."""

    settings: Settings = field(default_factory=dict)
    patch: str = ""


@dataclass(frozen=True)
class Request:
    """What one trial is to do."""

    target: str
    step: str | None
    seconds: float
    #: How many items to hash: for all ranks, or by rank. If empty, go by `check_seconds`.
    check: list[int]
    check_seconds: float
    compare: str
    #: The user's repository, and the copy of it to import from, if there is an agent.
    root: str = ""
    scratch: str = ""
    settings: Settings = field(default_factory=dict)
    #: Also profile the graph.
    survey: bool = False
    number: int = 0
    launched: bool = False


@dataclass(frozen=True)
class Result:
    """What one trial found."""

    #: Items a second; over several ranks, the slowest one's.
    rate: float = 0.0
    #: The hash of each rank's first `checked` items, and of what else the output is known by.
    digest: str = ""
    checked: list[int] = field(default_factory=list)
    error: str | None = None
    #: How long the process ran.
    seconds: float = 0.0
    #: Only from a survey: the knobs, the stages' profiles, the ceiling, the CPUs and the sources.
    survey: dict[str, Any] = field(default_factory=dict)


def settings_in(stored: Any) -> Settings:
    if not isinstance(stored, dict) or stored.get("version") != VERSION:
        raise ValueError(f"expected the settings.json of spdl-nodes tune, version {VERSION}")
    settings: Settings = stored["settings"]
    return settings


def describe_settings(settings: Settings) -> list[str]:
    return [
        f"{name}: {', '.join(f'{key}={value!r}' for key, value in values.items())}"
        for name, values in settings.items()
    ]


def is_config(target: str) -> bool:
    return target.endswith((".yaml", ".yml", ".json"))


def file_hash(path: Path) -> str | None:
    return blake2b(path.read_bytes(), digest_size=8).hexdigest() if path.is_file() else None
