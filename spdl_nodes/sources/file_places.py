"""How far a stream has got in each of its files, and the cursor that says so."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from spdl_nodes.engine.chunk import Cursor, Mark

#: By file number: [records delivered, resume, version, is compressed], or None if it is finished.
Progress = dict[int, list[Any] | None]


@dataclass(eq=False, slots=True)
class MetFile:
    number: int
    #: Its place among the files that this stream has met, and the input's cursor before it.
    ordinal: int
    before: Mark
    #: The position of its first record.
    origin: int
    #: What a state said of it.
    saved: list[Any] | None


class FilePlace(NamedTuple):
    """How far an open file has been delivered. Cursors share these, so they never change."""

    file: MetFile
    delivered: int
    resume: Any
    known: tuple[str, bool] | None


def cursor_of(
    key: str, places: tuple[FilePlace, ...], met: list[int], newest: int, inherited: list[Any]
) -> Cursor:
    oldest = min((place.file for place in places), key=lambda file: file.ordinal)
    progress: Progress = dict.fromkeys(met[oldest.ordinal : newest + 1])
    for file, delivered, resume, known in places:
        if known is None:
            del progress[file.number]
        else:
            progress[file.number] = [delivered, resume, *known]
    turns = [place.file.number for place in places]
    files = [[number, place] for number, place in progress.items()]
    return {**oldest.before(), key: {"turns": turns, "files": files, "inherited": inherited}}
