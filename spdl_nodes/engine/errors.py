"""The engine's errors, and how they describe an item."""

import operator
import re
import reprlib
import traceback
from numbers import Real
from typing import Any


class StateMismatch(ValueError):
    """A saved state does not fit the graph that it is loaded into."""


class PipelineFailure(ExceptionGroup[Exception]):
    """A stage has had more failures than it may tolerate. It holds the latest of them."""


class WorkerDied(RuntimeError):
    """A worker process ended in the middle of a task."""


class Cancelled(BaseException):
    """Unwinds a stream that nobody waits for any more. Users never see it."""


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxdict = 3, 8
        self.maxstring = self.maxother = 400  # A path is of no use unless it is whole.

    def repr_str(self, value: str, level: int) -> str:
        head = value[: self.maxstring * 5]
        return super().repr_str(without_credentials(head) if "://" in head else value, level)

    def repr_bytes(self, value: bytes, level: int) -> str:
        return repr(value) if len(value) <= 32 else f"<{len(value)} bytes>"

    def repr_instance(self, value: Any, level: int) -> str:
        if getattr(value, "ndim", 0) and hasattr(value, "dtype"):
            return f"<{type(value).__name__} {value.dtype} {tuple(value.shape)}>"
        return super().repr_instance(value, level)


def without_credentials(text: str) -> str:
    """Return `text` without the users, passwords and queries of the URLs in it."""
    text = re.sub(r"://[^/\s]*@|://[^/\s:@]*:(?!\d*/)[^\s@]*@", "://", text)
    return re.sub(r"\?[^\s=]*=\S*", "?***", text)


def describe(item: object) -> str:
    """Return a short text that identifies `item`, however large it is."""
    try:
        return _Brief().repr(item)
    except Exception:  # The user's error matters more than a broken repr.
        return f"<{type(item).__name__}>"


def escaped_stop(error: Exception) -> Exception:
    """Replace a user's `StopIteration`, which would pass for the end of the epoch."""
    if not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    replacement = RuntimeError(
        f"user code raised {type(error).__name__}, which does not end an epoch; "
        "catch it where it is raised, or leave the item out of the data"
    )
    replacement.__cause__ = error
    return replacement


def noted(raised: Exception, note: str) -> Exception:
    """Return what to raise for an error in user code: `escaped_stop`'s, with a note of where."""
    error = escaped_stop(raised)
    error.add_note(note)
    return error


def traceback_text(error: BaseException) -> str:
    return "".join(traceback.format_tb(error.__traceback__)).rstrip()


def release_frames(error: BaseException | None) -> None:
    """Turn tracebacks into notes. Their frames would keep whole chunks of items alive."""
    if error is not None and error.__traceback__ is not None:
        error.add_note(f"Traceback:\n{traceback_text(error)}")
        error.__traceback__ = None
        release_frames(error.__cause__)
        release_frames(error.__context__)


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """Return the argument `value` as an int, or raise an error that names it."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, got {describe(value)}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise an error unless the argument `value` is among `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_seconds(name: str, seconds: Any) -> None:
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"{name} must be a number of seconds, got {seconds!r}")
    if not float(seconds) > 0:
        raise ValueError(f"{name} must be above 0 seconds, got {seconds!r}")
