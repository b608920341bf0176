"""Keeps a stream from giving half-samples, when a shard's members are not grouped by key."""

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


def withheld(damage: object) -> str:
    """Say why a damaged shard gives nothing."""
    return (
        f"{damage}. None of the shard's samples is given: its members are not seen to be grouped "
        "by key, so any of them may have one beyond the damage"
    )


def whole_samples(
    runs_from: RunsFrom, last_fields: Callable[[], set[str]], resume: Any
) -> Iterator[Checked]:
    """Give the runs after `resume`, and raise at the first that completes an earlier one.

    `last_fields` gives the fields at the shard's end, or none if it is damaged or cannot be seen.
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
    checked, singles, looks_grouped = _checked(runs_from, None), 0, False
    try:
        for run in checked:
            held.append(run)
            _, members, (end, *common) = run
            singles += len(members) == 1
            looks_grouped = singles < len(held) if common else 2 * singles < len(held)
            is_enough = looks_grouped or (common and singles >= _ENOUGH_OF_ONE_FIELD)
            if end >= (_LEAST_HELD_BYTES if is_enough else _MOST_HELD_BYTES):
                # One field at both ends tells whole samples from images before their labels.
                if not looks_grouped and not (common and last_fields() == set(common)):
                    checked = _searched(checked, held, runs_from)
                break
    except MembersApart:
        raise
    except Exception as error:
        if looks_grouped:
            yield from held
        elif held and isinstance(error, FormatError):
            raise FormatError(withheld(error)) from None
        raise
    held.reverse()
    while held:
        yield held.pop()
    yield from checked


def _searched(
    checked: Iterator[Checked], held: list[Checked], runs_from: RunsFrom
) -> Iterator[Checked]:
    """Read to the end, and return what follows `held`: nothing, if all the shard fits there."""
    resume = None
    for run in checked:
        if run[2][0] <= _MOST_HELD_BYTES:
            held.append(run)
        else:
            resume = held[-1][2]
    return checked if resume is None else _checked(runs_from, resume)
