"""Brace patterns, as in a shell: `shard-{000..127}.tar` and `{train,val}.tar`."""

import re
from itertools import pairwise, product

from spdl_nodes.storage.urls import redact

MAX_NAMES = 1_000_000
MAX_DEPTH = 16
_RANGE = re.compile(r"(-?\d{1,18})\.\.(-?\d{1,18})(?:\.\.-?(\d{1,18}))?|([a-zA-Z])\.\.([a-zA-Z])")


class _TooLarge(Exception):
    pass


def expand_braces(pattern: str) -> list[str]:
    """Return the names in order. Braces that hold neither a range nor a comma are just text.

    >>> expand_braces("{a,b}-{08..10..2}{x}")
    ['a-08{x}', 'a-10{x}', 'b-08{x}', 'b-10{x}']
    """
    try:
        return _expand(pattern, 0) if "{" in pattern else [pattern]
    except _TooLarge:
        raise ValueError(
            f"{redact(pattern)[:400]!r} stands for over {MAX_NAMES} names, or nests braces over "
            f"{MAX_DEPTH} deep; check its ranges"
        ) from None


def _expand(text: str, depth: int) -> list[str]:
    if depth > MAX_DEPTH:
        raise _TooLarge
    parts: list[list[str]] = []
    done, count = 0, 1
    for marks in _outer_groups(text):
        choices: list[str] = []
        if len(marks) == 2:
            inner = text[marks[0] + 1 : marks[1]]
            choices = _range(inner) or [f"{{{each}}}" for each in _expand(inner, depth + 1)]
        else:
            for start, end in pairwise(marks):
                choices += _expand(text[start + 1 : end], depth + 1)
                _check(len(choices))
        _check(count := count * len(choices))
        parts += [text[done : marks[0]]], choices
        done = marks[-1] + 1
    return ["".join(pieces) for pieces in product(*parts, [text[done:]])]


def _outer_groups(text: str) -> list[list[int]]:
    """Return, for each outermost pair of braces, the places of both and of the commas between."""
    groups: list[list[int]] = []
    unclosed: list[list[int]] = []
    for mark in re.finditer("[{},]", text):
        if mark[0] == "{":
            unclosed.append([mark.start()])
        elif unclosed:
            unclosed[-1].append(mark.start())
            if mark[0] == "}":
                group = unclosed.pop()
                while groups and groups[-1][0] > group[0]:
                    groups.pop()
                groups.append(group)
    return groups


def _range(text: str) -> list[str]:
    if not (match := _RANGE.fullmatch(text)):
        return []
    ends = match.group(4, 5) if match[4] else match.group(1, 2)
    first, last = map(ord if match[4] else int, ends)
    direction = 1 if last >= first else -1
    numbers = range(first, last + direction, direction * (int(match[3] or 1) or 1))
    _check(len(numbers))
    if match[4]:
        return list(map(chr, numbers))
    width = max(map(len, ends)) if any(re.match(r"-?0\d", end) for end in ends) else 0
    return [str(number).zfill(width) for number in numbers]


def _check(count: int) -> None:
    if count > MAX_NAMES:
        raise _TooLarge
