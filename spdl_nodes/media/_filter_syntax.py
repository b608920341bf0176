"""FFmpeg's language for filter graphs. PyAV adds filters one at a time, and parses none of it."""

import re
from dataclasses import dataclass

_SPACE = " \n\t\r"
_LABEL = re.compile(r"\s*\[([^\]]+)\]\s*")


@dataclass(frozen=True)
class Filter:
    name: str
    #: With one level of quoting left, which the filter itself removes.
    arguments: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: A comma comes before it, so it takes the unlabelled outputs of the filter before.
    is_chained: bool


def parse(description: str) -> list[Filter]:
    filters, at, is_chained = [], 0, False
    while True:
        inputs, at = _labels(description, at)
        name, at = _token(description, at, "=,;[")
        if not name:
            raise ValueError(f"{description!r} has no filter's name at offset {at}")
        arguments = ""
        if description.startswith("=", at):
            arguments, at = _token(description, at + 1, "[],;")
        outputs, at = _labels(description, at)
        filters.append(Filter(name.partition("@")[0], arguments, inputs, outputs, is_chained))
        if description[at:].strip(_SPACE) in ("", ";"):
            return filters
        if description[at] not in ",;":
            raise ValueError(f"{description!r} needs ',' or ';' at offset {at}")
        is_chained, at = description[at] == ",", at + 1


def quote(text: str) -> str:
    """Escape for the filter's options, and then for the graph."""
    if "\0" in text:
        raise ValueError("FFmpeg cannot take text with a NUL in it")
    for _ in range(2):
        text = "'" + text.replace("'", r"'\''") + "'"
    return text


def _labels(text: str, at: int) -> tuple[tuple[str, ...], int]:
    labels = []
    while match := _LABEL.match(text, at):
        labels.append(match[1])
        at = match.end()
    return tuple(labels), at


def _token(text: str, at: int, ends: str) -> tuple[str, int]:
    """Read up to one of `ends`, undoing quotes and backslashes. Only bare spaces are trimmed."""
    kept = bare = ""
    at = len(text) - len(text[at:].lstrip(_SPACE))
    while at < len(text) and (character := text[at]) not in ends:
        if character == "\\" and at + 1 < len(text):
            kept, bare, at = kept + bare + text[at + 1], "", at + 2
        elif character == "'":
            if (close := text.find("'", at + 1)) < 0:
                raise ValueError(f"{text!r} never closes the quote at offset {at}")
            kept, bare, at = kept + bare + text[at + 1 : close], "", close + 1
        else:
            bare, at = bare + character, at + 1
    return kept + bare.rstrip(_SPACE), at
