"""The error of a bad configuration."""

from collections.abc import Iterable
from difflib import get_close_matches


class ConfigError(ValueError):
    """A configuration is wrong at `path`, such as `steps[2].map.workers`."""

    def __init__(self, path: str, problem: str) -> None:
        super().__init__(path, problem)
        self.path = path

    def __str__(self) -> str:
        return ": ".join(filter(None, self.args))


def below(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def choices(given: object, known: Iterable[str]) -> str:
    """Return the end of a message about the unknown name `given`."""
    known = sorted(known)
    close = get_close_matches(str(given), known, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the choices are {', '.join(known)}"
