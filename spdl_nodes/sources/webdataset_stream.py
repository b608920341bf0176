"""Keeps a stream from giving half-samples, when a shard's members are not grouped by key."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from spdl_nodes.io import FormatError

#: Members that follow each other and share a key: that key, their fields, and their end.
Neighbours = tuple[str, dict[str, bytes], int]
#: A run's key and fields, and where to resume: its end, then the fields of every run so far.
Checked = tuple[str, dict[str, bytes], list[Any]]
#: Opens the shard at an offset, in place of the last opening.
RunsFrom = Callable[[int], Iterator[Neighbours]]

_KEYS_REMEMBERED = 1 << 14
_LEAST_HELD_BYTES, _MOST_HELD_BYTES = 1 << 20, 32 << 20
_ENOUGH_OF_ONE_FIELD = 32


class MembersApart(FormatError):
    """A key has come again, with none of the fields that it had."""


def whole_samples(
    runs_from: RunsFrom, last_fields: Callable[[], set[str]], resume: Any
) -> Iterator[Checked]:
    """Give the runs after `resume`, and raise at the first that completes an earlier one.

    `last_fields` gives the fields at the shard's end, or none if it cannot look there.
    """
    return _checked(runs_from, resume) if resume else _held_at_first(runs_from, last_fields)


def _checked(runs_from: RunsFrom, resume: Any) -> Iterator[Checked]:
    """A run that has a field of every earlier run completes none, so their keys are not needed.

    They are missing after a resume and in a long shard, which is read again if they are needed.
    """
    done, *fields = resume or [0]
    common = set(fields) if resume else None
    seen: dict[str, tuple[str, ...]] = {}
    limit: float = _KEYS_REMEMBERED
    has_all_keys = not resume
    runs = runs_from(done)
    while (run := next(runs, None)) is not None:
        key, members, end = run
        if common is None or not common <= members.keys():
            common = set(members) if common is None else common & members.keys()
            fields = sorted(common)
        if not common:
            limit = float("inf")
            if not has_all_keys:
                runs, seen, has_all_keys = runs_from(0), {}, True
                continue
            if key in seen and members.keys().isdisjoint(seen[key]):
                raise MembersApart(
                    f"the members of sample {key!r} do not follow each other, so a stream cannot "
                    "join them, and any samples that it gave of this shard may lack members; write "
                    "the shard with `tar --sort=name`, or read a local, uncompressed copy"
                )
        if len(seen) < limit:
            seen[key] = tuple(members)
        else:
            has_all_keys = False
        if end > done:
            done = end
            yield key, members, [end, *fields]


def _held_at_first(runs_from: RunsFrom, last_fields: Callable[[], set[str]]) -> Iterator[Checked]:
    """Hold back a shard's start until it looks grouped, so that one that is not gives nothing."""
    held: list[Checked] = []
    checked, singles, ends_otherwise = _checked(runs_from, None), 0, False
    try:
        for run in checked:
            held.append(run)
            _, members, (end, *common) = run
            singles += len(members) == 1
            if common:
                looks_grouped = singles < len(held) or singles >= _ENOUGH_OF_ONE_FIELD
            else:
                looks_grouped = 2 * singles < len(held)
            if end >= (_LEAST_HELD_BYTES if looks_grouped else _MOST_HELD_BYTES):
                # These may be whole samples of one member, or all the images before their labels.
                met = {field for _, members, _ in held for field in members}
                ends_otherwise = singles == len(held) and not last_fields() <= met
                break
    except MembersApart:
        raise
    except Exception:
        yield from held
        raise
    if ends_otherwise:
        held.clear()
        _search(checked)
        checked = _checked(runs_from, None)
    held.reverse()
    while held:
        yield held.pop()
    yield from checked


def _search(checked: Iterator[Checked]) -> None:
    """Read to the end, only to find members that are apart. Other damage will come in its place."""
    try:
        deque(checked, maxlen=0)
    except MembersApart:
        raise
    except FormatError:
        pass
